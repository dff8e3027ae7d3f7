"""What the encoders make of a face (HFCF Figs. 2 to 8).

B batch, C channels, H and W height and width.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from lightning import LightningModule, Trainer
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from torch import Tensor

from bioveil.callbacks.scoring.evaluation import Scorer
from bioveil.errors import BioveilError
from bioveil.metrics import Estimate, EvaluationSet
from bioveil.metrics.measures import WINDOW, resemblance, stretched
from bioveil.metrics.protocols import evenly, flagged
from bioveil.reports import plots
from bioveil.results.records import Outputs
from bioveil.transforms import Encoder, block_dct, dct, lbp
from bioveil.transforms.dct import BLOCK

MAX_SIZE = 256
_FUSIONS = "hfcf-lbp-concat", "hfcf-dlbp-add", "hfcf-dlbp-multi", "hfcf-dlbp-concat"
_COMPARED = (
    *(f"{kind} {n}" for kind in ("DCT", "DLBP") for n in (1, 2, 3)),
    *(f"LBP {colour}" for colour in "RGB"),
)
_AC = dct.FREQUENCIES - 1
_BATCH = 16
_STRETCHED = "Each tile is stretched to its own range."
_SHOWN = (0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (2, 0), (7, 7)
_FREQUENCY_AXES = {"xlabel": "Horizontal frequency v", "ylabel": "Vertical frequency u"}
_MOST_TILES, _LEAST_TILE = 256, 64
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

    def score(
        self, dataset: EvaluationSet, embeddings: Tensor, outputs: Outputs | None
    ) -> dict[str, Estimate]:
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
        planes, coefficients = dct.centred_ycbcr(image)[0], block_dct(image)
        fused = dct.fuse_frequencies(coefficients)[0]
        fusions = {row: Encoder(row)(image)[0] for row in _FUSIONS}
        _draw_fusion(figure("dct"), title, image[0], planes, coefficients[0], fused)
        _draw_energy(figure("energy"), f"{title}, mean of {count:,} images", shares)
        _draw_sorting(
            figure("sorting"),
            title,
            (coefficients[0, 0], _dlbp_maps(image)),
            fusions["hfcf-dlbp-concat"].split(_AC),
        )
        _draw_stacks(figure("fusions"), f"{title}: the four fusions", fusions)
        model = self._model
        if model is not None:
            seen = read([self.image], model.hparams["image_size"]).to(model.device)
            encoded = {getattr(model.encoder, "row", "own encoder"): model.encoder(seen)[0].cpu()}
            _draw_stacks(figure("input"), f"{name}: this run's input before noise", encoded)
        maps, (_, image_psnr, image_ssim) = _compared_maps(image)[0], _statistics(image)
        numbers = {"this image": (image_psnr[0], image_ssim[0]), f"mean of {count:,}": (psnr, ssim)}
        _draw_resemblance(figure("resemblance"), title, planes[0], _COMPARED, maps, numbers)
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


def _dlbp_maps(image: Tensor) -> Tensor:
    """(1, 3, H, W) -> (64, H, W), by code."""
    codes = lbp.dlbp_codes(torch.cat([image, lbp.relative_similarity(image)], 1))
    maps = torch.zeros(1, lbp.MAPS, *image.shape[2:])
    return lbp.put_dlbp_maps(maps, codes, torch.arange(lbp.MAPS)[None])[0]


def _draw_fusion(
    path: Path, title: str, image: Tensor, planes: Tensor, coefficients: Tensor, fused: Tensor
) -> None:
    """Figs. 2 and 4, from the image, its YCbCr planes, their (3, 64, H, W), and (64, H, W)."""
    with plots.canvas(path, (7.4, 4.8)) as figure:
        plots.heading(figure, f"{title}: block DCT and frequency fusion")
        plots.footnote(
            figure, f"Fusion keeps the value of largest magnitude. DC is then dropped. {_STRETCHED}"
        )
        grid = figure.subplots(4, 1 + len(_SHOWN))
        firsts, names = [*stretched(planes), image], ("Y", "Cb", "Cr", "RGB, fused")
        for line, name, first, maps in zip(
            grid, names, firsts, [*coefficients, fused], strict=True
        ):
            tiles = stretched(maps[[BLOCK * u + v for u, v in _SHOWN]])
            for plot, tile in zip(line, [first, *tiles], strict=True):
                plots.picture(plot, tile)
            line[0].set_ylabel(name)
        headings = "input", "DC", *(f"u={u}, v={v}" for u, v in _SHOWN[1:])
        for plot, text in zip(grid[0], headings, strict=True):
            plot.set_title(text, fontsize=9)


def _draw_energy(path: Path, title: str, shares: Tensor) -> None:
    """Fig. 3b, from 64 percentages."""
    with plots.canvas(path, (7.4, 6.2)) as figure:
        plots.heading(figure, f"{title}: energy of Y - 128 by frequency")
        plot, norm = figure.subplots(), LogNorm(_LEAST_SHARE, 100)
        table = shares.nan_to_num().view(BLOCK, BLOCK).numpy()
        shown = plot.imshow(table.clip(_LEAST_SHARE), cmap="cividis", norm=norm)
        for (u, v), share in np.ndenumerate(table):
            text = f"{share:.3g}" if share >= 0.1 else f"{share:.0e}".replace("e-0", "e-")
            colour = "black" if share > 0.001 else "white"
            plot.text(v, u, text, ha="center", va="center", fontsize=9, color=colour)
        plot.set(**_FREQUENCY_AXES)
        figure.colorbar(shown, label="Share of the energy (%)")


def _draw_sorting(
    path: Path, title: str, natural: Sequence[Tensor], ordered: Sequence[Tensor]
) -> None:
    """Figs. 3a, 5 and 6: the DCT and the DLBP channels as they come, and as they are sorted."""
    with plots.canvas(path, (7.4, 8.5)) as figure:
        plots.heading(figure, f"{title}: channels before and after sorting")
        plots.footnote(figure, f"DC and the DLBP map nearest to it are dropped. {_STRETCHED}")
        panels = {
            "DCT of Y": natural[0],
            "DLBP maps by code": natural[1],
            "Fused DCT, by falling energy": ordered[0],
            "DLBP maps, by rising distance to DC": ordered[1],
        }
        grid = figure.subplots(2, 2).flatten()
        for plot, (name, maps) in zip(grid, panels.items(), strict=True):
            _mosaic(plot, name, maps, BLOCK)
        grid[0].set(**_FREQUENCY_AXES, yticklabels=range(BLOCK))


def _draw_stacks(path: Path, title: str, inputs: dict[str, Tensor]) -> None:
    """Fig. 7: the channels (C, H, W) of each encoder."""
    columns = min(18, max(len(maps) for maps in inputs.values()))
    heights = [math.ceil(len(maps[:_MOST_TILES]) / columns) for maps in inputs.values()]
    with plots.canvas(
        path, (7.4, 0.7 + 0.75 * len(inputs) + 6.7 * sum(heights) / columns)
    ) as figure:
        plots.heading(figure, title)
        plots.footnote(figure, _STRETCHED)
        grid = figure.subplots(len(inputs), squeeze=False, height_ratios=heights)[:, 0]
        for plot, (name, maps) in zip(grid, inputs.items(), strict=True):
            _mosaic(plot, f"{name}: {len(maps)} channels", maps[:_MOST_TILES], columns)


def _draw_resemblance(
    path: Path,
    title: str,
    luma: Tensor,
    names: Sequence[str],
    maps: Tensor,
    numbers: dict[str, tuple[Tensor, Tensor]],
) -> None:
    """Fig. 8: nine maps beside `luma`, which is centred, with PSNR and SSIM below each."""
    with plots.canvas(path, (7.4, 8.2)) as figure:
        plots.heading(figure, f"{title}: PSNR and SSIM against luma")
        lines = ", then ".join(numbers)
        plots.footnote(figure, f"Below each: {lines}. {_STRETCHED}")
        grid = figure.subplots(3, 4)
        plots.picture(grid[0, 0], luma + 128)
        grid[0, 0].set_title("Luma", fontsize="medium")
        for plot in grid[1:, 0]:
            plot.set_axis_off()
        for n, (plot, tile) in enumerate(zip(grid[:, 1:].flat, stretched(maps), strict=True)):
            plots.picture(plot, tile)
            plot.set_title(names[n], fontsize="medium")
            texts = (f"{psnr[n]:.2f} dB, {ssim[n]:.3f}" for psnr, ssim in numbers.values())
            plot.set_xlabel("\n".join(texts))


def _mosaic(plot: Axes, name: str, maps: Tensor, columns: int) -> None:
    # One picture of all tiles, since matplotlib takes seconds to lay out hundreds.
    rows = math.ceil(len(maps) / columns)
    grain = max(1, _LEAST_TILE // max(maps.shape[1:]))  # keeps the gap between small tiles thin
    tiles = stretched(maps).float().repeat_interleave(grain, 1).repeat_interleave(grain, 2)
    tiles = F.pad(tiles, (1, 1, 1, 1, 0, rows * columns - len(maps)), value=torch.nan)
    sheet = tiles.unflatten(0, (rows, columns)).transpose(1, 2).flatten(2).flatten(0, 1)
    extent = -0.5, columns - 0.5, rows - 0.5, -0.5
    plot.imshow(sheet.numpy(), cmap="gray", vmin=0, vmax=255, extent=extent)
    plot.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5), frame_on=False)
    plot.set_title(name, fontsize="medium", parse_math=False)
    plot.set_xticks(range(columns))
    plot.set_yticks(range(rows), [str(row * columns) for row in range(rows)])
    plot.set(xlabel="Offset in the row", ylabel="First channel")
    plot.tick_params(length=0, labelsize=9)
