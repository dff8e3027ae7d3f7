import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from fakes import UNTRACKED

from bioveil.cli import main


@pytest.mark.parametrize("command", [[], ["fit"], ["demo"], ["bench"], ["party", "client"]])
def test_help_does_not_import_torch(command):
    python = [sys.executable, "-X", "importtime", "-m", "bioveil"]
    done = subprocess.run([*python, *command, "--help"], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("usage: bioveil")
    assert "torch" not in done.stderr


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("fti", "fti"),
        ("fit", "-c face/desk"),
        ("fit -c face/dsek", "face/desk"),
        ("test -c face/demo --modle.lr 1", "--modle.lr"),
        ("fit -c face/demo --out", "--out needs a value"),
        ("fit -c face/demo --gpus 1", "--slurm"),
        ("evaluate", "MODEL"),
        ("evaluate model.onnx --benchmark lfw", "--benchmark"),
        ("estimate face/dsek", "face/desk"),
        ("reproduce hfcf-table1 --seed 3", "--seed"),
        ("compare", "RUN"),
        ("report nowhere", "nowhere"),
    ],
)
def test_a_usage_error_does_not_import_torch(command, named):
    python = [sys.executable, "-X", "importtime", "-m", "bioveil"]
    done = subprocess.run([*python, *command.split()], capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert named in done.stderr.splitlines()[-1]
    assert "torch" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["fit"], "-c face/desk"),
        (["fit", "-c"], "-c"),
        (["fit", "-c", "face/dsek"], "face/desk"),
        (["fit", "-c", "face/dctdp"], "scale"),
        (["fit", "-c", "face/desk", "--data.root=nowhere"], "nowhere/cfp"),
        (["fit", *UNTRACKED, "--model.encoder=dct"], "dctdp-ff"),
        (["fit", *UNTRACKED, "--model.encoder=no.such.Thing"], "no.such.Thing"),
        (["fit", *UNTRACKED, "--model.backbone=resnet"], "iresnet34"),
        (["fit", *UNTRACKED, "--model.margin=17"], "radians"),
        (["fit", *UNTRACKED, "--model.lr=fast"], "lr"),
        (["fit", *UNTRACKED, "--modle.lr=1"], "--modle.lr"),
        (["fit", *UNTRACKED, "--data.batch_size=1"], "batch_size"),
        (["fit", *UNTRACKED, "--data.batch_size=999"], "batch_size"),
        (["fit", *UNTRACKED, "--trainer.precision=bf16-true"], "bf16-mixed"),
        (["fit", *UNTRACKED, "--trainer.accelerator=abacus"], "abacus"),
        (["fit", *UNTRACKED, "--identification.protection.overlap=5"], "overlap"),
        (["fit", *UNTRACKED, "--identification.protection.c_range=[1,2]"], "c_range"),
        (["fit", *UNTRACKED, "--verification.fars=[1]"], "fractions"),
        (["fit", *UNTRACKED, "--trainer.val_check_interval=99"], "val_check_interval"),
        (["fit", *UNTRACKED, "--trainer.accumulate_grad_batches=0"], "accumulate_grad_batches"),
        (["test", *UNTRACKED], "no checkpoint"),
        (["test", *UNTRACKED, "--ckpt_path=lost.ckpt"], "lost.ckpt"),
        (["bench", "everything"], "encoder"),
    ],
)
def test_a_mistake_ends_in_one_message(refused, arguments, named):
    assert named in refused(*arguments)


def test_a_config_file_in_error_is_named(refused):
    Path("mine.yaml").write_text("model: [unclosed")
    assert "mine.yaml" in refused("fit", *UNTRACKED, "-c", "mine.yaml")


@pytest.mark.parametrize(
    ("option", "named", "explained"),
    [
        ("--model.help", "lightning_modules.FaceRecognizer", "budget_mean"),
        ("--model.help", "lightning_modules.Federation", "participation"),
        ("--data.help", "datamodules.PalmDataModule", "open_palms"),
    ],
)
def test_a_class_explains_its_options(capsys, option, named, explained):
    with pytest.raises(SystemExit):
        main(["fit", option, f"bioveil.{named}"])
    assert explained in capsys.readouterr().out


def test_a_benchmark_is_added_by_name_and_a_mapping_replaces_all(capsys):
    for flag, expected in ("benchmarks.b=c", {"lfw": "lfw"}), ("benchmarks={b: c}", {}):
        with pytest.raises(SystemExit):
            main(["fit", "-c", "face/desk", f"--data.{flag}", "--print_config"])
        printed = yaml.safe_load(capsys.readouterr().out)
        assert printed["data"]["init_args"]["benchmarks"] == expected | {"b": "c"}


def test_a_row_and_a_scale_combine_in_either_order(capsys):
    printed = []
    for first, second in ("paper", "dctdp"), ("dctdp", "paper"):
        with pytest.raises(SystemExit):
            main(["fit", "-c", f"face/{first}", "-c", f"face/{second}", "--print_config"])
        printed.append(yaml.safe_load(capsys.readouterr().out))
    assert printed[0] == printed[1]
    model = printed[0]["model"]["init_args"]
    assert (model["encoder"], model["backbone"], model["margin"]) == ("dctdp", "iresnet34", 0.3)
