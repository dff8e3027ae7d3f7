"""From protected templates back to embeddings, with and without their keys.

B victims, R templates of each, D embedding length, L template length, m terms, K guesses.
"""

import random
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from bioveil.metrics.search import unit_length
from bioveil.protection import PolyProtect, SignProjection, TemplateProtection

_VICTIMS_AT_ONCE = 32
_ITERATIONS = 12
_TRUST = 1e3  # a template's precision, in units of the prior's
_SHRINKAGE = 0.05


class Prior:
    """A Gaussian over the attacker's own unit embeddings (N, D), of other people."""

    def __init__(self, embeddings: Tensor) -> None:
        self.embeddings = unit_length(embeddings.float())
        self.size = embeddings.shape[1]
        self.mean = self.embeddings.mean(0)
        isotropic = torch.eye(self.size, device=self.mean.device) / self.size
        self.covariance = self.embeddings.T.cov(correction=0).lerp(isotropic, _SHRINKAGE)
        self.precision = self.covariance.inverse()


def with_keys(scheme: TemplateProtection, templates: Tensor, keys: Tensor, prior: Prior) -> Tensor:
    """Templates (B, R, L) of one embedding, with their keys -> (B, D)."""
    assert isinstance(scheme, PolyProtect | SignProjection)
    parts = zip(
        templates.float().split(_VICTIMS_AT_ONCE), keys.split(_VICTIMS_AT_ONCE), strict=True
    )
    if isinstance(scheme, PolyProtect):
        return torch.cat([_levenberg_marquardt(scheme, *part, prior) for part in parts])
    return torch.cat([_from_signs(scheme, *part, prior) for part in parts])


def _positions(scheme: PolyProtect, length: int) -> Tensor:
    """(L, m): the element that each term reads. Those past the embedding's end are padding."""
    return torch.arange(length)[:, None] * (scheme.m - scheme.overlap) + torch.arange(scheme.m)


