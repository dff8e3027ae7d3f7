"""Inversion by one who knows the encoder and the noise's parameters, and has other people's faces.

An uploaded channel is modelled as gain × a frequency of luma + offset + residue + noise. The
residue is what fusion, DLBP maps and clipping add. The other faces give those terms, and a prior.

N images, S uploaded frequency channels, F the 63 AC frequencies, K PartialFace's choices of subset
and order, H and W height and width.
"""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from bioveil.attacks.least_squares import CoefficientSolver
from bioveil.nn import LaplaceNoise
from bioveil.transforms import ROWS, Encoder
from bioveil.transforms.dct import FREQUENCIES, centred_ycbcr, rgb_from_ycbcr

_AC = FREQUENCIES - 1
_LEAST_VARIANCE = 1e-4  # also assumed of a value that has no noise but that of rounding
_REWEIGHTINGS = 3
_TRIAL_IMAGES = 8


class WhiteBox:
    """Uploads (N, channels, H, W) -> RGB (N, 3, H, W) in 0..255.

    Args:
        encoder: The client's.
        noise: The client's, or None.
        faces: The attacker's own, uint8 (N, 3, H, W).
        least_gain: In dB, for which reweighting is worth four times the work.
    """

    @torch.no_grad()
    def __init__(
        self, encoder: Encoder, noise: LaplaceNoise | None, faces: Tensor, least_gain: float = 0.0
    ) -> None:
        self._row, self._noise = encoder.row, noise
        planes = centred_ycbcr(faces.double())
        self._mean = planes.mean(0)
        self._planes: list[_Plane] = []
        if self._row == "arcface":
            return
        clean = torch.cat([encoder(batch) for batch in faces.split(16)])
        clean = noise.clipped(clean) if noise else clean
        variance = 2 * noise.scale().double().square() if noise else torch.zeros_like(clean[0])
        order = encoder.frequencies(faces)
        kept = order.shape[1]
        for colour in range(3 if self._row == "dctdp" else 1):
            slots = slice(colour * kept, (colour + 1) * kept)
            self._planes.append(
                _Plane(
                    planes[:, colour],
                    clean[:, slots],
                    order,
                    variance[slots],
                    ROWS[self._row].colour,
                )
            )

        # Reweighting helps where the residue is a few outliers. The attacker tries it out.
        trial, luma = clean[:_TRIAL_IMAGES], self._planes[0]
        trial = noise(trial, torch.arange(len(trial))) if noise else trial
        errors = {}
        for luma.reweightings in 0, _REWEIGHTINGS:
            recovered = self.invert(trial)[0]
            wrong = centred_ycbcr(recovered)[:, 0] - planes[: len(trial), 0]
            decibels = 10 * float(wrong.var((1, 2)).log10().mean())
            errors[luma.reweightings] = decibels + least_gain * bool(luma.reweightings)
        luma.reweightings = min(errors, key=errors.__getitem__)

    @torch.no_grad()
    def invert(self, uploads: Tensor) -> tuple[Tensor, Tensor | None]:
        """The faces, and the frequency that each channel was taken for, (N, S) from 0."""
        if self._noise:
            uploads = uploads - self._noise.loc
        if self._row == "arcface":
            return (127.5 * (uploads + 1)).clamp(0, 255), None
        planes = self._mean.repeat(len(uploads), 1, 1, 1)
        orders = []
        for image, upload in zip(planes, uploads, strict=True):
            for colour, plane in enumerate(self._planes):
                image[colour], order = plane.invert(upload[colour * _AC :][: plane.slots].double())
            orders.append(order)
        return rgb_from_ycbcr(planes).float().clamp(0, 255), torch.stack(orders)


