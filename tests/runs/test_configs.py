from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  init_args:\n    lr:\ntrainer:\n", "line 3: model.init_args.lr "),
        ("trainer:\n  max_epochs:\n  reload_dataloaders_every_n_epochs:\n", "line 3: trainer.re"),
        ("verification:\n  init_args:\n    fars:\n", "line 3: verification.init_args.fars "),
        ("# mine\ntrainer:\n", "line 2: trainer "),
        ("model:\ndata:\n", "line 1: model "),
        ("data:\n  init_args:\n", "line 2: data.init_args "),
        ("trainer:\n  devices: 1\n  max_epochs: ten\n", "line 3: trainer.max_epochs "),
        (
            "model:\n  init_args:\n    scale: 8\n    lr_milestones: 5\n",
            "line 4: model.init_args.lr_m",
        ),
        ("model:\n  init_args:\n    lr: 0.1\n    rate: 1\n", "line 4: model.init_args.rate "),
        ("seed_everything: 1\nmodel: 5\n", "line 2: model "),
        ("trainer: [1]\n", "line 1: trainer "),
        ("model:\n  class_path: nowhere.Model\n", "line 2: model.class_path "),
        (
            "trainer:\n  max_epochs: 1\ndata: {}\ntrainer:\n  devices: 1\n",
            "trainer twice, on lines 1 and 4",
        ),
        (
            "model:\n  init_args:\n    lr: 1\n    lr: 2\n",
            "model.init_args.lr twice, on lines 3 and 4",
        ),
        ("- model\n", "must hold options"),
    ],
)
def test_a_faulty_config_gets_one_short_message_with_its_line(refused, text, message):
    Path("mine.yaml").write_text(text)
    printed = refused("fit", "-c", "face/demo", "-c", "mine.yaml", "--dry-run")
    assert printed.startswith("mine.yaml")
    assert message in printed
    assert printed.count("\n") == 1
    assert "Namespace" not in printed


def test_a_faulty_flag_is_not_blamed_on_a_sound_config(refused):
    Path("mine.yaml").write_text("model:\n  init_args:\n    noise:\n    lr: 0.05\n")
    printed = refused("fit", "-c", "face/demo", "-c", "mine.yaml", "--trainer.max_epochs=ten")
    assert "max_epochs" in printed
    assert "mine.yaml" not in printed