def _levenberg_marquardt(scheme: PolyProtect, stored: Tensor, keys: Tensor, prior: Prior) -> Tensor:
    """Hahn and Marcel's attack, with the prior choosing among the solutions."""
    count, size = len(stored), prior.size
    places = _positions(scheme, stored.shape[2]).to(stored.device)
    padded = max(size, int(places.max()) + 1)
    pairs = (places[:, :, None] * padded + places[:, None]).flatten()
    c, e = keys[:, :, :1], keys[:, :, 1:]  # (B, R, 1, m)
    weights = (_TRUST * size) ** 0.5 / (stored.norm(dim=2, keepdim=True) + 1e-30)
    c, templates = c * weights[..., None], stored * weights

    def misfit(v: Tensor, trust: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        terms = F.pad(v, (0, padded - size))[:, None, places]
        residuals = trust * ((c * terms**e).sum(3) - templates)
        pull = (v - prior.mean) @ prior.precision
        cost = residuals.square().sum((1, 2)) + (pull * (v - prior.mean)).sum(1)
        return cost, residuals, trust[..., None] * c * e * terms ** (e - 1)

    # Without a linear term, zero would be a saddle.
    v = (0.9 * prior.mean + 0.1 * prior.embeddings[0]).repeat(count, 1)
    damping = v.new_full((count, 1), 1e-2)
    for _ in range(_ITERATIONS):
        # A template counts as far as it is explained, or a strongly curved one traps the search.
        trust = (1 + misfit(v, v.new_ones(1))[1].square().mean(2, True)).rsqrt()
        cost, residuals, slopes = misfit(v, trust)
        gradient = v.new_zeros(count, padded)
        gradient.index_add_(1, places.flatten(), (slopes * residuals[..., None]).sum(1).flatten(1))
        gradient = gradient[:, :size] + (v - prior.mean) @ prior.precision
        normal = v.new_zeros(count, padded * padded)
        normal.index_add_(1, pairs, (slopes[..., None] * slopes[..., None, :]).sum(1).flatten(1))
        normal = normal.view(count, padded, padded)[:, :size, :size] + prior.precision
        normal.diagonal(dim1=1, dim2=2).mul_(1 + damping)
        factor, failed = torch.linalg.cholesky_ex(normal)
        trial = v - torch.cholesky_solve(gradient[..., None], factor)[..., 0]
        better = ((misfit(trial, trust)[0] < cost) & (failed == 0))[:, None]
        v, damping = torch.where(better, trial, v), torch.where(better, damping / 10, damping * 10)
    return v


def _from_signs(scheme: SignProjection, templates: Tensor, keys: Tensor, prior: Prior) -> Tensor:
    """The best linear estimate: a sign is √(2/π) × its projection, plus noise of 1 − 2/π."""
    gain, noise = (2 / torch.pi) ** 0.5, 1 - 2 / torch.pi
    estimates = []
    for signs, own_keys in zip(templates, keys, strict=True):
        rows = torch.cat([scheme.projection(key, prior.size) for key in own_keys]) * gain
        normal = rows.T @ rows / noise + prior.precision
        right = (signs.flatten() - rows @ prior.mean) @ rows / noise
        estimates.append(prior.mean + torch.linalg.solve(normal, right))
    return torch.stack(estimates)


def without_keys(scheme: TemplateProtection, prior: Prior) -> Callable[[Tensor], Tensor]:
    """A linear estimate from templates (B, L) alone. -> (B, K, D), of which the best counts."""
    device = prior.mean.device
    if isinstance(scheme, PolyProtect):
        sample = scheme.protect(prior.mean[None], scheme.draw_keys(1, random.Random(0)))
        return _from_linear_term(_positions(scheme, sample.shape[1]).to(device), prior)
    keys = scheme.draw_keys(len(prior.embeddings), random.Random(0))
    return _regression(scheme, keys.to(device), prior)


def with_known_pairs(
    scheme: TemplateProtection, key: Tensor, prior: Prior
) -> Callable[[Tensor], Tensor]:
    """As `without_keys`, for a gallery of one key, in which the attacker has enrolled its own."""
    return _regression(scheme, key.expand(len(prior.embeddings), *key.shape), prior)


def _regression(
    scheme: TemplateProtection, keys: Tensor, prior: Prior
) -> Callable[[Tensor], Tensor]:
    known = unit_length(scheme.protect(prior.embeddings, keys)).float()
    ridge = 0.1 * len(known) / known.shape[1] * torch.eye(known.shape[1], device=known.device)
    regression = torch.linalg.solve(
        known.T @ known + ridge, known.T @ (prior.embeddings - prior.mean)
    )
    return lambda templates: (prior.mean + unit_length(templates).float() @ regression)[:, None]


def _from_linear_term(places: Tensor, prior: Prior) -> Callable[[Tensor], Tensor]:
    """Higher powers of a unit vector are small, so a template is nearly ± a slice of it.

    The prior tells which of the m slices, and fills in the rest. Both signs are guesses.
    """
    slices = []
    for read in places.T:
        read = read[read < prior.size]
        ridge = 0.1 / prior.size * torch.eye(len(read), device=read.device)
        covariance = prior.covariance[read][:, read] + ridge
        slices.append((read, covariance.inverse(), covariance.logdet()))

    def estimate(templates: Tensor) -> Tensor:
        # Even powers add an offset.
        centred = templates - templates.mean(1, keepdim=True)
        centred = unit_length(centred).float() * (len(places) / prior.size) ** 0.5
        surprises, guesses = [], []
        for read, precision, volume in slices:
            whitened = centred[:, : len(read)] @ precision
            surprises.append(((whitened * centred[:, : len(read)]).sum(1) + volume) / len(read))
            guesses.append(whitened @ prior.covariance[read])
        best = torch.stack(guesses)[torch.stack(surprises).argmin(0), torch.arange(len(templates))]
        return torch.stack([best, -best], 1)

    return estimate
