"""The network inputs of the eight rows of HFCF's Table 1 (§3.4).

B batch, H and W height and width.
"""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from bioveil import _jit
from bioveil.errors import BioveilError
from bioveil.transforms import dct, lbp

ChannelOrder = Literal["image", "fitted"]
Colour = Literal["lbp"] | lbp.Combine
_AC = dct.FREQUENCIES - 1


class Row(NamedTuple):
    channels: int
    frequencies: int = 0  # sorted AC channels kept; 0 in the unsorted rows
    colour: Colour | None = None


ROWS = {
    "arcface": Row(3),
    "dctdp": Row(189),
    "dctdp-ff": Row(63),
    "hfcf-lbp-concat": Row(66, 63, "lbp"),
    "hfcf-dlbp-add": Row(63, 63, "add"),
    "hfcf-dlbp-concat-30": Row(30, 15, "concat"),
    "hfcf-dlbp-concat": Row(126, 63, "concat"),
    "hfcf-dlbp-multi": Row(63, 63, "multi"),
}


class Encoder(dct.Transform):
    """RGB (B, 3, H, W) in 0..255 -> float32 (B, channels, H, W), before noise.

    Args:
        row: A row of Table 1. `arcface` only scales RGB to -1..1.
        order: Sort the `hfcf-*` channels for each `image`, or in one order `fitted` by `fit`.
    """

    frequency_order: Tensor
    map_order: Tensor

    def __init__(self, row: str, order: ChannelOrder = "image") -> None:
        super().__init__()
        if row not in ROWS:
            raise BioveilError(f"Unknown encoder {row!r}. Choose from {', '.join(ROWS)}.")
        if order not in ("image", "fitted"):
            raise BioveilError(f"Unknown channel order {order!r}. Choose image or fitted.")
        self.row = row
        self.channels, self._frequencies, self._colour = ROWS[row]
        self.uses_colour = self._colour is not None
        if row == "dctdp":
            self.dct = dct.BlockDCT(dc=False)
        if self.uses_colour:
            self.lbp: Any = lbp.LBP() if self._colour == "lbp" else lbp.DLBP()
        self._fixed = order == "fitted" and self.uses_colour
        self.needs_fit = self._fixed
        if self._fixed:
            self.register_buffer("frequency_order", torch.zeros(_AC, dtype=torch.int64))
            self.register_buffer("map_order", torch.zeros(lbp.MAPS, dtype=torch.int64))
            self.register_load_state_dict_post_hook(_note_loaded_order)

    def similarity(self, images: Tensor) -> Tensor:
        """The three planes that DLBP decodes beside R, G and B. Override it to try others."""
        return lbp.relative_similarity(images)

    @torch.no_grad()
    def fit(self, batches: Iterable[Tensor]) -> None:
        """Fix the channel order by total energy and distance over batches of training images."""
        if not self._fixed:
            return
        energies, distances = [], []
        for batch in batches:
            images = dct.as_float_rgb(batch.to(self.map_order.device))
            dc, energy = dct.Fused(images).dc_and_energies()
            energies.append(energy)
            codes = lbp.DLBP.codes(images, self.similarity)
            distances.append(lbp.dlbp_distances(codes, _luma(dc)).double())
        self.frequency_order.copy_(_ranking(-torch.cat(energies).sum(0)))
        self.map_order.copy_(_ranking(torch.cat(distances).sum(0)))
        self.needs_fit = False

    def forward(self, images: Tensor) -> Tensor:
        if self.row == "dctdp":
            return self.dct(images)  # type: ignore[no-any-return]
        images = dct.as_float_rgb(images)
        if self.row == "arcface":
            return (images / 127.5).sub_(1)
        if self._colour is None:
            return dct.Fused(images).ac()
        if self.needs_fit:
            raise BioveilError("This encoder has order='fitted': call its fit() before using it.")
        if self.channels < _AC and not _jit.runs_on(images):
            # It ranks all the frequencies, which for the whole batch would outweigh its output.
            return torch.cat([self._hybrid(part, self._colour) for part in images.chunk(3)])
        return self._hybrid(images, self._colour)

    def frequencies(self, images: Tensor) -> Tensor:
        """Which AC frequency, from 0, each frequency channel holds. -> (B, 63), or fewer if cut."""
        if not self.uses_colour:
            return torch.arange(_AC, device=images.device).expand(len(images), _AC)
        if self._fixed:
            return self.frequency_order[: self._frequencies].expand(len(images), -1)
        _, energies = dct.Fused(dct.as_float_rgb(images)).dc_and_energies()
        return _ranking(-energies)[:, : self._frequencies]

    def __repr__(self) -> str:
        # Without its steps, since a recogniser's fingerprint covers this text.
        return f"{type(self).__name__}({self.row}, channels={self.channels})"

    def _hybrid(self, images: Tensor, colour: Colour) -> Tensor:
        batch, kept, fused = len(images), self._frequencies, dct.Fused(images)
        if self._fixed:
            frequencies = self.frequency_order
        else:
            dc, energies = fused.dc_and_energies()
            dc, frequencies = _luma(dc), _ranking(-energies)
        out: Tensor = fused.select(frequencies[..., :kept], self.channels)
        del fused  # which on a GPU holds every coefficient
        if colour == "lbp":
            out[:, kept:] = self.lbp(images)
            return out

        codes = self.lbp.codes(images, self.similarity)
        order = self.map_order if self._fixed else _ranking(lbp.dlbp_distances(codes, dc))
        # The nearest map shows the face best, and is dropped.
        chosen = order[..., 1 : 1 + kept].expand(batch, kept)
        return lbp.put_dlbp_maps(out, codes, chosen, colour)


def _note_loaded_order(encoder: Encoder, _: object) -> None:
    encoder.needs_fit = not encoder.frequency_order.any()


def _ranking(values: Tensor) -> Tensor:
    return values.argsort(dim=-1, stable=True)


def _luma(dc: Tensor) -> Tensor:
    return dc / dct.BLOCK + 128
