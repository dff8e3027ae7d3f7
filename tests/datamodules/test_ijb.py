"""IJB's protocol, from files in its layout to rates."""

import shutil
import subprocess
import sys
from pathlib import Path

import ijb
import numpy as np
import own_models
import pytest
import torch
import torch.nn.functional as F
from foreign_models import write_onnx

from bioveil import api
from bioveil.datamodules.formats.image_set import FaceDataset
from bioveil.datamodules.layouts import index_faces
from bioveil.errors import BioveilError
from bioveil.lightning_modules import FaceRecognizer
from bioveil.metrics import bootstrap, verification
from bioveil.metrics.protocols import Templates
from bioveil.preparation.inventory import check
from bioveil.recognizers import load_recognizer
from bioveil.uploads.base import with_views

QUIET = {"trainer.logger": False}
PARTIAL = "not ijbc's 469,375 images and 15,658,489 pairs"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return ijb.write_ijb(tmp_path_factory.mktemp("data") / "IJBC")


def evaluate(model, root, **options):
    return api.evaluate(model, data=root.parent, benchmarks="ijbc", options=QUIET | options)


def batch_of(root, size):
    dataset = FaceDataset(index_faces(root), size)
    return torch.utils.data.default_collate([dataset[n] for n in range(len(dataset))])


def check_against_the_oracle(run, root, sums, fars=(0.01, 0.1)):
    cosines, mated = ijb.scored_pairs(root, sums.detach())
    saved = np.load(Path(run, "scores/ijbc.pairs.npz"))
    np.testing.assert_allclose(saved["cosine"], cosines, atol=1e-5)
    assert saved["mated"].tolist() == mated.tolist()
    rates = api.Run.open(run).metrics.set_index("name")["value"].filter(like="ijbc").to_dict()
    expected = {f"ijbc/tar@far={far}": ijb.tar_at_far(cosines, mated, far) for far in fars}
    assert rates == pytest.approx(expected)
    return rates


def test_images_are_aligned_by_their_landmarks(root):
    images = batch_of(root, 112)["image"].numpy()
    expected = np.array([ijb.aligned(root, line) for line in ijb.lines_of(root, "name_5pts_score")])
    inside = expected.all(1, keepdims=True).repeat(3, 1)
    assert inside.mean() > 0.8
    assert abs(images - expected)[inside].max() <= 1.001  # Pillow rounds down


def test_a_foreign_model_matches_the_oracle_and_is_embedded_once(root, monkeypatch):
    write_onnx("model.onnx")
    model, images = load_recognizer("model.onnx"), batch_of(root, 16)["image"].float()
    sums = model(images) + model(images.flip(-1))
    run = evaluate("model.onnx", root)
    rates = check_against_the_oracle(run, root, sums)
    assert 0 < rates["ijbc/tar@far=0.01"] < rates["ijbc/tar@far=0.1"] < 100
    assert run.flags == {"ijbc": ["overlap with training unchecked", PARTIAL]}
    monkeypatch.setattr(FaceDataset, "__getitem__", lambda *_: pytest.fail("an image was read"))
    other = {"verification.fars": [0.25]}
    rescored = api.rescore(run, sets="ijbc", options=other)
    for again in rescored, evaluate("model.onnx", root, **other):
        check_against_the_oracle(again, root, sums, (0.01, 0.1, 0.25))


def test_our_own_run_keeps_its_norms_beside_unit_embeddings(root, finished_run):
    model = FaceRecognizer.load_from_checkpoint(finished_run / "checkpoints/best.ckpt").eval()
    batch = with_views(batch_of(root, 12), model.encoder)
    seeds = 2 * batch["seed"]
    sums = (model(batch["inputs"], seeds) + model(batch["mirrored"], seeds + 1)).detach()
    run = evaluate(finished_run, root)
    check_against_the_oracle(run, root, sums)
    saved = np.load(run.path / "embeddings/ijbc.npz")
    np.testing.assert_allclose(saved["embeddings"], F.normalize(sums), atol=1e-5)
    assert "norms" not in np.load(finished_run / "embeddings/synthetic.npz")


def test_a_recogniser_that_hides_its_norms_is_flagged(root):
    class Unit(own_models.Pooled):
        def embed(self, images):
            return F.normalize(self(images.float()) - 100)

    run = evaluate(model := Unit(), root)
    check_against_the_oracle(run, root, model.embed(batch_of(root, 16)["image"]))
    assert "pooled without norms" in run.flags["ijbc"]


@pytest.mark.slow
def test_two_ranks_give_the_same_rates():
    root = ijb.write_ijb(Path("ijbc"), people=8)
    write_onnx("model.onnx")
    model, images = load_recognizer("model.onnx"), batch_of(root, 16)["image"].float()
    assert len(images) % 2  # so that the sampler pads
    command = [sys.executable, "-m", "bioveil", "evaluate", "model.onnx", f"--data={root}"]
    command += "--trainer.devices=2", "--trainer.accelerator=cpu", "--trainer.logger=false"
    subprocess.run([*command, "--out=run"], check=True)
    check_against_the_oracle("run", root, model(images) + model(images.flip(-1)))


