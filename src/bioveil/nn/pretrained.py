"""ImageNet networks: their weights, by timm's name or from a file, and a perceptual distance.

B batch, H and W height and width.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bioveil.errors import BioveilError

_REMEDY = "Give --model.weights a timm name or a file, or null to train from scratch."
_BATCH = 8


def cached_file(source: str) -> Path | None:
    """Find the file without asking the hub, which a compute node may wait for in vain."""
    import timm
    from huggingface_hub import try_to_load_from_cache

    path = Path(source).expanduser()
    if path.is_file():
        return path
    known = timm.is_model(source) and timm.get_pretrained_cfg(source)
    if not known or not known.hf_hub_id:
        return None
    cached = try_to_load_from_cache(known.hf_hub_id, "model.safetensors")
    return Path(cached) if isinstance(cached, str) else None


def _timm_model(name: str, **options: Any) -> Any:
    import timm  # takes seconds, and faces do not need it

    path = cached_file(name)
    overlay = {"file": str(path)} if path else None
    return timm.create_model(name, True, pretrained_cfg_overlay=overlay, **options)


def imagenet_weights(source: str) -> dict[str, Tensor]:
    """Read or download them. A run never goes on without them in silence."""
    import timm

    try:
        if Path(source).expanduser().is_file():
            return timm.models.load_state_dict(str(cached_file(source)), weights_only=True)
        return dict(_timm_model(source).state_dict())
    except Exception as error:  # the hub, the network and a damaged file each raise their own
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise BioveilError(f"Cannot get the weights {source} ({cause}). {_REMEDY}") from error


def load_matching(module: nn.Module, weights: dict[str, Tensor], source: str) -> None:
    """Fill all of `module`. `weights` may hold further parts, such as a classifier."""
    known = module.state_dict()
    needed = {name: value for name, value in known.items() if value.is_floating_point()}
    for name, value in needed.items():
        if name not in weights or weights[name].shape != value.shape:
            raise BioveilError(f"The weights {source} do not fit the backbone at {name}. {_REMEDY}")
    # A deeper network has every name of a shallower one.
    stages = dict(module.named_children())
    left = [name for name in weights if name not in known and name.split(".")[0] in stages]
    if left:
        raise BioveilError(
            f"The weights {source} are of a larger network: {len(left)} tensors of the backbone's "
            f"stages would be left over, such as {left[0]}. {_REMEDY}"
        )
    module.load_state_dict({name: weights[name] for name in needed}, strict=False)


class FeatureDistance:
    """The mean cosine distance between two pictures' features, over places and then over stages.

    It is not LPIPS, which also weights each channel by people's judgements.

    Args:
        name: A convolutional network of timm's, which is downloaded unless it is cached.
    """

    def __init__(self, name: str) -> None:
        import timm  # takes seconds

        try:
            if not timm.is_model(name):
                raise ValueError("timm has no such network")
            network = _timm_model(name, features_only=True)
            self._network = network.eval()
            settings: Any = network.pretrained_cfg
            self._mean, self._std = (
                torch.tensor(settings[key])[:, None, None] for key in ("mean", "std")
            )
            self._features(torch.zeros(1, 3, 32, 32))
        except Exception as error:  # the hub, the network and timm each raise their own
            cause = str(error).strip().partition("\n")[0]
            raise BioveilError(
                f"Cannot use --perceptual {name} ({cause}). Name a convolutional network of "
                "timm's, such as resnet18.a1_in1k, or leave the option out."
            ) from error

    def __call__(self, originals: Tensor, candidates: Sequence[Tensor]) -> list[Tensor]:
        """RGB (B, 3, H, W) in 0..255 -> each candidate's (B,). One may have fewer images."""
        parts: list[list[Tensor]] = [[] for _ in candidates]
        for start in range(0, len(originals), _BATCH):
            wanted = self._features(originals[start : start + _BATCH])
            for distances, images in zip(parts, candidates, strict=True):
                batch = images[start : start + _BATCH]
                count = len(batch)
                if count:
                    stages = zip(self._features(batch), wanted, strict=True)
                    halves = [(a - b[:count]).square().sum(1).mean((1, 2)) / 2 for a, b in stages]
                    distances.append(torch.stack(halves).mean(0))
        return [torch.cat(distances) for distances in parts]

    @torch.no_grad()
    def _features(self, images: Tensor) -> list[Tensor]:
        inputs = (images.float().clamp(0, 255) / 255 - self._mean) / self._std
        return [F.normalize(stage) for stage in self._network(inputs)]
