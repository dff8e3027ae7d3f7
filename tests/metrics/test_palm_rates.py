import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq, linear_sum_assignment
from scipy.stats import wasserstein_distance
from sklearn.metrics import precision_recall_fscore_support, roc_curve

from bioveil.metrics import edges
from bioveil.metrics.palms import (
    closed_set,
    listed_pairs,
    palm_means,
    palm_shift,
    wasserstein,
    with_mean,
)


def sklearn_rates(predicted, labels):
    macro = precision_recall_fscore_support(
        labels, predicted, labels=np.unique(labels), average="macro", zero_division=0
    )
    return [np.mean(np.equal(predicted, labels)), *macro[:3]]


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 5)), min_size=1, max_size=30))
def test_closed_set_rates_are_scikit_learns(trials):
    predicted, labels = torch.tensor(trials).T
    rates = closed_set(predicted, labels).rates(torch.ones(1, len(trials)).double())
    assert rates[0].tolist() == pytest.approx(sklearn_rates(predicted.numpy(), labels.numpy()))


def test_the_interval_of_the_mean_f1_covers_its_true_value():
    def experiment(seed):
        chance, labels = np.random.default_rng(seed), np.arange(200) % 100
        hard = chance.beta(0.5, 2, 100)[labels]  # the same palms are hard for every client
        guesses = chance.integers(100, size=(2, 200))
        return [(np.where(chance.random(200) < hard, each, labels), labels) for each in guesses]

    truth = 100 * np.mean([sklearn_rates(*experiment(1000 + seed)[0])[3] for seed in range(300)])
    covered = 0
    for seed in range(100):
        clients = [closed_set(*map(torch.tensor, each)) for each in experiment(seed)]
        first, second, mean = (rates[3] for rates in with_mean(clients))
        assert mean.value == pytest.approx((first.value + second.value) / 2)
        covered += mean.low <= truth <= mean.high
    assert 89 <= covered <= 100


def test_the_open_set_eer_is_where_scikit_learns_curve_crosses():
    palms = torch.randint(5, (400, 2))
    mated = palms[:, 0] == palms[:, 1]
    cosines = torch.randn(400) + mated
    far, tar, _ = roc_curve(mated, cosines)
    (estimate,), _ = with_mean([listed_pairs(cosines, palms)])
    assert estimate.value == pytest.approx(
        100 * brentq(lambda x: 1 - x - np.interp(x, far, tar), 0, 1)
    )


def test_drift_is_measured_on_the_palms_that_all_groups_have():
    embeddings = torch.randn(7, 50)
    palms, groups = torch.tensor([[3, 3, 8, 3, 8, 8, 5], [0, 0, 0, 1, 1, 1, 1]])
    means = palm_means(embeddings, palms, groups)
    expected = [embeddings[:2].mean(0), embeddings[2], embeddings[3], embeddings[4:6].mean(0)]
    torch.testing.assert_close(means.float().flatten(0, 1), torch.stack(expected))
    distance = wasserstein_distance(*means.flatten(1).numpy()) / means.numpy().std()
    assert wasserstein(means) == pytest.approx(distance)


def test_the_palm_shift_sees_what_histograms_miss():
    features = torch.randn(60, 200).double()
    same, shuffled = (torch.stack([features, each]) for each in (features, features.flip(1)))
    assert wasserstein(same) == wasserstein(shuffled) == 0
    assert palm_shift(same) == pytest.approx(0, abs=1e-9)
    assert palm_shift(shuffled) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("turned", [False, True])
def test_thinning_leaves_the_crest_of_a_ridge(turned):
    y, x = torch.meshgrid(torch.arange(30.0), torch.arange(40.0), indexing="ij")
    for offset in x - 17, x - y - 5, x + y - 30:
        offset = offset.T if turned else offset
        kept = edges.thin((-offset.square() / 8).exp())[6:-6, 6:-6] > 0.05
        assert kept[offset[6:-6, 6:-6] == 0].all()
        assert not kept[offset[6:-6, 6:-6].abs() > 1].any()


@pytest.mark.parametrize("density", [0.1, 0.3, 0.6])
def test_the_matching_is_a_largest_one_at_every_threshold(density):
    strength = torch.rand(14, 14) * (torch.rand(14, 14) < 0.5)
    drawn = torch.rand(14, 14) < density
    counts = edges.match_counts(strength, drawn[None])
    for threshold, row in zip(edges.THRESHOLDS, counts, strict=True):
        near = (
            torch.cdist((strength >= threshold).nonzero().double(), drawn.nonzero().double()) < 1.5
        )
        largest = near.numpy()[linear_sum_assignment(near, maximize=True)].sum()
        assert row.tolist() == [largest, len(near), largest, drawn.sum()]


def test_an_annotated_pixel_matches_one_predicted_pixel_at_most():
    boundaries = torch.zeros(2, 20, 20, dtype=torch.bool)
    boundaries[0, 5, :10] = boundaries[1, 15, :4] = True
    strength = torch.zeros(20, 20)
    strength[6, :10], strength[4, :10], strength[10, :5] = 0.9, 0.5, 0.3  # near, twice, and far
    counts = edges.match_counts(strength, boundaries)
    at = {
        round(t, 2): row for t, row in zip(edges.THRESHOLDS.tolist(), counts.tolist(), strict=True)
    }
    assert [at[t] for t in (0.2, 0.4, 0.8, 0.96)] == [
        [10, 25, 10, 14],
        [10, 20, 10, 14],
        [10, 10, 10, 14],
        [0, 0, 0, 14],
    ]
    fainter = edges.match_counts(strength / 3, boundaries)
    scores = edges.f_scores(torch.stack([counts, fainter]))
    assert scores["ois"].value == pytest.approx(100 * 2 * 10 / (10 + 14))
    precision, recall = 20 / 35, 20 / 28  # at 0.2 to 0.28
    assert scores["ods"].value == pytest.approx(200 * precision * recall / (precision + recall))
