import hashlib
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import integrate, stats

from bioveil.attacks.templates import Prior, with_keys, with_known_pairs, without_keys
from bioveil.audit import templates
from bioveil.metrics.leakage import linkability, match_rates, match_scores
from bioveil.protection import PolyProtect, SignProjection, protect
from bioveil.results.records import Outputs


def people(count, size=128):
    """Like real embeddings, they fill some directions more than others."""
    basis = torch.randn(size, size, generator=torch.Generator().manual_seed(1)).svd().U
    return F.normalize(torch.randn(count, size) * torch.logspace(0, -1, size) @ basis)


@pytest.fixture
def prior():
    return Prior(people(2000))


def enrolled(scheme, victims, times):
    keys = scheme.draw_keys(len(victims) * times, random.Random(0)).unflatten(0, (-1, times))
    return torch.stack([scheme.protect(victims, keys[:, n]) for n in range(times)], 1), keys


@pytest.mark.parametrize(
    ("scheme", "times", "least"),
    [
        (PolyProtect(overlap=4), 1, 0.98),
        (PolyProtect(overlap=2), 1, 0.75),
        (PolyProtect(overlap=0), 1, 0.5),
        (PolyProtect(overlap=1), 8, 0.95),
        (SignProjection(1024), 1, 0.95),
    ],
)
def test_keys_give_the_embedding_away_but_not_from_noise(prior, scheme, times, least):
    victims = people(40)
    stored, keys = enrolled(scheme, victims, times)
    assert F.cosine_similarity(with_keys(scheme, stored, keys, prior), victims).median() > least
    noise = stored.std() * torch.randn_like(stored)
    assert F.cosine_similarity(with_keys(scheme, noise, keys, prior), victims).mean().abs() < 0.07


def test_a_further_template_does_not_spoil_the_inversion(prior):
    scheme, victims = PolyProtect(overlap=2), people(30)
    keys = torch.tensor(
        [[[1, 100, -90, 5, 7], [1, 2, 3, 4, 5]], [[80, 3, 9, 5, 7], [1, 2, 3, 4, 5]]]
    )
    keys = keys.expand(30, -1, -1, -1)
    stored = torch.stack([scheme.protect(victims, keys[:, n]) for n in range(2)], 1)
    both, linear = (
        F.cosine_similarity(with_keys(scheme, stored[:, n:], keys[:, n:], prior), victims)
        for n in (0, 1)
    )
    assert both.mean() > linear.mean() - 0.02


@pytest.mark.parametrize(
    ("scheme", "leaks"),
    [(templates.Unprotected(), True), (PolyProtect(), True), (SignProjection(64), False)],
)
def test_the_key_free_estimate(prior, scheme, leaks):
    victims, estimate = people(60), without_keys(scheme, prior)
    stored = enrolled(scheme, victims, 1)[0][:, 0]
    found, chance = (
        match_scores(estimate(each), victims, victims)[0].median()
        for each in (stored, torch.randn_like(stored))
    )
    assert chance < 0.15
    assert found > 0.9 if leaks else found < 0.15


@pytest.mark.parametrize("scheme", [PolyProtect(), SignProjection(1024)])
def test_known_pairs_stand_in_for_the_gallerys_one_key(prior, scheme):
    victims, (key,) = people(60), scheme.draw_keys(1, random.Random(0))
    estimate, stored = with_known_pairs(scheme, key, prior), protect(scheme, victims, key)
    found, chance = (
        match_scores(estimate(each), victims, victims)[0].median()
        for each in (stored, torch.randn_like(stored))
    )
    assert found > 0.9
    assert abs(chance) < 0.15


@pytest.mark.parametrize("distance", [0, 1, 2, 9])
def test_d_sys_is_the_integral_for_two_gaussians(distance):
    def density(score):
        ratio = np.exp(distance * score - distance**2 / 2)
        return max(0, 2 * ratio / (1 + ratio) - 1) * stats.norm.pdf(score, distance)

    found = linkability(torch.randn(1000, 1000) + distance * torch.eye(1000))
    assert found.value == pytest.approx(100 * integrate.quad(density, -9, 19)[0], abs=5)


def test_match_rates_count_by_hand():
    others = torch.tensor([[0.9, 0.6, 0.1], [0.0, 0.2, 0.1], [0.7, 0.8, 0.5]])
    rates = match_rates(torch.tensor([0.9, 0.6, 0.5]), others, 0.5)
    assert [rate.value for rate in rates.values()] == pytest.approx([200 / 3, 100 / 3, 50])


def test_the_three_criteria_tell_the_schemes_apart(tmp_path):
    victims, calibration = people(100), people(60)
    later = F.normalize(victims + 0.5 * people(100))
    embeddings = templates.Embeddings(people(1000), calibration, torch.arange(60), victims, later)
    schemes = {"open": templates.Unprotected(), "poly": PolyProtect(), "sign": SignProjection(256)}
    found = templates.audit(schemes, embeddings, 0.01, Outputs(tmp_path))
    rate = {name: estimate.value for name, estimate in found.items()}
    assert min(rate[f"{name}/rank 1"] for name in schemes) > 95
    assert rate["open/revoked accepted"] == rate["open, no key/other photo"] == 100
    assert min(rate["open/D_sys of cosines"], rate["poly/D_sys of estimates"]) > 60
    assert max(rate["sign/D_sys of cosines"], rate["sign/D_sys of estimates"]) < 20
    assert max(rate["sign/revoked accepted"], rate["sign, no key/same photo"]) < 5
    assert rate["sign, keys of 1/same photo"] == rate["sign, known pairs/same photo"] == 100
    assert 0 < rate["random scores/D_sys"] < 20


def test_a_sign_template_is_fixed_by_its_key_alone():
    keys, embeddings = torch.tensor([[1, 2, 3, 4], [5, 0, 0, 0], [1, 2, 3, 4]]), torch.randn(3, 5)
    found = SignProjection(7).protect(embeddings, keys)
    for key, embedding, template in zip(keys.tolist(), embeddings, found, strict=True):
        stream = hashlib.shake_256(b"".join(word.to_bytes(8, "little") for word in key)).digest(5)
        bits = [2 * int(bit) - 1 for bit in f"{int.from_bytes(stream):040b}"[:35]]
        assert template.tolist() == np.sign(np.reshape(bits, (7, 5)) @ embedding.numpy()).tolist()
