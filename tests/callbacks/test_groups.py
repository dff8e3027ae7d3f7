"""Rates for each group at one threshold."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fakes import write_lfw, write_people

from bioveil import api
from bioveil.datamodules import FaceDataModule
from bioveil.errors import BioveilError
from bioveil.metrics.verification import group_errors, threshold_at

MODEL, QUIET = "own_models.Pooled", {"trainer.logger": False}
NAMES = "Ash", "Birch", "Cedar", "Elm", "Fir"
GROUPS = "Amber_Ash,Tall\nBirch,tall\nCedar,Very short\nDune,very short\n"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for group in "African", "Asian":
        names = [group + name for name in NAMES]
        write_people(root / "rfw/data" / group, names, shots=3)
        lines = [f"{name}\t1\t{shot}\n" for name in names for shot in (2, 3)]
        lines += [f"{a}\t1\t{b}\t2\n" for a, b in itertools.combinations(names, 2)]
        (root / "rfw/txts" / group).mkdir(parents=True)
        (root / f"rfw/txts/{group}/{group}_pairs.txt").write_text("".join(lines))
    write_people(root / "others", ["Oak" + letter for letter in "abcdefgh"])
    write_lfw(root / "lfw")
    return root


@pytest.fixture(scope="module")
def run(data):
    options = QUIET | {"groups.threshold": "val", "groups.fmr": 0.25}
    sets, out = ["rfw", "lfw"], data / "run"
    return api.evaluate(
        MODEL, data=data, benchmarks=sets, calibrate=data / "others", out=out, options=options
    )


def entry(run, name):
    return json.loads(Path(run, "metrics.json").read_text())["sets"][name]


def check_row(found, row, origin, pairs, threshold):
    mated, others = (pairs["cosine"][pairs["mated"] == kind] for kind in (1, 0))
    kinds = {
        ("fmr", "non-mated pairs", "false matches"): others >= threshold,
        ("fnmr", "mated pairs", "false non-matches"): mated < threshold,
    }
    for (rate, trials, errors), wrong in kinds.items():
        counts = [found["measures"][f"{row}/{name}"] for name in (trials, errors)]
        assert counts == [len(wrong), wrong.sum()]
        value = found["rates"].get(f"{row}/{rate}@{origin}", {"value": np.nan})["value"]
        assert value == pytest.approx(100 * wrong.mean(), nan_ok=True)


def lowest_threshold(others, fmr):
    return min(t for t in np.asarray(others) + 1e-12 if np.mean(others >= t) <= fmr)


@pytest.mark.parametrize("source", ["val", "pooled", 0.99])
def test_rfws_lists_share_the_threshold_that_their_rates_name(run, source):
    run = api.Run(Path(shutil.copytree(run, "run")))
    lists = {name: pd.read_csv(f"run/scores/rfw-{name}.pairs.csv") for name in ("african", "asian")}
    found, origin, threshold = run, f"{source}=0.25", source
    if source != "val":
        found = api.rescore(run, sets="rfw", options={"groups.threshold": source})
    if source == "pooled":
        threshold = lowest_threshold(pd.concat(lists.values()).query("mated == 0")["cosine"], 0.25)
    elif source == "val":
        saved = np.load("run/embeddings/val.npz")
        faces = zip(saved["embeddings"].astype(float), saved["identities"], strict=True)
        others = [a @ b for (a, i), (b, j) in itertools.combinations(faces, 2) if i != j]
        threshold = lowest_threshold(np.array(others), 0.25)
    else:
        origin = "cosine=0.99"
    found = entry(found, "rfw")
    assert found["measures"]["rfw/groups/threshold"] == pytest.approx(threshold, abs=1e-9)
    for name, pairs in lists.items():
        check_row(found, f"rfw-{name}/all", origin, pairs, threshold)


def test_a_file_of_groups_rescores_a_finished_run(run):
    run = api.Run(Path(shutil.copytree(run, "run")))
    assert not entry(run, "lfw")["measures"]
    Path("groups.csv").write_text(GROUPS)
    options = {"data.groups.lfw": str(Path("groups.csv").absolute()), "groups.threshold": "pooled"}
    found = entry(api.rescore(run, sets="lfw", options=options), "lfw")
    pairs = pd.read_csv("run/scores/lfw.pairs.csv")
    threshold = lowest_threshold(pairs.query("mated == 0")["cosine"], 0.25)
    tall = sum(pairs[side].str.startswith(("Amber", "Birch")) * 1 for side in ("first", "second"))
    rows = {"all": tall >= 0, "tall": tall == 2, "very_short": tall == 0, "across": tall == 1}
    for name, own in rows.items():
        check_row(found, f"lfw/{name}", "pooled=0.25", pairs[own], threshold)


def test_validation_people_of_other_weights_set_no_threshold(run):
    path = Path(shutil.copytree(run, "run"), "embeddings/val.npz")
    np.savez(path, **dict(np.load(path)) | {"weights": "other"})
    with pytest.raises(BioveilError, match="no validation people embedded by the weights"):
        api.rescore("run", sets="rfw", options={"groups.fmr": 0.5})


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("rfw", {"groups.fmr": 0.1}, "threshold"),
        ("rfw", {"groups.threshold": "val"}, "--calibrate"),
        ("rfw", {"groups.threshold": "pooled"}, "20 non-mated pairs, too few"),
        ("rfw", {"groups.threshold": 30}, "val, pooled or a cosine"),
        ("lfw", {"groups.threshold": 0.3}, "several pair lists"),
        ("lfw", {"data.groups.rfw": "x.csv"}, "none of the benchmarks"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_embedding(data, name, options, message):
    with pytest.raises(BioveilError, match=message):
        api.evaluate(MODEL, data=data, benchmarks=name, out="run", options=options)
    assert not Path("run/embeddings").exists()


def groups_of(data, text):
    Path("groups.txt").write_text(text)
    file = str(Path("groups.txt").absolute())
    module = FaceDataModule(data, benchmarks={"lfw": "lfw"}, groups={"lfw": file})
    module.load_state_dict({"fingerprint": None, "seen": []})
    return module.evaluation_sets("test")[0]


def test_a_file_may_name_people_or_images_in_any_column(data):
    plain = groups_of(data, GROUPS)
    assert plain.groups["tall"].tolist() == [True] * 8 + [False] * 8
    rows = [line.split(",") for line in GROUPS.splitlines()]
    by_image = "".join(f"{g};{p}\\{p}_000{n}.PNG\n" for p, g in rows for n in range(1, 5))
    wide = "Our people\nage,group,person\n3,short,Nobody\n"
    wide += "".join(f"7,{group},{person.replace('_', ' ')}\n" for person, group in rows)
    for text in by_image, wide, GROUPS.replace("Tall", "\uff34all."):
        assert groups_of(data, text).facts() == plain.facts()
    assert groups_of(data, GROUPS.replace("Birch,tall", "Birch,other")).facts() != plain.facts()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GROUPS.replace("Birch", "Brich"), "no group to 4 images in pairs, such as Birch"),
        (GROUPS + "Birch,short", "line 5.*gives Birch the group tall"),
        ("person,age,group\n" + GROUPS, "line 2.*expected a group"),
        (GROUPS.replace("Tall", "all"), "another name than `all`"),
        (GROUPS.replace("Tall", ""), "line 1.*expected a group"),
        (GROUPS.replace("\n", ",f\n"), "head the group's `group`"),
        ("person group\n" + GROUPS.replace(",", " "), "separate them by commas"),
    ],
)
def test_a_file_that_leaves_a_doubt_is_refused(data, text, message):
    with pytest.raises(BioveilError, match=message):
        groups_of(data, text)


def test_intervals_count_a_groups_own_people_and_the_pooled_thresholds_error():
    people = torch.cat([torch.arange(300).expand(2, -1).T, torch.arange(300).view(-1, 2)])
    mated = people[:, 0] == people[:, 1]
    small = people[:, 0] < 4
    cosines = (0.1 * torch.randn(450) + 0.2 * mated + small * mated).double()
    groups, once = {"small": small, "rest": ~small}, torch.ones(1, len(mated)).double()

    def pooled(weights):
        return threshold_at(cosines[~mated], weights[:, ~mated], 0.02)

    moving, _ = group_errors(cosines, mated, groups, people, pooled)
    fixed, _ = group_errors(cosines, mated, groups, people, lambda _: pooled(once))
    assert moving["small/fnmr"][:3] == pytest.approx((0, 0, 100 * (1 - 0.025 ** (1 / 4))))
    wide, narrow = moving["rest/fnmr"], fixed["rest/fnmr"]
    assert wide.value == narrow.value
    assert wide.high - wide.low > 1.3 * (narrow.high - narrow.low)
