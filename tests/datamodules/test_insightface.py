import json
import os
import pickle
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from fakes import write_people
from formats import MAGIC, python2_bin, write_rec
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from bioveil.cli import main
from bioveil.datamodules import FaceDataModule
from bioveil.datamodules.formats import insightface
from bioveil.datamodules.formats.image_set import FaceDataset
from bioveil.datamodules.formats.pair_lists import listed_pairs
from bioveil.datamodules.layouts import index_faces
from bioveil.errors import BioveilError

CONTENTS = [(7, b"first"), (3, b"abcd" + MAGIC + b"efgh" + MAGIC + b"i"), (7, MAGIC), (5, b"last")]
SMALL = "--data.image_size=12", "--data.batch_size=8", "--trainer.max_epochs=1"
QUIET = "--trainer.logger=false", "--trainer.accelerator=cpu"


def people(folder, count, shots=5):
    write_people(Path(folder), [f"{folder}{n}" for n in range(count)], shots)
    faces = index_faces(Path(folder))
    return [(label, faces.content(index)) for index, label in enumerate(faces.labels.tolist())]


def contents(faces):
    return [faces.content(index) for index in range(len(faces))]


@pytest.mark.parametrize("header", [True, False])
def test_records_come_back_whole_with_their_labels(header):
    faces = index_faces(write_rec(Path("set"), CONTENTS, header))
    assert [int(faces.folders[label]) for label in faces.labels] == [7, 3, 7, 5]
    assert contents(faces) == [content for _, content in CONTENTS]
    assert contents(faces.subset([1, 2])) == [b"first", MAGIC, b"last"]


def test_workers_read_the_pixels_that_folders_give():
    write_rec(Path("set"), people("p", 6))
    loaders = (
        DataLoader(FaceDataset(index_faces(Path(name)), 12), 4, num_workers=workers)
        for name, workers in (("set", 2), ("p", 0))
    )
    for first, second in zip(*loaders, strict=True):
        assert all(first[key].equal(second[key]) for key in second)


def test_a_run_trains_from_a_rec_and_scores_a_bin_as_it_does_those_folders():
    write_rec(Path("emore"), people("p", 8))
    images = people("q", 4, shots=10)
    order = [n for pair in range(10) for n in (2 * pair, 2 * pair + 1, 20 + pair, 30 + pair)]
    stored = python2_bin([images[n][1] for n in order], [True, False] * 10)
    Path("agedb_30.bin").write_bytes(stored)
    data = "--data.train=emore", "--data.exclude=null", "--data.validation_identities=4"
    table = ["reproduce", "hfcf-table1", "--data=.", "--rows=dctdp-ff", "--sets=agedb,q"]
    assert main([*table, *data, *SMALL, *QUIET]) == 0
    (run,) = Path("runs").glob("dctdp-ff-*")
    packed, loose = (np.load(run / f"embeddings/{name}.npz") for name in ("agedb", "q"))
    np.testing.assert_allclose(packed["embeddings"], loose["embeddings"][order], atol=1e-6)
    scored = json.loads((run / "metrics.json").read_text())["sets"]["agedb"]
    assert scored["flags"] == ["overlap with training unchecked"]
    assert scored["rates"]["agedb/accuracy"]["resampled"] == "pairs"
    value = scored["rates"]["agedb/accuracy"]["value"]
    assert f"dctdp-ff,agedb,{value}," in Path("runs/hfcf-table1-desk/table.csv").read_text()


def test_a_rec_as_a_benchmark_gives_six_images_of_each_person_and_overlaps_only_itself():
    write_rec(Path("train"), people("p", 8))
    write_rec(Path("ms-celeb"), people("q", 3, shots=9))
    options = {"root": ".", "train": "train", "validation_identities": 4}
    (found,) = FaceDataModule(**options, benchmarks={"m": "ms-celeb"}).evaluation_sets("test")
    assert found.files == [str(9 * person + shot) for person in range(3) for shot in range(1, 7)]
    with pytest.raises(BioveilError, match="shares 8 identities"):
        FaceDataModule(**options, benchmarks={"m": "train"}).evaluation_sets("test")


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize(
    "wrap", [bytes, bytearray, lambda each: np.frombuffer(each, np.uint8)[:, None].copy()]
)
@pytest.mark.parametrize("flags", [list, np.array, lambda each: list(np.array(each))])
def test_a_bin_loads_however_python_3_stored_it(protocol, wrap, flags):
    images = [content for _, content in CONTENTS]
    stored = [wrap(each) for each in images], flags([True, False])
    Path("set.bin").write_bytes(pickle.dumps(stored, protocol))
    faces = index_faces(Path("set.bin"))
    assert (contents(faces), faces.mated.tolist()) == (images, [True, False])


