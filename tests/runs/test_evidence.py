"""A result is reused only if all that made it is unchanged."""

import hashlib
import importlib
import json
import shutil
import sys
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pandas as pd
import pytest
import torch
from fakes import SMALL_FACES, SMALL_PALMS, UNTRACKED, write_image, write_lfw, write_people

from bioveil import api, files
from bioveil.cli import main
from bioveil.errors import BioveilError
from bioveil.runs import evidence
from bioveil.runs.options import Options
from bioveil.runs.spec import resolve

METHODS = '''
from bioveil.callbacks import Scorer
from bioveil.metrics import Estimate
from bioveil.uploads import UploadProtection

from lab.tools import scaled

SHIFT = 1


def centred(images):
    return images / 127.5 - SHIFT


class Mine(UploadProtection):
    """A protection."""

    def forward(self, images, seeds):
        return scaled(centred(images))


class Grade(Scorer):
    def score(self, dataset, embeddings, outputs):
        return {f"{dataset.name}/grade": Estimate(11, 0, 100, "identities")}
'''
FILES = {
    "methods.py": METHODS,
    "lab/__init__.py": "",
    "lab/tools.py": "def scaled(images):\n    from .gains import GAIN\n    return GAIN * images\n",
    "lab/gains.py": "GAIN = 1\n",
    "lab/unused.py": "SPARE = 1\n",
}
ONE_EPOCH = "--trainer.max_epochs=1"
TABLE = "reproduce", "hfcf-table1", "--scale=demo", "--rows=methods.Mine", *SMALL_FACES, ONE_EPOCH


def forget_imports():
    for name in "methods", "lab", "lab.tools", "lab.gains":
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


@pytest.fixture
def edit(monkeypatch):
    """Writes the user's files, and edits one as if before a new process starts."""
    Path("lab").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def replace(file, old, new):
        assert old in Path(file).read_text()
        Path(file).write_text(Path(file).read_text().replace(old, new))
        forget_imports()

    yield replace
    forget_imports()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*.*") if path.is_file()}


def rate(run, name):
    return api.Run.open(run).metrics.set_index("name")["value"][name]


@pytest.mark.parametrize(
    ("file", "old", "new", "counts"),
    [
        ("methods.py", "scaled(centred(images))", "centred(images)", True),
        ("methods.py", "127.5", "128", True),
        ("methods.py", "SHIFT = 1", "SHIFT = 0", True),
        ("lab/tools.py", "GAIN * images", "GAIN + images", True),
        ("lab/gains.py", "1", "2", True),
        ("lab/__init__.py", "", "import lab.unused", True),
        ("methods.py", "class Grade", "Mine.channels = 1\nclass Grade", True),
        ("methods.py", "A protection.", "My protection.", False),
        ("methods.py", "SHIFT = 1", "SHIFT=1  # for -1..1", False),
        ("methods.py", "Estimate(11", "Estimate(12", False),
        (
            "methods.py",
            "class Grade",
            "class Next(Mine): channels = 1\nclass Grade",
            False,
        ),
        ("lab/unused.py", "1", "2", False),
    ],
)
def test_the_code_that_a_class_can_run_counts(edit, file, old, new, counts):
    config = {"protection": {"class_path": "methods.Mine"}, "head": "bioveil.nn.ArcFace"}
    before = evidence.own_code(config)
    edit(file, old, new)
    assert list(before) == ["methods.Mine"]
    assert (evidence.own_code(config) != before) == counts


def test_a_class_without_a_file_is_known_by_its_bytecode(monkeypatch):
    digests = []
    for gain in 1, 2, 1:
        cell = type(sys)("cell")
        exec(f"class Mine:\n    def forward(self, x): return {gain} * x", vars(cell))
        monkeypatch.setitem(sys.modules, "cell", cell)
        digests.append(evidence.own_code("cell.Mine"))
    assert digests[0] == digests[2] != digests[1]


def test_an_edited_protection_gets_new_rates_and_the_old_run_stays(edit, commands, refused):
    assert main(TABLE) == 0
    (first,) = Path("runs").glob("Mine-*")
    before, table = contents(first), pd.read_csv("runs/hfcf-table1-demo/table.csv")

    edit("lab/gains.py", "1", "-3")
    assert main(TABLE) == 0
    second = first.with_name(f"{first.name}-2")
    renewed = pd.read_csv("runs/hfcf-table1-demo/table.csv")
    assert renewed["value"][0] == pytest.approx(rate(second, "synthetic/accuracy"))
    assert not renewed.equals(table)
    assert contents(first) == before
    for command in "fit", "test":
        assert "other code in methods.Mine" in refused(command, "-c", first)
    plain = "fit", *UNTRACKED, ONE_EPOCH, "--model.protection=methods.Mine"
    assert main(plain) == 0
    assert len(list(Path("runs").glob("Mine-*"))) == 2

    assert list(evidence.own_code({"source": str(first)})) == ["methods.Mine"]  # for `evaluate`

    edit("lab/gains.py", "-3", "1")
    commands.clear()
    assert main(TABLE) == 0
    assert commands == []
    assert pd.read_csv("runs/hfcf-table1-demo/table.csv").equals(table)


