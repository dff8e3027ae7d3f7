import itertools
import json
import shutil
from pathlib import Path

import pytest
from fakes import write_cfp, write_image, write_lfw, write_people
from formats import python2_bin, write_rec

from bioveil.cli import main
from bioveil.datamodules.formats.images import is_image
from bioveil.preparation.inventory import check


def test_check_names_each_set_and_what_is_wrong_with_it(capsys):
    write_lfw(Path("data/lfw"))
    write_cfp(Path("data/cfp"))
    mine = write_people(Path("data/own/train"), ["amber ash", "Elm"], shots=3)
    shutil.copy("data/lfw/Dune/Dune_0001.png", mine / "Elm/a.png")
    shutil.copy("data/lfw/Dune/Dune_0001.png", mine / "Elm/b.png")
    (mine / "Elm/cut.jpg").write_text("no image")
    for litter in ".DS_Store", "._a.png", "Thumbs.db":
        (mine / "Elm" / litter).write_text("")
    for number in range(1, 21):
        write_image(Path(f"data/tongji/session1/{number:05}.bmp"), [99, number])
    write_image(Path("one.png"), 12345)
    write_rec(Path("data/emore"), [(0, Path("one.png").read_bytes()), (1, b"no image")])
    Path("data/emore/x.bin").write_bytes(python2_bin([Path("one.png").read_bytes()] * 2, [True]))

    assert main(["check", "data", "--json=found.json"]) == 0
    found = json.loads(Path("found.json").read_text())
    keys = "kind", "identities", "images", "pairs"
    rows = {s["path"]: (*(s[key] for key in keys), len(s["unreadable"])) for s in found["sets"]}
    assert rows == {
        "data/cfp": ("CFP", 10, 50, 40, 0),
        "data/emore/train.rec": ("RecordIO", 2, 2, 0, 1),
        "data/emore/x.bin": ("verification file", None, 2, 1, 0),
        "data/lfw": ("LFW", 4, 16, 8, 0),
        "data/own/train": ("identity folders", 2, 9, 0, 1),
        "data/tongji": ("tongji palms, clients Tongji", 2, 20, 0, 0),
    }
    printed = capsys.readouterr().out
    assert "Cannot read data/own/train/Elm/cut.jpg" in printed
    assert "One image in data/own/train: Elm/a.png, Elm/b.png" in printed
    assert "data/lfw and data/own/train share 1 identities: amber ash" in printed
    assert "data/lfw and data/own/train share 1 images" in printed


def test_a_set_that_cannot_be_used_and_an_empty_folder_are_errors(refused):
    (write_lfw(Path("lfw")) / "Dune/Dune_0004.png").unlink()
    assert "Cannot be used as it is: lfw" in refused("check", "lfw")
    Path("empty").mkdir()
    assert "holds no images" in refused("check", "empty")


def test_check_reads_the_palm_trees_and_lists_that_fit_reads():
    for palm, shot in itertools.product(range(6), range(1, 4)):
        hand = ["Left", "Right"][palm % 2]
        write_image(Path(f"iitd/Segmented/{hand}/{palm // 2 + 1:03}_{shot}.bmp"), [palm, shot])
        write_image(Path(f"iitd/{hand} Hand/{palm // 2 + 1:03}_{shot}.jpg"), [palm, shot])
        write_image(Path(f"visits/lab/h{palm}/session{1 + shot % 2}/{shot}.png"), [palm, shot])
    lines = (f"{p},{p.name[:3]},{p.parent.name}\n" for p in Path().glob("iitd/Seg*/*/*"))
    Path("hands.csv").write_text("file,id,hand\n" + "".join(lines))
    for path, *options in ["iitd"], ["visits"], ["hands.csv", "id+hand", "folders"]:
        (record,) = check(Path(path), *options)["sets"]
        assert (record["identities"], record["images"], record["error"]) == (6, 18, None)


def test_a_refused_list_in_a_folder_is_reported_and_landmarks_are_no_list(refused):
    for number in range(4):
        write_image(Path(f"staff/photos/{number}.png"), number)
    lines = (f"photos/{n}.png,Ann,E{n // 2}\n" for n in range(4))
    Path("staff/list.csv").write_text("photo,name,employee_id\n" + "".join(lines))
    Path("staff/points.txt").write_text("photos/0.png 1 2 3 4 5 6 7 8 9 10\n")
    assert "Cannot be used as it is: staff/list.csv." in refused("check", "staff")
    listed = check(Path("staff"), "employee_id")["sets"][0]
    assert (listed["identities"], listed["error"]) == (2, None)


@pytest.mark.parametrize(("name", "kind"), [("lfw_unaligned", "faces"), ("tongji_hands", "palms")])
def test_whole_photos_and_hands_are_reported_as_fit_refuses_them(benchmarks, name, kind):
    photos = sorted(path for path in benchmarks(name).rglob("*.*") if is_image(path.name))
    for number, photo in enumerate(photos[:4], 1):
        folder = Path("set", "session1" if kind == "palms" else "Ash")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, folder / f"{number:05}{photo.suffix}")
    (record,) = check(Path("set"))["sets"]
    assert f"`bioveil prepare {kind} set " in record["error"]