@pytest.mark.parametrize("order", [[1, 0] * 20, [1, 1, 0, 0] * 10, [1] * 20 + [0] * 20])
def test_every_fold_of_a_bin_has_both_kinds(order):
    Path("set.bin").write_bytes(python2_bin([b"x"] * 80, order))
    (pairs,) = listed_pairs("set", index_faces(Path("set.bin"))).values()
    for kind in pairs.mated, ~pairs.mated:
        assert pairs.folds[kind].tolist() == [n // 2 for n in range(20)]


def test_the_real_bin_loads_and_is_no_benchmark_with_one_kind_of_pair(benchmarks):
    path = benchmarks("formats/small_lfw.bin")
    faces = index_faces(path)
    assert faces.mated.tolist() == [True] * 10
    assert {faces.image(index).size for index in range(20)} == {(112, 112)}
    people("p", 8)
    data = FaceDataModule(".", "p", {"small": str(path)}, validation_identities=4)
    with pytest.raises(BioveilError, match="10 mated pairs of 10"):
        data.evaluation_sets("test")


@pytest.mark.parametrize("callable_", [os.mkdir, np.load, eval])
def test_a_bin_that_names_another_callable_is_refused_unexecuted(callable_):
    class Payload:
        def __reduce__(self):
            return callable_, ("ran",)

    Path("set.bin").write_bytes(pickle.dumps(([Payload(), b""], [True])))
    with pytest.raises(BioveilError, match=f"nothing in it was run.*{callable_.__name__}"):
        index_faces(Path("set.bin"))
    assert not Path("ran").exists()


def test_a_record_past_the_limit_is_refused_unread(monkeypatch):
    monkeypatch.setattr(insightface, "MAX_RECORD_BYTES", 1 << 20)
    with pytest.raises(BioveilError, match="over 1 MiB"):
        index_faces(write_rec(Path("set"), [(0, bytes(1 << 20)), (1, b"x")]))


def originals():
    write_rec(Path("a"), CONTENTS)
    write_rec(Path("b"), CONTENTS, header=False)
    arrays = [np.frombuffer(content, np.uint8) for _, content in CONTENTS]
    Path("c.bin").write_bytes(pickle.dumps((arrays, [True, False]), 4))
    Path("d.bin").write_bytes(python2_bin([content for _, content in CONTENTS], [1, 0]))


DAMAGED = ["a/train.rec", "a/train.idx", "b/train.rec", "b/train.idx", "c.bin", "d.bin"]


@pytest.mark.parametrize("file", DAMAGED)
def test_a_file_cut_off_anywhere_is_an_error(file):
    originals()
    whole = Path(file).read_bytes()
    for length in range(len(whole.rstrip(b"\n\0"))):
        Path(file).write_bytes(whole[:length])
        with pytest.raises(BioveilError, match=Path(file).stem):
            index_faces(Path(file.partition("/")[0]))


@pytest.mark.parametrize("file", DAMAGED)
@settings(max_examples=150)
@given(place=st.floats(0, 1), patch=st.binary(max_size=9), replaced=st.integers(0, 9))
def test_damage_gives_our_error_or_an_index_and_nothing_else(file, place, patch, replaced):
    originals()
    whole = Path(file).read_bytes()
    start = int(place * len(whole))
    Path(file).write_bytes(whole[:start] + patch + whole[start + replaced :])
    with suppress(BioveilError):
        faces = index_faces(Path(file.partition("/")[0]))
        assert len(contents(faces)) == len(faces.labels) <= 6
