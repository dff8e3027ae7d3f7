"""Find the pixel range and the channel order of a foreign model, by trying it on drawn faces.

Drawn faces are always at hand and are no one's test data, and they give one file the same answer
in every command.

B batch, D embedding length.
"""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import platformdirs
import torch
import torch.nn.functional as F
from torch import Tensor

from bioveil import files
from bioveil.drawing import draw_face
from bioveil.errors import BioveilError
from bioveil.foreign.model_file import Blueprint
from bioveil.tensors import exact, fingerprint

# The usual one comes first, and wins a tie.
RANGES = [-1.0, 1.0], [0.0, 1.0], [0.0, 255.0], [-127.5, 127.5]
ORDERS = "rgb", "bgr"
TRIAL_FORMAT = 1
_PEOPLE_FOR_RANGE, _PEOPLE_FOR_ORDER = 8, 24
_STEADY = 0.5  # the most that light may move an embedding, as a share of the way to other people
_CONFIRMS, _OVERTURNS = 2.0, 3.0  # standard errors, for and against the usual order
_SKIN = 1.1, 0.98, 0.92  # red, green and blue, relative to grey

Embed = Callable[..., Tensor]


def as_inputs(images: Tensor, blueprint: Blueprint) -> Tensor:
    """RGB (B, 3, H, W) in 0..255 -> the model's own size, range and order."""
    if images.shape[-1] != blueprint["size"]:
        images = F.interpolate(images, blueprint["size"], mode="bilinear", antialias=True)
    low, high = blueprint["range"]
    inputs = images * ((high - low) / 255) + low
    return inputs.flip(1) if blueprint["order"] == "bgr" else inputs


def candidates(blueprint: Blueprint) -> tuple[list[Any], list[str]]:
    """The ranges and the orders that the file and its options leave open."""
    ranges = [blueprint["range"]] if blueprint["range"] else list(RANGES)
    return ranges, [blueprint["order"]] if blueprint["order"] else list(ORDERS)


def settle(blueprint: Blueprint, network: Callable[[Tensor], Tensor]) -> Blueprint:
    """The blueprint with its `range` and `order`. The answer is cached by the model's content."""
    options = repr([blueprint.get(name) for name in ("range", "order", "usual", "size", "output")])
    stored = blueprint.get("weights") or {"onnx": blueprint["onnx"]}
    key = fingerprint({options: torch.zeros(1), **stored})
    cache = platformdirs.user_cache_path("bioveil") / "models" / f"{key}.json"
    try:
        answer = files.read_json(cache, TRIAL_FORMAT)
    except (OSError, BioveilError):
        answer = {"format": TRIAL_FORMAT, **_try(blueprint, network)}
        with suppress(OSError, BioveilError):  # a home that is full or cannot be written
            files.write_json(cache, answer)
    pixels, order = answer["range"], answer["order"]
    if (pixels, order) != (blueprint["range"] or RANGES[0], blueprint["order"] or ORDERS[0]):
        taken = f"range={pixels[0]:g}:{pixels[1]:g},order={order}"
        print(f"Tried on drawn faces, {blueprint['name']} takes {taken}.", file=sys.stderr)
    return blueprint | {"range": pixels, "order": order}


def _try(blueprint: Blueprint, network: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    def embed(images: Tensor, pixels: list[float], order: str) -> Tensor:
        inputs = as_inputs(images, blueprint | {"range": pixels, "order": order})
        with torch.no_grad(), exact(inputs.device):
            return F.normalize(network(inputs).double()).nan_to_num()

    name, order = blueprint["name"], blueprint["order"] or blueprint.get("usual", ORDERS[0])
    pixels, recognises = _find_range(embed, candidates(blueprint)[0], order or ORDERS[0], name)
    if not blueprint["order"] and recognises:
        order = _find_order(embed, pixels, order)
    if not order:
        raise BioveilError(
            f"Neither its file nor a trial on drawn faces tells the channel order of {name}. Add "
            ",order=rgb or ,order=bgr to its name. insightface's models are RGB, and AdaFace's BGR."
        )
    return {"range": pixels, "order": order}


def _find_range(embed: Embed, ranges: list[Any], order: str, name: str) -> tuple[Any, bool]:
    """The range that works, and whether the model behaves under it as a face recogniser does.

    Under a range that is far too narrow or too wide, all faces get nearly one embedding. Under one
    that is a little off, darker or paler light moves a face as far as another person would.
    """
    faces = _faces(_PEOPLE_FOR_RANGE, 0)
    plain = [embed(faces, pixels, order) for pixels in ranges]
    spreads = [_spread(embeddings) for embeddings in plain]
    shifts = []
    for pixels, embeddings, spread in zip(ranges, plain, spreads, strict=True):
        if spread <= max(0.5 * max(spreads), 1e-3):
            shifts.append(math.inf)
            continue
        relit = torch.stack([embed(light, pixels, order) for light in (faces / 2, faces / 2 + 127)])
        shifts.append(float(_distances(relit, embeddings).mean()) / spread)
    for pixels, shift in zip(ranges, shifts, strict=True):
        if shift < min(_STEADY, 1.5 * min(shifts) + 0.05):
            return pixels, True
    # An untrained network is steady under no range, but still needs one that it can see.
    for pixels, spread in zip(ranges, spreads, strict=True):
        if len(ranges) == 1 or spread > max(0.002 * max(spreads), 1e-9):
            return pixels, False
    raise BioveilError(
        f"{name} gives all faces one embedding, under each usual pixel range. Add the range that "
        "it was trained on to its name, as in ,range=0:255."
    )


def _find_order(embed: Embed, pixels: list[float], usual: str | None) -> str | None:
    """The order that clearly works, if any.

    In its own order a recogniser keeps two shots of a person closer together, and heeds the colour
    of skin. It has learned nothing about blue skin.
    """
    first, second = _faces(_PEOPLE_FOR_ORDER, 0), _faces(_PEOPLE_FOR_ORDER, 1)
    plain = {order: embed(first, pixels, order) for order in ORDERS}
    if _distances(*plain.values()).mean() < 0.01 * _spread(plain["rgb"]):
        return usual or ORDERS[0]  # it sees no colour, so either will do
    grey = first.mean(1, keepdim=True).expand_as(first)
    tinted = (grey * torch.tensor(_SKIN)[:, None, None]).clamp(0, 255)
    colourless, merits = embed(grey, pixels, ORDERS[0]), {}
    for order in ORDERS:
        apart = _distances(plain[order], embed(second, pixels, order)) / _spread(plain[order])
        heeded = _distances(colourless, embed(tinted, pixels, order))
        merits[order] = heeded.log() - apart.log()
    lead = merits["rgb"] - merits["bgr"]
    clearness = float(lead.mean() / lead.std()) * math.sqrt(len(lead))
    better = "rgb" if clearness > 0 else "bgr"
    return better if abs(clearness) > (_CONFIRMS if better == usual else _OVERTURNS) else None


def _faces(people: int, shot: int) -> Tensor:
    pixels = np.stack([np.asarray(draw_face(person, shot)) for person in range(people)])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).float()


def _distances(first: Tensor, second: Tensor) -> Tensor:
    """The cosine distances of unit embeddings, row by row."""
    return (1 - (first * second).sum(-1)).clamp(min=1e-12)


def _spread(embeddings: Tensor) -> float:
    """The mean cosine distance between different people."""
    return float(torch.pdist(embeddings).square().mean()) / 2
