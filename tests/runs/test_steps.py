"""Changing a later step of fit, embed and score never repeats an earlier one."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from fakes import SMALL_PALMS, UNTRACKED, write_cfp, write_lfw, write_people

from bioveil import api
from bioveil.cli import main
from bioveil.lightning_modules import FaceRecognizer

FARS = "--verification.fars=[0.25]"


def stored(run, *parts):
    files = (path for part in parts for path in Path(run, part).iterdir())
    return {path: path.stat().st_mtime_ns for path in files}


def rates(run):
    return api.Run.open(run).metrics.set_index("name")["value"]


def true_accept_rate(run, far):
    """At the lowest threshold that lets at most `far` of the non-mated pairs through."""
    with Path(run, "scores/synthetic.pairs.csv").open() as file:
        mated, cosines = np.array(
            [(p["mated"], p["cosine"]) for p in csv.DictReader(file)], float
        ).T
    others = np.sort(cosines[mated == 0])[::-1]
    return 100 * (cosines[mated == 1] > others[int(far * len(others))]).mean()


@pytest.mark.parametrize(
    ("command", "folder"),
    [
        (["fit", "-c", "run"], "run"),
        (["test", "-c", "run"], "run"),
        (["test", "-c", "run", "--out=other"], "other"),
        (["rescore", "-c", "run", "--set=synthetic"], "run/rescores/*"),
    ],
)
def test_another_scorer_option_runs_no_network(finished_run, no_network, command, folder):
    shutil.copytree(finished_run, "run")
    before = stored("run", "checkpoints", "embeddings")
    no_network()
    assert main([*command, FARS, "--retrieval.queries=1"]) == 0
    (folder,) = Path().glob(folder)
    assert rates(folder)["synthetic/tar@far=0.25"] == pytest.approx(true_accept_rate("run", 0.25))
    assert rates(folder)["synthetic/eer"] == rates(finished_run)["synthetic/eer"]
    assert (folder / "figures/synthetic.retrieval.png").exists()
    assert stored("run", "checkpoints", "embeddings") == before


def test_a_test_that_changes_nothing_embeds_again(finished_run):
    shutil.copytree(finished_run, "run")
    before = stored("run", "embeddings")
    assert main(["test", "-c", "run"]) == 0
    assert stored("run", "embeddings") != before


def test_embeddings_of_other_weights_are_not_reused(finished_run):
    shutil.copytree(finished_run, "run")
    saved = torch.load("run/checkpoints/best.ckpt", weights_only=True)
    saved["state_dict"]["backbone.linear.weight"].normal_()
    torch.save(saved, "run/checkpoints/best.ckpt")
    assert main(["test", "-c", "run", FARS]) == 0
    old, new = (
        np.load(f"{run}/embeddings/synthetic.npz")["embeddings"] for run in (finished_run, "run")
    )
    assert abs(old - new).max() > 0.1


def test_one_more_benchmark_is_all_that_is_embedded_and_pairs_need_no_data(monkeypatch):
    write_people(Path("data/people"), [f"person{n}" for n in "abcdef"], shots=5)
    write_lfw(Path("data/lfw"))
    options = {"data.train": "people", "data.exclude": None, "data.validation_identities": 3}
    options |= {"data.image_size": 12, "data.batch_size": 8, "trainer.max_epochs": 1}
    run = api.fit("face/desk", data="data", options=options | {"trainer.logger": False})
    before, embedded, step = (
        stored(run, "checkpoints", "embeddings"),
        [],
        FaceRecognizer.predict_step,
    )
    monkeypatch.setattr(
        FaceRecognizer, "predict_step", lambda *a: (embedded.extend(a[1]["seed"]), step(*a))[1]
    )
    write_cfp(Path("data/cfp"))
    assert api.fit(run, options={"data.benchmarks.cfp": "cfp"}).path == run.path.absolute()
    assert len(embedded) == 50
    assert before.items() <= stored(run, "checkpoints", "embeddings").items()

    evaluated = api.evaluate(run, data="data", benchmarks="cfp", options={"trainer.logger": False})
    assert rates(evaluated)["cfp-fp/eer"] == rates(run)["cfp-fp/eer"]
    shutil.rmtree("data")
    again = rates(api.rescore(run, sets=["lfw", "cfp"], options={"verification.fars": [0.5]}))
    for name in "lfw/eer", "cfp-fp/eer", "cfp-ff/accuracy":
        assert again[name] == rates(run)[name]


def test_a_users_scorer_is_no_part_of_the_training(finished_run, no_network, commands):
    shutil.copytree(finished_run, "run")
    no_network()
    for value in 1, 2:
        own = "--trainer.callbacks=own_models.Constant", f"--trainer.callbacks.value={value}"
        assert main(["fit", "-c", "run", *own]) == 0
        assert rates("run")["synthetic/constant"] == value


def test_a_palm_run_draws_another_drift_without_its_clients(no_network):
    command = [
        "fit",
        "-c",
        "palm/demo",
        "-c",
        "palm/fedavg",
        *SMALL_PALMS,
        "--trainer.max_epochs=1",
    ]
    assert main([*command, "--out=run"]) == 0
    shutil.copytree("run", "first")
    no_network()
    assert main([*command, "--out=run", "--drift.baseline=first"]) == 0
    before, after = (
        json.loads(Path(r, "metrics.json").read_text())["sets"] for r in ("first", "run")
    )
    assert rates("run").equals(rates("first"))
    shift = before["synthetic"]["measures"]["synthetic/drift/device/palm shift"]
    assert after["synthetic"]["measures"]["synthetic/drift/device/baseline/palm shift"] == shift
    assert sorted(after["synthetic"]["files"]) == sorted(before["synthetic"]["files"])


def test_a_missing_last_checkpoint_never_costs_the_best(finished_run, capsys):
    shutil.copytree(finished_run, "run", ignore=shutil.ignore_patterns("last.ckpt"))
    before = stored("run", "checkpoints")
    assert main(["fit", "-c", "run"]) == 0
    assert stored("run", "checkpoints") == before
    best = torch.load("run/checkpoints/best.ckpt", weights_only=True)
    assert main(["fit", "-c", "run", "--trainer.max_epochs=3", "--evaluate=false"]) == 0
    assert "training goes on from" in capsys.readouterr().err
    assert torch.load("run/checkpoints/best.ckpt", weights_only=True)["epoch"] >= best["epoch"]


def test_a_run_killed_between_its_two_checkpoints_reaches_the_same_weights(finished_run):
    assert main(["fit", *UNTRACKED, "--trainer.max_epochs=1", "--evaluate=false", "--out=run"]) == 0
    Path("run/checkpoints/last.ckpt").unlink()
    assert main(["fit", *UNTRACKED, "--evaluate=false", "--out=run"]) == 0
    resumed, whole = (
        torch.load(f"{run}/checkpoints/last.ckpt", weights_only=True)["state_dict"]
        for run in ("run", finished_run)
    )
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
