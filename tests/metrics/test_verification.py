import numpy as np
import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.stats import binomtest, norm
from sklearn.metrics import roc_curve

from bioveil.callbacks import Verification
from bioveil.errors import BioveilError
from bioveil.metrics.bootstrap import bootstrap
from bioveil.metrics.protocols import draw_pairs
from bioveil.metrics.verification import Folds, Roc, equal_error_rate, verification_rates


def trials(count, seed=0, decimals=8):
    mated = np.arange(count) % 2 == 0
    cosines = np.random.default_rng(seed).normal(0.25 * mated, 0.15).round(decimals)
    return cosines, mated, np.arange(count) * 10 // count


def rates(*columns, fars=(0.1, 0.01)):
    return verification_rates(*map(torch.as_tensor, columns), fars=fars)


@given(st.integers(0), st.sampled_from([1, 2, 8]))
@settings(max_examples=9)
def test_rates_match_insightfaces_protocol_and_scikit_learn(seed, decimals):
    cosines, mated, folds = trials(400, seed, decimals)
    result = rates(cosines, mated, folds)
    accuracies = 100 * oracle.fold_accuracies(2 - 2 * cosines, mated, folds)
    assert result["accuracy"].value == pytest.approx(accuracies.mean())
    assert result["accuracy"].std == pytest.approx(accuracies.std())
    far, tar, _ = roc_curve(mated, cosines, drop_intermediate=False)
    eer = brentq(lambda x: 1 - x - np.interp(x, far, tar), 0, 1)
    assert result["eer"].value == pytest.approx(100 * eer, abs=1e-6)
    for target in 0.1, 0.01:
        assert result[f"tar@far={target}"].value == pytest.approx(100 * tar[far <= target].max())


def test_a_weight_is_a_repeated_pair():
    cosines, mated, folds = map(torch.tensor, trials(300))
    times = torch.randint(4, (300,))
    repeated = [column.repeat_interleave(times) for column in (cosines, mated, folds)]
    expected = oracle.fold_accuracies(
        2 - 2 * repeated[0].numpy(), *(c.numpy() for c in repeated[1:])
    )
    weights = times[None].double()
    np.testing.assert_allclose(Folds(cosines, mated, folds).accuracies(weights)[0], expected)
    weighted = equal_error_rate(*Roc(cosines, mated).curve(weights))
    torch.testing.assert_close(weighted, equal_error_rate(*Roc(*repeated[:2]).curve()))


def test_without_identities_the_interval_is_over_pairs():
    assert {rate.resampled for rate in rates(*trials(200)).values()} == {"pairs"}


def test_independent_trials_get_the_binomial_interval():
    hits, units = (torch.arange(4000) < 3200).double(), torch.arange(4000).expand(2, -1).T
    (rate,) = bootstrap(lambda weights: (weights @ hits / weights.sum(1))[:, None], units)
    exact = 100 * np.array([0.8, *binomtest(3200, 4000).proportion_ci()])
    np.testing.assert_allclose(rate[:3], exact, atol=0.15)


def test_intervals_over_identities_cover_the_truth_where_those_over_pairs_do_not():
    people = torch.arange(40).repeat_interleave(6)
    images, mated, folds = draw_pairs(people)
    identities, covered = people[images], {"identities": 0, "pairs": 0}
    truth = 100 * norm.cdf(-0.1 / np.hypot(0.1, 0.05))
    for _ in range(40):
        # Some people are easier than others. Both kinds of score spread alike.
        ease = 0.1 * torch.randn(40)[identities]
        personal = torch.where(mated, ease[:, 0], ease.sum(1) / 2**0.5)
        cosines = 0.2 * mated + personal + 0.05 * torch.randn(len(mated))
        for named in [identities], []:
            eer = rates(cosines, mated, folds, *named, fars=())["eer"]
            covered[eer.resampled] += eer.low <= truth <= eer.high
    assert covered["identities"] >= 35
    assert covered["pairs"] <= 28


def test_a_perfect_score_keeps_an_interval():
    _, mated, folds = trials(100)
    result = rates(mated * 0.9, mated, folds)
    exact = 100 * binomtest(100, 100).proportion_ci().low
    assert result["accuracy"][:3] == pytest.approx((100, exact, 100))
    assert result["eer"][:3] == pytest.approx((0, 0, 100 - exact))


def test_constant_scores_are_at_chance():
    _, mated, folds = trials(200)
    result = rates(np.ones(200), mated, folds)
    assert [result[name].value for name in ("accuracy", "eer", "tar@far=0.1")] == [50, 50, 0]


def test_a_far_that_the_pairs_cannot_show_is_left_out():
    assert list(rates(*trials(200), fars=(0.01, 0.009))) == ["accuracy", "eer", "tar@far=0.01"]


def test_unscorable_trials_are_refused():
    cosines, mated, folds = trials(40)
    with pytest.raises(BioveilError, match="non-mated"):
        rates(cosines, mated | True, folds)
    with pytest.raises(BioveilError, match="finite"):
        rates(cosines * np.nan, mated, folds)
    with pytest.raises(BioveilError, match="fractions"):
        Verification([1])


def test_a_set_of_under_ten_mated_pairs_gets_fewer_folds():
    people = torch.arange(3).repeat_interleave(3)
    images, mated, folds = draw_pairs(people)
    assert folds[mated].tolist() == folds[~mated].tolist() == list(range(9))
    cosines = torch.tensor(trials(18)[0])
    expected = oracle.fold_accuracies(2 - 2 * cosines.numpy(), mated.numpy(), folds.numpy())
    accuracy = verification_rates(cosines, mated, folds, people[images])["accuracy"]
    assert accuracy.value == pytest.approx(100 * expected.mean())
    with pytest.raises(BioveilError, match="needs two of each"):
        draw_pairs(torch.tensor([0, 0, 1]))