class _Plane:
    """Recovers one of Y, Cb and Cr, as a departure from the mean face's."""

    def __init__(
        self, planes: Tensor, clean: Tensor, order: Tensor, noise: Tensor, fusion: str | None
    ) -> None:
        """`clean` (N, S, H, W) is what `planes` upload before noise of the variance `noise`."""
        self.slots, self.reweightings, self._noise = order.shape[1], 0, noise
        self._fusion = fusion
        self._solver = solver = CoefficientSolver(planes.shape[1], planes.shape[2], planes.device)
        self._mean = planes.mean(0)
        self._mean_coefficients = solver.coefficients(self._mean)

        spread = sum((solver.coefficients(x) - self._mean_coefficients).square() for x in planes)
        spread = torch.as_tensor(spread) / len(planes)
        counts = planes.new_zeros(self.slots, _AC)
        counts.scatter_add_(1, order.T, torch.ones_like(order.T, dtype=torch.float64))
        self._surprise = -(counts + 0.1).log()
        self._usual = _assign(self._surprise)
        self._sorted_per_image = bool((order != order[0]).any())
        self._size = (
            (spread + self._mean_coefficients.square()).mean((1, 2), True)[self._usual].sqrt()
        )

        sums = planes.new_zeros(6, self.slots, 1, 1)
        for plane, sent, frequencies in zip(planes, clean, order, strict=True):
            x, (y, kept) = solver.coefficients(plane)[frequencies], self._read(sent.double())
            sums += (kept * torch.stack([kept, x, y, x * x, x * y, y * y])).sum((2, 3), True)
        x, y, xx, xy, yy = sums[1:] / sums[0].clamp(min=1)
        self._gain = (xy - x * y) / (xx - x * x + _LEAST_VARIANCE**2)
        self._offset = y - self._gain * x
        self._residue = (yy - y * y - self._gain * (xy - x * y)).clamp(min=_LEAST_VARIANCE)
        # The frequencies at a pixel describe one unknown, so together they weigh as one.
        self._prior = 1 / (_AC * (spread + _LEAST_VARIANCE))
        self._ridge = 1 / (planes[0].numel() * float(planes.var(0).mean() + 1))

    def invert(self, upload: Tensor) -> tuple[Tensor, Tensor]:
        seen, kept = self._read(upload)
        seen, weights = seen - self._offset, kept / (self._noise + self._residue)
        order = self._recover_order(seen, weights) if self._sorted_per_image else self._usual
        plane = self._solve(seen, weights, order)
        for _ in range(self.reweightings):
            misfit = seen - self._gain * self._solver.coefficients(plane)[order]
            weights = kept / (self._noise + self._residue.clamp(max=0.01) + misfit.square())
            plane = self._solve(seen, weights, order)
        return plane, order

    def _read(self, upload: Tensor) -> tuple[Tensor, Tensor]:
        """What is most nearly linear in the frequencies, and 1 where it is worth reading.

        A DLBP map is mostly zero. Where it is not, `add` is spoilt, and `multi` keeps the sign.
        """
        margin = 3 * self._noise.sqrt()
        if self._fusion == "add":
            return upload, (upload < 2 * self._size + margin).double()
        if self._fusion == "multi":
            return upload.asinh(), (upload.abs() > margin).double()
        return upload, torch.ones_like(upload)

    def _solve(self, seen: Tensor, weights: Tensor, order: Tensor) -> Tensor:
        departure = seen - self._gain * self._mean_coefficients[order]
        total = self._prior.index_add(0, order, weights * self._gain.square())
        pulls = torch.zeros_like(total).index_add_(0, order, weights * self._gain * departure)
        return self._mean + self._solver.solve(total, pulls, self._ridge)

    def _recover_order(self, seen: Tensor, weights: Tensor) -> Tensor:
        """Any two channels imply the others, and the first two are the gradients, in some order."""
        first_two = weights * (torch.arange(self.slots, device=seen.device) < 2)[:, None, None]
        swapped = torch.cat([self._usual[:2].flip(0), self._usual[2:]])
        matched = []
        for guess in self._usual, swapped:
            order, _ = self._match(seen, weights, self._solve(seen, first_two, guess))
            matched.append(self._match(seen, weights, self._solve(seen, weights, order)))
        return min(matched, key=lambda match: match[1])[0]

    def _match(self, seen: Tensor, weights: Tensor, plane: Tensor) -> tuple[Tensor, float]:
        """The likeliest frequency of each channel if `plane` is right, and how unlikely that is."""
        exact = self._solver.coefficients(plane).flatten(1).T
        squares = (weights * self._gain.square()).flatten(1) @ exact.square()
        costs = squares / 2 - (weights * self._gain * seen).flatten(1) @ exact + self._surprise
        order = _assign(costs)
        return order, float(costs.gather(1, order[:, None]).sum())


def _assign(costs: Tensor) -> Tensor:
    return torch.from_numpy(linear_sum_assignment(costs.cpu().numpy())[1]).to(costs.device)


class PartialWhiteBox:
    """Inverts PartialFace, knowing its subsets and not which of them an upload used.

    It reads luma alone, and gives each face the mean face's colours.

    Args:
        choices: The client's frequencies, (K, S) from 1.
        faces: The attacker's own, uint8 (N, 3, H, W).
    """

    def __init__(self, choices: Tensor, faces: Tensor) -> None:
        planes = centred_ycbcr(faces.double())
        self._choices, self._mean = choices - 1, planes.mean(0)
        self._solver = solver = CoefficientSolver(faces.shape[2], faces.shape[3], faces.device)
        self._usual = solver.coefficients(self._mean[0])
        spread, products = torch.zeros_like(self._usual), planes.new_zeros(())
        for luma in planes[:, 0]:
            coefficients = solver.coefficients(luma)
            spread += (coefficients - self._usual).square() / len(faces)
            products = products + _products(coefficients) / len(faces)
        products += _LEAST_VARIANCE**2 * torch.eye(len(products), device=faces.device)
        covariances = products[self._choices[:, :, None], self._choices[:, None]]
        self._precisions, self._volumes = covariances.inverse(), covariances.logdet()
        # As for the other encoders: the frequencies at a pixel together weigh as one.
        self._prior = 1 / (len(spread) * (spread + _LEAST_VARIANCE))
        self._ridge = 1 / (spread[0].numel() * float(planes[:, 0].var(0).mean() + 1))

    def invert(self, uploads: Tensor) -> Tensor:
        """(N, 3·S, H, W) -> RGB (N, 3, H, W) in 0..255."""
        planes = self._mean.repeat(len(uploads), 1, 1, 1)
        for image, seen in zip(planes, uploads[:, : self._choices.shape[1]].double(), strict=True):
            # The frequencies mix a few differences between pixels, so their ratios name them.
            surprise = (self._precisions * _products(seen)).sum((1, 2)) + self._volumes
            order = self._choices[int(surprise.argmin())]
            total = self._prior.index_add(0, order, torch.ones_like(seen) / _LEAST_VARIANCE)
            pulls = torch.zeros_like(total).index_add_(0, order, seen - self._usual[order])
            image[0] += self._solver.solve(total, pulls / _LEAST_VARIANCE, self._ridge)
        return rgb_from_ycbcr(planes).float().clamp(0, 255)


def _products(channels: Tensor) -> Tensor:
    """(C, H, W) -> the mean product of each two channels, (C, C)."""
    return channels.flatten(1) @ channels.flatten(1).T / channels[0].numel()
