"""ISO/IEC 24745's three criteria for template protection, beside its accuracy.

B victims, D embedding length.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bioveil import calibration
from bioveil._progress import progress
from bioveil.attacks import Attack, TemplateLeak
from bioveil.attacks.templates import Prior, with_keys, with_known_pairs, without_keys
from bioveil.metrics import Estimate, leakage
from bioveil.metrics.search import unit_length
from bioveil.protection import PolyProtect, SignProjection, TemplateProtection, protect
from bioveil.results import environment
from bioveil.results.records import Outputs

_MULTIPLICITIES = 1, 5
_INVERTED = 100  # victims of the attack with keys, which factorises a D × D matrix at every step


class Embeddings(NamedTuple):
    """Unit length. `attacked` and `others` are two photos of each victim, (B, D)."""

    public: Tensor
    strangers: Tensor
    identities: Tensor  # of `strangers`
    attacked: Tensor
    others: Tensor


class Unprotected(TemplateProtection):
    """The positive control."""

    def draw_keys(self, count: int, generator: random.Random) -> Tensor:
        return torch.arange(count)[:, None]

    def protect(self, embeddings: Tensor, keys: Tensor) -> Tensor:
        return embeddings


class WithoutKeys(Attack):
    name = "no key"

    def applies_to(self, protection: object) -> bool:
        return isinstance(protection, TemplateProtection)

    def recover(self, leak: TemplateLeak) -> Tensor:
        return without_keys(leak.protection, leak.own)(leak.templates[:, 0])


class KnownPairs(WithoutKeys):
    name = "known pairs"

    def recover(self, leak: TemplateLeak) -> Tensor:
        return with_known_pairs(leak.protection, leak.keys[0, 0], leak.own)(leak.shared)


@dataclass
class WithKeys(Attack):
    count: int

    @property
    def name(self) -> str:
        return f"keys of {self.count}"

    def applies_to(self, protection: object) -> bool:
        return isinstance(protection, PolyProtect | SignProjection)

    def recover(self, leak: TemplateLeak) -> Tensor:
        stolen = slice(_INVERTED), slice(self.count)
        return with_keys(leak.protection, leak.templates[stolen], leak.keys[stolen], leak.own)


def schemes(of_the_run: TemplateProtection | None) -> dict[str, TemplateProtection]:
    """By the name of their rows. The run's scheme is added unless it is among the usual ones."""
    named: dict[str, TemplateProtection] = {"unprotected": Unprotected()}
    named |= {f"PolyProtect, overlap {n}": PolyProtect(overlap=n) for n in range(5)}
    named |= {f"SignProjection, {bits} bits": SignProjection(bits) for bits in (128, 1024)}
    if of_the_run is not None and repr(of_the_run) not in map(repr, named.values()):
        named[f"the run's {type(of_the_run).__name__}"] = of_the_run
    return named


def audit(
    named: dict[str, TemplateProtection],
    embeddings: Embeddings,
    fmr: float,
    outputs: Outputs,
    others: Sequence[Attack] = (),
) -> dict[str, Estimate]:
    device = environment.best_device()
    prior, rates = Prior(embeddings.public.to(device)), {}
    threshold = calibration.threshold(embeddings.strangers, embeddings.identities, fmr)

    def note(row: str, guesses: Tensor) -> None:
        """An inversion succeeds if the unprotected system takes it for its owner."""
        count, guesses = len(guesses), guesses.cpu().reshape(len(guesses), -1, guesses.shape[-1])
        scores = leakage.match_scores(
            guesses, embeddings.attacked[:count], embeddings.others[:count]
        )
        rates.update({f"{row}/{k}": v for k, v in leakage.match_rates(*scores, threshold).items()})
        outputs.measures[f"{row}/victims"] = count
        outputs.measures[f"{row}/median cosine"] = float(scores[0].median())

    for name, scheme in progress(named.items(), "templates"):
        count, most = len(embeddings.attacked), max(_MULTIPLICITIES)
        drawn = scheme.draw_keys(most * count, random.Random(1)).unflatten(0, (most, count))
        templates = torch.stack([scheme.protect(embeddings.attacked, keys) for keys in drawn], 1)
        shared = protect(scheme, embeddings.attacked, drawn[0, 0])
        by_victim = drawn.transpose(0, 1).to(device)
        leak = TemplateLeak(scheme, prior, templates.to(device), by_victim, shared.to(device))
        for attack in WithoutKeys(), KnownPairs(), *map(WithKeys, _MULTIPLICITIES), *others:
            if attack.applies_to(scheme):
                note(f"{name}, {attack.name}", attack.recover(leak))

        first, later = templates[:, 0], scheme.protect(embeddings.others, drawn[1])
        estimate = without_keys(scheme, prior)
        guesses, again = estimate(first.to(device)).cpu(), estimate(later.to(device)).cpu()
        criteria = _usefulness(scheme, first, drawn[:2], embeddings, fmr)
        direct = unit_length(first) @ unit_length(later).T
        estimated = unit_length(guesses[:, 0]) @ unit_length(again[:, 0]).T
        criteria["D_sys of cosines"] = leakage.linkability(direct)
        criteria["D_sys of estimates"] = leakage.linkability(
            estimated.abs() if guesses.shape[1] > 1 else estimated
        )
        rates |= {f"{name}/{criterion}": rate for criterion, rate in criteria.items()}
    note("mean embedding", prior.mean.expand(len(embeddings.attacked), 1, -1))
    # The histograms' bias, which every D_sys above has too.
    chance = torch.randn(2 * [len(embeddings.attacked)], generator=torch.Generator().manual_seed(0))
    rates["random scores/D_sys"] = leakage.linkability(chance)
    outputs.measures |= {"system/FMR %": 100 * fmr, "system/threshold": threshold}
    return rates


def _usefulness(
    scheme: TemplateProtection,
    templates: Tensor,
    drawn: Tensor,
    embeddings: Embeddings,
    fmr: float,
) -> dict[str, Estimate]:
    """Stolen-key accuracy, and renewability at the threshold that stolen keys call for."""
    people, identities = embeddings.strangers, embeddings.identities
    own_keys = scheme.draw_keys(len(people), random.Random(2))
    scores = scheme.stolen_key_scores(people, scheme.protect(people, own_keys), own_keys)
    threshold = calibration.exceeded_by(scores[identities[:, None] != identities], fmr)

    scores = scheme.stolen_key_scores(embeddings.others, templates, drawn[0])
    mates = scores.diagonal()[:, None]
    # The worst case: the replacement is made from the very same photo.
    replacements = unit_length(scheme.protect(embeddings.attacked, drawn[1]))
    return {
        "rank 1": leakage.share((scores >= mates).sum(1) == 1),
        "owner accepted": leakage.share(mates[:, 0] > threshold),
        "revoked accepted": leakage.share(
            (unit_length(templates) * replacements).sum(1) > threshold
        ),
    }
