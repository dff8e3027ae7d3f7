"""`prepare` with lists among its photos, and on a disk that fills. Also what `enroll` is given."""

import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from fakes import write_cfp, write_image, write_people

from bioveil.datamodules.formats import index_cache
from bioveil.datamodules.formats.pair_lists import listed_pairs
from bioveil.datamodules.layouts import index_faces
from bioveil.deployment.embedder import by_person
from bioveil.errors import BioveilError
from bioveil.preparation.crops import prepare


class Whole:
    size = 16

    def __call__(self, photos):
        return list(photos)


@contextmanager
def no_file_beyond(size):
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def test_lists_are_rewritten_for_the_crops(capsys):
    for seed, file in enumerate(["a b/1.jpg", "a b/2.JPG", "c/1.jpg", "c/cut.jpg"]):
        write_image(Path("photos/staff", file), seed)
    Path("photos/staff/c/cut.jpg").write_text("")
    Path("photos/staff/c/clip.mov").touch()
    whole = Path("photos/staff/c/1.jpg").absolute()
    Path("photos/staff/list.csv").write_text(
        f"Our staff\nlabel;path\nAsh;A B\\1.jpg\nAsh;a b/2.jpg\nElm;{whole}\nElm;c/cut.jpg\n"
    )
    Path("photos/list.txt").write_text("staff/a b/1.jpg 7\nstaff/c/1.jpg 8\n")
    Path("photos/pairs.txt").write_text("staff/c/1.jpg staff/c/cut.jpg 1\n")
    with pytest.warns(UserWarning, match="1 files in photos are left out"):
        prepare(Whole(), Path("photos"), Path("crops"))
    printed = capsys.readouterr()
    assert "list.csv leaves out 1 photos" in printed.out
    assert "Read photos: 4 photos, 2 folders, 3 lists." in printed.err
    faces = index_faces(Path("crops/staff/list.csv"))
    assert (faces.names, faces.files()) == (["Ash", "Elm"], ["a b/1.png", "a b/2.png", "c/1.png"])
    assert index_faces(Path("crops/list.txt")).files() == ["staff/a b/1.png", "staff/c/1.png"]
    assert Path("crops/pairs.txt").read_text() == "staff/c/1.png staff/c/cut.png 1\n"


def test_cfp_keeps_its_names_and_protocols():
    prepare(Whole(), write_cfp(Path("photos")), Path("crops"))
    before, after = (index_faces(Path(folder)) for folder in ("photos", "crops"))
    assert after.names == before.names
    first, second = (listed_pairs("cfp", faces)["cfp-fp"].images for faces in (before, after))
    assert first.equal(second)


@pytest.mark.parametrize("size", [0, 400, 1500, 2100], ids=["record", "crop", "list", "sheet"])
def test_a_full_disk_loses_nothing_and_the_command_then_finishes(size, capsys):
    # With capsys, what is printed goes to no file.
    photos = write_people(Path("photos"), ["Ash", "Elm"])
    prepare(Whole(), photos, Path("crops"))
    write_people(photos, ["Fir"])
    (photos / "list.csv").write_text(f"path,label,note\nFir/Fir_0001.png,Fir,{'x' * 2000}\n")
    before = contents("crops")
    with pytest.raises(BioveilError, match=r"Cannot write.*crops"), no_file_beyond(size):
        prepare(Whole(), photos, Path("crops"))
    assert before.items() <= contents("crops").items()
    assert not list(Path("crops").rglob("*.tmp"))
    for target in "crops", "fresh":
        prepare(Whole(), photos, Path(target))
    assert contents("crops") == contents("fresh")


def test_a_full_disk_only_costs_the_index_cache_time(monkeypatch):
    monkeypatch.setattr(index_cache, "LEAST_IMAGES", 1)
    monkeypatch.setattr(index_cache, "_SETTLED_NS", 0)
    index_faces(root := write_people(Path("set"), ["Ash"]))
    before = contents(index_cache.folder())
    write_people(root, ["Elm"])
    with no_file_beyond(100):
        faces = index_faces(root)
    assert (faces.names, contents(index_cache.folder())) == (["Ash", "Elm"], before)
    assert index_faces(root).files() == faces.files()
    assert contents(index_cache.folder()) != before


def test_a_folder_of_groups_is_not_enrolled_as_people(capsys):
    write_people(Path("all/staff"), ["Ash", "Elm"])
    write_people(Path("all/visitors"), ["Fir"])
    with pytest.raises(BioveilError, match="one folder for each person, such as all/staff,"):
        by_person([Path("all")], None)
    write_image(Path("all/staff/Ash/session2/1.png"), 0)
    people = by_person([Path("all/staff")], None)
    assert {name: len(photos) for name, photos in people.items()} == {"Ash": 5, "Elm": 4}
    assert capsys.readouterr().err == "Read all/staff: 2 people, 9 images.\n"
