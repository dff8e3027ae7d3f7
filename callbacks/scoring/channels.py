"""What the encoders make of a face (HFCF Figs. 2 to 8). Images are (B, 3, H, W)."""

from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from matplotlib.colors import LogNorm
from torch import Tensor

from bioveil.callbacks.scoring import figures
from bioveil.callbacks.scoring.evaluation import Rates, Scorer
from bioveil.callbacks.scoring.figures import STRETCHED, Tile
from bioveil.errors import BioveilError
from bioveil.metrics import EvaluationSet
from bioveil.metrics.leakage import WINDOW, resemblance, stretched
from bioveil.metrics.protocols import evenly, flagged
from bioveil.reports import plots
from bioveil.results.records import Outputs
from bioveil.transforms import Encoder, block_dct, dct, lbp
from bioveil.transforms.dct import BLOCK

MAX_SIZE = 256
_FUSIONS = "hfcf-lbp-concat", "hfcf-dlbp-add", "hfcf-dlbp-multi", "hfcf-dlbp-concat"
_COMPARED = "DCT 1", "DCT 2", "DCT 3", "DLBP 1", "DLBP 2", "DLBP 3", "LBP R", "LBP G", "LBP B"
_AC = dct.FREQUENCIES - 1
_BATCH = 16
_SHOWN = (0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (2, 0), (7, 7)
_LEAST_SHARE = 1e-10


class Channels(Scorer):
    """The channels of one image before noise, and the energy, PSNR and SSIM of many.

    Args:
        image: The index of the image to show.
        images: The most images to average over, taken at even steps.
        size: Their side. The run's own encoder gets the size that it was trained on.
        upload_faces: Whether W&B may have the figures that show a real person.
    """

    benchmarks_only = True

    def __init__(
        self, image: int = 0, images: int = 100, size: int = 112, upload_faces: bool = False
    ) -> None:
        if image < 0 or images < 1 or not WINDOW <= size <= MAX_SIZE:
            raise BioveilError(
                f"--channels needs an image from 0 up, 1 or more images, and a size from {WINDOW} "
                f"to {MAX_SIZE}; got {image}, {images} and {size}."
            )
        self.image, self.images, self.size, self.upload_faces = image, images, size, upload_faces
        self._model: Any = None

    def settings(self) -> dict[str, Any]:
        return {"image": self.image, "images": self.images, "size": self.size}

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._model = pl_module

    def score(self, dataset: EvaluationSet, embeddings: Tensor, outputs: Outputs | None) -> Rates:
        read = dataset.images
        if outputs is None or read is None:
            return {}
        if self.image >= len(dataset.files):
            raise BioveilError(
                f"--channels.image is {self.image}, and {dataset.name} has {len(dataset.files)} "
                "images. Lower it."
            )
        batches = evenly(len(dataset.files), self.images).split(_BATCH)
        parts = [_statistics(read(batch.tolist(), self.size).float()) for batch in batches]
        shares, psnr, ssim = (torch.cat(column).nanmean(0) for column in zip(*parts, strict=True))
        outputs.measures[f"{dataset.name}/luma/energy in DC %"] = float(shares[0].nan_to_num())
        for name, *pair in zip(_COMPARED, psnr.tolist(), ssim.tolist(), strict=True):
            row = f"{dataset.name}/against luma/{name}"
            outputs.measures |= {f"{row}/PSNR dB": pair[0], f"{row}/SSIM": pair[1]}

        name, count = flagged(dataset.name, dataset.flags), sum(map(len, batches))
        title = f"{name}, {self.size} × {self.size}"
        allowed = self.upload_faces or "synthetic" in dataset.flags

        def figure(kind: str) -> Path:
            return outputs.figure(f"{dataset.name}.{kind}", upload=allowed or kind == "energy")

        image = read([self.image], self.size).float()
        _draw_fusion(figure("dct"), title, image)
        _draw_energy(figure("energy"), f"{title}, mean of {count:,} images", shares)
        _draw_sorting(figure("sorting"), title, image)
        fusions = {row: Encoder(row)(image)[0] for row in _FUSIONS}
        figures.mosaics(figure("fusions"), f"{title}: the four fusions", fusions)
        model = self._model
        if model is not None:
            seen = read([self.image], model.hparams["image_size"]).to(model.device)
            encoded = {getattr(model.encoder, "row", "own encoder"): model.encoder(seen)[0].cpu()}
            figures.mosaics(figure("input"), f"{name}: this run's input before noise", encoded)
        _draw_resemblance(figure("resemblance"), title, image, psnr, ssim)
        return {}


def _statistics(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each image: luma's energy by frequency in percent (Equation 1), PSNR and SSIM."""
    energies = block_dct(images)[:, 0].double().square().sum((2, 3))
    luma = dct.centred_ycbcr(images)[:, 0] + 128
    shares = 100 * energies / energies.sum(1, keepdim=True)
    return shares, *resemblance(_compared_maps(images), luma)


def _compared_maps(images: Tensor) -> Tensor:
    """The first three DCT and DLBP channels that the network gets, then LBP. -> (B, 9, H, W)."""
    hybrid = Encoder("hfcf-dlbp-concat")(images)
    return torch.cat([hybrid[:, :3], hybrid[:, _AC : _AC + 3], lbp.lbp(images)], 1)


def _draw_fusion(path: Path, title: str, image: Tensor) -> None:
    """Figs. 2 and 4."""
    coefficients, rows = block_dct(image), {}
    inputs = *stretched(dct.centred_ycbcr(image)[0]), image[0]
    outputs = *stretched(coefficients[0]), stretched(dct.fuse_frequencies(coefficients)[0])
    for name, first, maps in zip(("Y", "Cb", "Cr", "RGB, fused"), inputs, outputs, strict=True):
        frequencies = [Tile(maps[BLOCK * u + v], f"u={u}, v={v}") for u, v in _SHOWN]
        rows[name] = [Tile(first, "input"), *frequencies]
    note = f"Fusion keeps the value of largest magnitude. DC (u=v=0) is then dropped. {STRETCHED}"
    figures.tiles(path, f"{title}: block DCT and frequency fusion", note, rows)


def _draw_energy(path: Path, title: str, shares: Tensor) -> None:
    """Fig. 3b, from 64 percentages."""
    table = shares.nan_to_num().clamp(min=_LEAST_SHARE).view(BLOCK, BLOCK).numpy()
    names, scale = list(map(str, range(BLOCK))), LogNorm(_LEAST_SHARE, 100)
    with plots.axes(path, title, "Horizontal frequency v", "Vertical frequency u") as plot:
        figures.heat_map(plot, table, names, "Share of the energy of Y - 128 (%)", scale)


def _draw_sorting(path: Path, title: str, image: Tensor) -> None:
    """Figs. 3a, 5 and 6: the DCT and the DLBP channels as they come, and as they are sorted."""
    codes = lbp.dlbp_codes(torch.cat([image, lbp.relative_similarity(image)], 1))
    empty = torch.zeros(1, lbp.MAPS, *image.shape[2:])
    frequencies, patterns = Encoder("hfcf-dlbp-concat")(image)[0].split(_AC)
    stacks = {
        "DCT of Y, with u down and v across": block_dct(image)[0, 0],
        "DLBP by code": lbp.put_dlbp_maps(empty, codes, torch.arange(lbp.MAPS)[None])[0],
        "Fused DCT, by falling energy": frequencies,
        "DLBP, by rising distance to DC": patterns,
    }
    title += ": channels before and after sorting, which drops DC and the DLBP map nearest to it"
    figures.mosaics(path, title, stacks, abreast=2)


def _draw_resemblance(path: Path, title: str, image: Tensor, psnr: Tensor, ssim: Tensor) -> None:
    """Fig. 8: nine maps beside luma, each with its own PSNR and SSIM and with the mean ones."""
    luma, maps = dct.centred_ycbcr(image)[:, 0] + 128, _compared_maps(image)
    image_psnr, image_ssim = (values[0] for values in resemblance(maps, luma))
    rows = {kind: [Tile(luma[0], "Luma")] for kind in ("DCT", "DLBP", "LBP")}
    for n, name in enumerate(_COMPARED):
        numbers = f"{image_psnr[n]:.2f} dB, {image_ssim[n]:.3f}\n{psnr[n]:.2f} dB, {ssim[n]:.3f}"
        rows[name.split()[0]].append(Tile(stretched(maps[0, n]), f"{name}\n{numbers}"))
    note = f"Above each: this image's numbers, then the mean over the images. {STRETCHED}"
    figures.tiles(path, f"{title}: PSNR and SSIM against luma", note, rows)
