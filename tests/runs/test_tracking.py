"""The real W&B client, with no account and against a stand-in server on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from fakes import SMALL_PALMS, TINY

from bioveil.cli import main


def fit(server, home, *options, **variables):
    environment = server.environment(home) | variables
    # On a terminal that never answers, a prompt would run into the timeout.
    ours, theirs = os.openpty()
    try:
        command = [sys.executable, "-m", "bioveil", "fit", *TINY, *options, "--out=run"]
        subprocess.run(command, env=environment, stdin=theirs, check=True, timeout=240)
    finally:
        os.close(ours)
        os.close(theirs)


@pytest.mark.slow
def test_without_an_account_the_log_is_offline(server, tmp_path):
    fit(server, tmp_path)
    (log,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert b"synthetic/stolen-key/rank1" in log.read_bytes()
    assert server.received == []


@pytest.mark.slow
def test_with_an_account_figures_are_sent_and_no_embedding_or_key(server, tmp_path):
    options = "--retrieval.queries=1", "--matching.queries=2"
    fit(server, tmp_path, *options, WANDB_API_KEY="x" * 40)
    assert not list(Path("run/wandb").glob("offline-run-*"))
    run_id = json.loads(Path("run/run.json").read_text())["id"]
    streamed = server.streamed(run_id)
    assert "synthetic/stolen-key/rank1" in streamed
    assert "synthetic/secure/fixed-gallery/largest error" in streamed
    assert any('"tags":["synthetic"]' in body for _, body in server.received)
    requests = [json.loads(body) for _, body in server.received if "createRunFiles" in body]
    uploads = {file for request in requests for file in request["variables"]["files"]}
    images = {file for file in uploads if file.startswith("media/images/figures/")}
    assert {Path(file).name.split("_")[0] for file in images} == {
        f"{name}.{curve}" for name in ("val", "synthetic") for curve in ("det", "cmc")
    } | {"synthetic.retrieval"}
    assert uploads - images <= {
        "config.yaml",
        "requirements.txt",
        "wandb-metadata.json",
        "wandb-summary.json",
    }
    assert not any("createArtifact" in body for _, body in server.received)


@pytest.mark.slow
def test_a_rejected_key_costs_no_run(server, tmp_path):
    server.status = 401
    fit(server, tmp_path, WANDB_API_KEY="x" * 40)
    assert list(Path("run/wandb").glob("offline-run-*"))


@pytest.mark.slow
def test_an_offline_run_that_resumed_is_synced_as_one_history(server, tmp_path):
    options = [*TINY, "-c", "face/arcface", "--evaluate=false", "--out=run"]
    assert [main(["fit", *options, f"--trainer.max_epochs={n}"]) for n in (1, 2)] == [0, 0]
    environment = server.environment(tmp_path) | {"WANDB_API_KEY": "x" * 40}
    environment["WANDB_ERROR_REPORTING"] = "false"
    for log in sorted(Path("run/wandb").glob("offline-run-*")):
        subprocess.run(["wandb", "sync", log], env=environment, check=True, timeout=120)
    steps = [row["_step"] for row in server.history()]
    assert steps == list(range(len(steps)))
    assert {row["trainer/global_step"] for row in server.history()} == set(range(10))


@pytest.mark.slow
def test_trials_side_by_side_wait_for_the_one_that_pretrains_hed():
    options = "-c", "palm/demo", "-c", "palm/adaptpfl", *SMALL_PALMS, "--trainer.max_epochs=1"
    command = [sys.executable, "-m", "bioveil", "fit", *options, "--evaluate=false"]
    trials = [subprocess.Popen([*command, f"--model.lr={lr}"]) for lr in (0.01, 0.02)]
    assert [each.wait(300) for each in trials] == [0, 0]
    (record,) = Path("runs").glob("edges-*/run.json")
    assert json.loads(record.read_text())["later_launches"] == []
