import itertools

import numpy as np
import pytest
import torch
from sklearn.metrics import top_k_accuracy_score
from sklearn.metrics.pairwise import cosine_similarity

from bioveil.errors import BioveilError
from bioveil.metrics import search
from bioveil.metrics.protocols import draw_pairs, gallery_and_queries


def rates(queries, gallery, mates):
    searches = search.cosine_search(queries, gallery, mates)
    return search.identification_rates(searches, mates, fpirs=(0.1, 0.01, 0.001))


@pytest.mark.parametrize("scores_at_once", [1 << 25, 500])
def test_rates_match_scikit_learn_and_a_search_over_thresholds(monkeypatch, scores_at_once):
    monkeypatch.setattr(search, "_SCORES_AT_ONCE", scores_at_once)
    gallery, mates = torch.randn(70, 24), torch.randint(60, (200,))
    queries = gallery[mates] + 1.3 * torch.randn(200, 24)
    result, scores = rates(queries, gallery, mates), cosine_similarity(queries, gallery)
    for k in 1, 5, 10:
        expected = top_k_accuracy_score(mates, scores, k=k, labels=range(70))
        assert result[f"rank{k}"].value == pytest.approx(100 * expected)

    unenrolled = np.array([np.delete(row, m).max() for row, m in zip(scores, mates, strict=True)])
    found = scores.argmax(1) == mates.numpy()
    for fpir in 0.1, 0.01:
        allowed = [t for t in [*scores.max(1), 2] if (unenrolled >= t).mean() <= fpir]
        fnir = min(1 - (found & (scores.max(1) >= t)).mean() for t in allowed)
        assert result[f"fnir@fpir={fpir}"].value == pytest.approx(100 * fnir)
    assert "fnir@fpir=0.001" not in result


def test_repeating_a_persons_queries_does_not_narrow_the_interval():
    gallery, mates = torch.randn(80, 8), torch.arange(80)
    queries = gallery + torch.randn(80, 8)
    once, five_times = (rates(queries.repeat(n, 1), gallery, mates.repeat(n)) for n in (1, 5))
    assert once["rank1"].high - once["rank1"].low > 10
    assert five_times["rank1"][:3] == pytest.approx(once["rank1"][:3])


def test_a_collapsed_model_finds_no_one():
    result = rates(torch.ones(20, 4), torch.ones(20, 4), torch.arange(20))
    assert (result["rank10"].value, result["fnir@fpir=0.1"].value) == (0, 100)


def test_a_zero_embedding_is_refused():
    gallery = torch.eye(3) * torch.tensor([1, 1, 0])
    with pytest.raises(BioveilError, match="not finite"):
        rates(torch.eye(3)[:2], gallery, torch.arange(2))


def test_the_first_image_is_enrolled_and_the_next_ones_search():
    enrolled, searched, mates = gallery_and_queries(torch.tensor([7, 2, 7, 7, 4, 7, 4]), limit=2)
    assert (enrolled.tolist(), searched.tolist(), mates.tolist()) == (
        [1, 4, 0],
        [6, 2, 3],
        [1, 2, 2],
    )


def test_drawn_pairs_are_distinct_rightly_labelled_and_balanced():
    people = torch.arange(12).repeat(5)[torch.randperm(60)]
    images, mated, folds = draw_pairs(people)
    every_mated = {p for p in itertools.combinations(range(60), 2) if people[p[0]] == people[p[1]]}
    drawn = [tuple(sorted(pair)) for pair in images.tolist()]
    assert len(set(drawn)) == len(drawn) == 240
    assert [pair in every_mated for pair in drawn] == mated.tolist()
    assert folds[mated].bincount().tolist() == folds[~mated].bincount().tolist() == [12] * 10