def test_an_edited_scorer_scores_again_and_runs_no_network(edit, finished_run, no_network):
    shutil.copytree(finished_run, "run")
    no_network()
    command = "fit", "-c", "run", "--trainer.callbacks=methods.Grade", "--identification=null"
    assert main(command) == 0
    edit("methods.py", "Estimate(11", "Estimate(22")
    assert main(command) == 0
    assert rate("run", "synthetic/grade") == 22


def test_code_that_was_edited_after_its_import_is_not_recorded_as_run(edit):
    config = {"protection": "methods.Mine"}
    module = importlib.import_module("methods")
    evidence.own_code(config)
    Path("methods.py").write_text(METHODS.replace("127.5", "128"))
    with pytest.raises(BioveilError, match=r"methods\.py has changed"):
        evidence.own_code(config, as_imported=True)
    importlib.reload(module)
    evidence.own_code(config, as_imported=True)


def test_one_changed_image_among_hundreds_is_noticed(refused, planned):
    people = write_people(Path("data/people"), [f"person{n:02}" for n in range(60)], shots=10)
    write_lfw(Path("data/lfw"))
    command = ["fit", "-c", "face/desk", "-c", "face/arcface", "--data.root=data", "--out=run"]
    command += "--data.train=people", "--data.exclude=null", "--data.validation_identities=3"
    command += "--data.image_size=12", "--trainer.max_steps=1", "--trainer.logger=false"
    assert main([*command, "--identification=null"]) == 0
    stored = json.loads(Path("run/run.json").read_text())

    benchmark, trained = next(Path("data/lfw").glob("*/*")), sorted(people.glob("person30/*"))[1]
    original = trained.read_bytes()
    write_image(trained, seed=12345)
    assert "other training data" in refused(*command, "--identification=null")
    trained.write_bytes(original)
    assert planned(*command, "--identification=null") == []

    # A benchmark is embedded again by the weights that there are, sampled images or not.
    checkpoints = contents("run/checkpoints")
    for images in [benchmark], list(Path("data/lfw").glob("*/*")):
        before = np.load("run/embeddings/lfw.npz")["embeddings"]
        for seed, image in enumerate(images, 12345):
            write_image(image, seed=seed)
        assert len(planned(*command, "--identification=null")) == 1
        assert main([*command, "--identification=null"]) == 0
        after = np.load("run/embeddings/lfw.npz")["embeddings"]
        assert (abs(after - before).max(1) > 1e-4).sum() >= max(1, len(images) // 2)
        assert planned(*command, "--identification=null") == []
    assert contents("run/checkpoints") == checkpoints

    # A rescoring would be left with the old images' rates.
    api.rescore("run", sets=["lfw"], options={"verification.fars": [0.5]})
    original = benchmark.read_bytes()
    write_image(benchmark, seed=1)
    assert "other images of lfw" in refused(*command, "--identification=null")
    benchmark.write_bytes(original)

    # As a release left it, the run counts as finished, and gains what it lacks.
    older = {key: value for key, value in stored.items() if key not in ("code", "weights")}
    older["data"] = {key: value for key, value in stored["data"].items() if key != "content"}
    Path("run/run.json").write_text(json.dumps(older))
    assert planned(*command, "--identification=null") == []
    assert main([*command, "--identification=null"]) == 0
    assert contents("run/checkpoints") == checkpoints
    assert json.loads(Path("run/run.json").read_text())["data"] == stored["data"]


def test_pretrained_weights_count_by_their_content(planned, refused):
    edges = "fit", "-c", "edges/demo", "--trainer.max_steps=1", "--trainer.logger=false"
    assert main([*edges, "--evaluate=false", "--out=edges"]) == 0
    shutil.copy(api.Run.open("edges").checkpoint(), "hed.ckpt")
    command = ["fit", "-c", "palm/demo", "-c", "palm/fedavg-hed", *SMALL_PALMS, ONE_EPOCH]
    command += "--model.edges=hed.ckpt", "--evaluate=false"
    assert main(command) == 0
    Path("hed.ckpt").touch()
    assert planned(*command) == []

    saved = torch.load("hed.ckpt", weights_only=True)
    next(iter(saved["state_dict"].values())).add_(1)
    torch.save(saved, "hed.ckpt")
    assert "other content in model.edges" in refused(*command)
    Path("hed.ckpt").unlink()  # the checkpoint holds what it needs
    assert planned(*command) == []


def test_any_file_that_an_option_of_the_model_names_counts_by_its_content():
    Path("table").write_text("first")
    protection = {"class_path": "own_methods.Any", "init_args": {"file": "table"}}
    spec = resolve(Options.of("face/demo"))
    spec.config["model"]["init_args"]["protection"] = protection
    assert spec.weights() == {"model.protection.file": hashlib.sha256(b"first").hexdigest()}


def test_imagenet_weights_count_by_the_content_of_the_cached_file(monkeypatch):
    """The hub's cache is laid out here as Hugging Face documents it."""
    cache = Path("hub/models--timm--resnet18.a1_in1k").absolute()
    file = cache / "snapshots/0abc/model.safetensors"
    files.write_text(cache / "refs/main", "0abc")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache.parent))
    spec = resolve(Options.of("palm/demo", "palm/fedavg") | {"model.weights": "resnet18.a1_in1k"})
    assert spec.weights() == {}
    for content in "first", "second":
        files.write_text(file, content)
        assert spec.weights() == {"model.weights": hashlib.sha256(content.encode()).hexdigest()}
