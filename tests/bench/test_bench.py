"""What is compared with what, at tiny sizes. No test judges a timing."""

import itertools
import json
import re
from pathlib import Path

import pytest
import torch

from bioveil.bench import encoders, matching, scaling, scoring, timers, training
from bioveil.callbacks import Verification
from bioveil.cli import main
from bioveil.datamodules import FaceDataModule
from bioveil.datamodules.formats import index_cache
from bioveil.federated import AdaptPFL
from bioveil.nn import LaplaceNoise
from bioveil.transforms import Encoder

CPU = torch.device("cpu")


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return torch.device(request.param)


@pytest.fixture
def slow(monkeypatch):
    """Sets a clock by which all work takes a second. A call that is slowed takes `extra` more."""
    ticks = itertools.count()
    for module in timers, training:
        monkeypatch.setattr(module, "now", lambda device: next(ticks))

    def slow_down(owner, name, applies=lambda *_: True, extra=lambda *_: 9):
        real = getattr(owner, name)

        def slowed(*arguments):
            list(itertools.islice(ticks, extra(*arguments) * applies(*arguments)))
            return real(*arguments)

        monkeypatch.setattr(owner, name, slowed)

    return slow_down


def verdicts(lines):
    return [(line["ratio"], line["met"]) for line in lines]


def test_the_baseline_computes_what_the_encoder_does(place):
    images = torch.randint(256, (2, 3, 7, 10), dtype=torch.uint8, device=place)
    torch.testing.assert_close(
        encoders.literal_dct(images), Encoder("dctdp")(images), atol=2e-3, rtol=0
    )


def test_added_memory_is_that_of_the_work_alone(place):
    torch.ones(100_000_000, device=place)  # an earlier, higher peak
    held = torch.ones(10_000_000, device=place)
    added = timers.added_megabytes(place, lambda: held.repeat(3))
    if added is None:
        pytest.skip("the system does not tell a peak")
    assert added == pytest.approx(120, abs=10)


def test_a_slowdown_shows_in_its_own_line_alone_and_misses_its_limit(place, slow):
    slow(Encoder, "forward", lambda encoder, _: encoder.row == "dctdp-ff")
    lines = encoders.encoder(place, batch=2, size=8)
    assert [line["channels"] for line in lines] == [189, 63, 66, 63, 30, 126, 63]
    assert verdicts(lines) == [(1, None), (10, False), *[(1, None)] * 3, (1, True), (1, None)]
    assert lines[1]["ms/image"] == 10 * 1000 / 2
    slow(torch.distributions.Laplace, "sample")
    slow(LaplaceNoise, "forward", lambda noise, *_: noise.training)
    assert verdicts(encoders.noise(place, batch=2, size=8)) == [(1, False), *[(0.1, True)] * 2]
    slow(scoring, "cosine_search")
    lines = scoring.identification(place, rows=50, queries=20, size=16)
    assert verdicts(lines) == [(1, None), (10, False), (1, None), (1, None)]
    assert encoders.memory(place, batch=2, size=8)[5]["output MB"] == 2 * 126 * 64 * 4 / 1e6


@pytest.mark.slow
def test_what_only_the_trainer_does_counts_against_a_step_and_a_round(place, slow, monkeypatch):
    monkeypatch.setattr(training, "keep_freed_memory", lambda: None)
    slow(FaceDataModule, "on_after_batch_transfer")
    assert verdicts(training.step(place, "iresnet-narrow", size=12, repeats=1)) == [(10, False)]
    slow(AdaptPFL, "train", extra=lambda *_: 2)  # for each of four clients
    lines = training.federation(place, palms=8, repeats=2)
    assert verdicts(lines) == [(1, True), (1, True), (1, None), (9, False)]


def test_ijb_is_scored_on_as_many_pairs_as_the_benchmark_has(monkeypatch):
    monkeypatch.setattr(scoring, "keep_freed_memory", lambda: None)
    scored, real = [], Verification.score

    def score(self, dataset, *rest):
        scored.append((len(dataset.files), len(dataset.templates.mated)))
        return real(self, dataset, *rest)

    monkeypatch.setattr(Verification, "score", score)
    lines = scoring.ijb(CPU, shrink=100)
    assert scored == [(469_375 // 100, 15_658_489 // 100**2)]
    assert lines[0]["rates"] == 3  # so few pairs show no lower FAR


@pytest.mark.slow
def test_a_job_that_grows_with_the_square_of_its_size_misses_its_limit(place, slow, monkeypatch):
    monkeypatch.setattr(index_cache, "LEAST_IMAGES", index_cache.LEAST_IMAGES)
    slow(scaling, "find_overlap", extra=lambda trained, tested: len(trained) ** 2)
    timed = [line for line in scaling.scaling(place, shrink=100) if line["cost"] == "seconds"]
    assert [line["job"] for line in timed if not line["met"]] == ["similar names, people"]


@pytest.mark.slow
def test_matching_stands_beside_stock_crypten():
    stock, paper, fixed, *rest = matching.matching(CPU, rows=500)
    # Both send the masked gallery each way, so CrypTen's count and ours must be alike.
    assert [stock["MB"], paper["MB"]] == pytest.approx([2 * 8 * 500 * 508 / 1e6] * 2, rel=0.02)
    assert fixed["times fewer bytes"] == pytest.approx(2 * 500 * 508 / (500 + 508), rel=0.02)
    assert fixed["largest error"] < stock["largest error"] < 1e-3
    assert all(line["rank 1 agrees %"] == 100 for line in (paper, fixed, *rest))


@pytest.mark.slow
def test_the_command_prints_and_saves_its_lines(capsys):
    assert main(["bench", "startup", "--json=bench.json"]) == 0
    saved = json.loads(Path("bench.json").read_text())
    (line,) = saved["benchmarks"]["startup"]
    assert saved["device"] == "cpu"
    assert re.search(rf"bioveil --help +{line['seconds']:.2f} ", capsys.readouterr().out)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu_is_named(refused):
    assert "GPU" in refused("bench", "--device=cuda")