def test_the_blockwise_bootstrap_equals_the_plain_one_through_ties(monkeypatch):
    monkeypatch.setattr(verification, "_BLOCK", 100)
    monkeypatch.setattr(verification, "_ROWS_AT_ONCE", 7)
    people = torch.arange(48) // 3
    pairs = torch.combinations(torch.arange(3, 48)).int()  # person 0 is in no pair
    mated = people[pairs[:, 0]] == people[pairs[:, 1]]
    pooled = F.normalize(torch.randn(16, 8)[people] + torch.randn(48, 8)).double()
    cosines = verification.template_cosines(pooled, pairs)
    torch.testing.assert_close(cosines, pooled[pairs].prod(1).sum(1).float())
    cosines, fars = cosines.round(decimals=2), (0.002, 0.01, 0.2, 0.5)
    plain = verification.Roc(cosines, mated)
    expected = bootstrap.bootstrap(
        lambda weights: torch.stack(
            [verification.tar_at_far(*plain.curve(weights), f) for f in fars], 1
        ),
        people[pairs],
    )
    found = verification.TemplateRoc(cosines, Templates(None, None, people, pairs, mated))
    assert list(found.estimates(fars).values()) == expected


def edited(root, end, change):
    path = shutil.copytree(root, Path("copy"), dirs_exist_ok=True) / f"meta/ijbc_{end}.txt"
    path.write_text("\n".join(change(path.read_text().splitlines())), encoding="utf-8")
    return Path("copy")


def line(number, text):
    return lambda lines: [*lines[: number - 1], text, *lines[number:]]


@pytest.mark.parametrize(
    ("end", "change", "message"),
    [
        ("face_tid_mid", lambda lines: lines[:-1], "where ijbc_face_tid_mid.txt has none"),
        ("face_tid_mid", lambda lines: lines[::-1], "has 1.png where ijbc_face_tid_mid.txt"),
        ("face_tid_mid", line(1, "1.png"), r"line 1: \['1.png'"),
        ("face_tid_mid", line(1, "1.png 1000 0.5"), "0.5 for a template or medium"),
        ("name_5pts_score", line(3, "3.png" + " nan" * 11), "3.png without distinct landmarks"),
        ("name_5pts_score", line(3, "3.png" + " 1" * 11), "3.png without distinct landmarks"),
        ("name_5pts_score", line(3, "3.png 1 2 3 4 5 6 7 8 9 10 99"), "a score from 0 to 1"),
        ("template_pair_label", line(400, "1000 99"), r"line 400: \['1000 99'"),
        ("template_pair_label", line(1, "#N/A 993 1"), r"line 1: \['#N/A 993 1'"),
        ("template_pair_label", line(9, "#N/A 993 1"), r"line 9: \['#N/A 993 1'"),
        ("template_pair_label", line(1, "1000 x 1"), r"line 1: \['1000 x 1'"),
        ("template_pair_label", line(9, "1000 5000 0"), "`1000 5000 0`, and .* lacks its"),
        ("template_pair_label", line(9, "1000 nan 0"), "`1000 nan 0`, and .* lacks its"),
        ("template_pair_label", line(9, "1000 979 2"), "neither 1 nor 0"),
        ("template_pair_label", line(9, "1000 1000 1"), "a template with itself"),
        ("template_pair_label", line(1, "1000 993 0"), "`1000 993 0`, though its mated"),
        ("template_pair_label", lambda lines: lines[:2], "both mated and non-mated"),
        ("template_pair_label", lambda _: ["<html>"], "each line needs two templates"),
    ],
)
def test_a_damaged_list_is_refused(root, end, change, message):
    with pytest.raises(BioveilError, match=message):
        index_faces(edited(root, end, change))


@pytest.mark.parametrize(
    ("file", "message"),
    [("loose_crop/7.png", "lacks 1 of .* 7.png"), ("meta/ijbc_face_tid_mid.txt", "does not exist")],
)
def test_a_missing_file_is_named(root, file, message):
    Path(shutil.copytree(root, "copy"), file).unlink()
    with pytest.raises(BioveilError, match=message):
        index_faces(Path("copy"))


def test_a_list_may_be_saved_by_a_spreadsheet(root):
    def saved(lines):
        rows = [";".join(f'"{cell}"' for cell in each.split()) + ";\r" for each in lines]
        return ["\ufeffIJB-C 2018", "first;second;third", *rows[:5], ";;;", *rows[5:]]

    whole = index_faces(root)
    for end in "name_5pts_score", "face_tid_mid", "template_pair_label":
        found = index_faces(edited(root, end, saved))
        assert found.fingerprint() == whole.fingerprint()
        assert all(map(torch.equal, found.templates, whole.templates))


def test_other_landmarks_make_another_set_and_check_counts_it(root):
    moved = edited(root, "name_5pts_score", line(3, "3.png 1 2 3 4 5 6 7 8 9 10 1"))
    assert index_faces(moved).fingerprint() != index_faces(root).fingerprint()
    (found,) = check(root.parent)["sets"]
    assert (found["kind"], found["pairs"], found["error"]) == ("IJB", 435, None)
