import numpy as np
import pytest
import torch
from scipy import stats

from bioveil.metrics import Estimate
from bioveil.metrics.bootstrap import bootstrap, holm, over_seeds, paired_difference


def exact(value):
    return Estimate(value, value, value, "identities", None, (value,) * 4)


def rate(hits):
    """Of hits (people, trials of each)."""
    people = torch.arange(len(hits)).repeat_interleave(hits.shape[1])
    flat = torch.from_numpy(hits).double().flatten()
    (estimate,) = bootstrap(lambda w: (w @ flat / w.sum(1))[:, None], people[:, None].expand(-1, 2))
    return estimate


def test_seeds_alone_give_students_interval_and_paired_test():
    first, second = [81.0, 84.5, 83.0, 82.0], [80.0, 82.0, 83.5, 79.0]
    mean = over_seeds([*map(exact, first)])
    assert mean[:3] == pytest.approx((82.625, *stats.ttest_1samp(first, 0).confidence_interval()))
    oracle = stats.ttest_rel(first, second)
    found = paired_difference([*map(exact, first)], [*map(exact, second)])
    assert found == pytest.approx((1.5, *oracle.confidence_interval(), oracle.pvalue))


def test_one_seed_agrees_with_a_paired_test_over_people_where_the_intervals_overlap():
    generator = np.random.default_rng(0)
    luck = generator.random((400, 1)).repeat(3, 1)
    first, second = (luck + 0.05 * generator.normal(size=luck.shape) < cut for cut in (0.52, 0.5))
    oracle = stats.ttest_rel(100 * first.mean(1), 100 * second.mean(1))
    found = paired_difference([rate(first)], [rate(second)])
    assert (found.low, found.high) == pytest.approx(oracle.confidence_interval(), abs=0.1)
    assert rate(first).low < rate(second).value
    assert found.p < 0.05


def test_a_system_does_not_differ_from_itself():
    estimate = rate(np.random.default_rng(0).random((20, 2)) < 0.5)
    assert paired_difference([estimate] * 2, [estimate] * 2) == (0, 0, 0, 1)


def test_holm_by_hand():
    assert holm([0.04, 0.005, 0.03, 0.6]) == pytest.approx([0.09, 0.02, 0.09, 0.6])
