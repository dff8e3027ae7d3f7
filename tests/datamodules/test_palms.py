import shutil
from collections import Counter
from itertools import product
from pathlib import Path
from typing import get_args

import pytest
import torch
from fakes import write_bsds, write_image
from PIL import Image

from bioveil.datamodules import BSDSDataModule, PalmAugmentation, PalmDataModule
from bioveil.datamodules.palm.layouts import layout_of_tree, parse, read_shots
from bioveil.errors import BioveilError
from bioveil.federated.client import Part

PEOPLE, HANDS, SESSIONS = (1, 2), "lr", (1, 2)
# Four palms in each native layout, then the clients, and a client's training and test images.
LAYOUTS = {
    "xjtu-up": (
        [
            f"{phone}/{light}/{hand}_00{person}/IMG_{shot:04}.JPG"
            for phone, light, hand, person, shot in product(
                ("iPhone", "huawei"), ("Flash", "Nature"), "LR", PEOPLE, range(10)
            )
        ],
        ["HWF", "HWN", "IPF", "IPN"],
        (16, 16),
    ),
    "mpd": (
        [
            f"00{p}_{s}_{d}_{h}_0{n}_ROI.jpeg"
            for p, s, d, h, n in product(PEOPLE, SESSIONS, "hm", HANDS, "123")
        ],
        ["HW", "XM"],
        (8, 8),
    ),
    "polyu-ms": (
        [
            f"{band}/000{palm}/{session}_0{shot}_s.jpg"
            for band, palm, session, shot in product(
                ("Blue", "Red", "Multispectral_I"), "1234", SESSIONS, "123456"
            )
        ],
        ["Blue", "NIR", "Red"],
        (16, 16),
    ),
    "casia-ms": (
        [
            f"00{p}_{h}_{band}_0{n}.jpg"
            for p, h, band, n in product(PEOPLE, HANDS, ("460", "WHT"), "123456")
        ],
        ["460", "WHT"],
        (8, 8),
    ),
    "tongji": (
        [f"ROI/session{s}/{n:05}.bmp" for s in SESSIONS for n in range(1, 41)],
        ["Tongji"],
        (32, 32),
    ),
    "iitd": (
        [
            f"Segmented/{hand}/00{p}_{n}.bmp"
            for hand, p, n in product(("Left", "Right"), PEOPLE, "12345")
        ],
        ["IITD"],
        (8, 4),
    ),
    "folders": (
        [
            f"{site}/palm {p}/{n}.png"
            for site, p, n in product(("north", "süd"), "abcd", range(8, 14))
        ],
        ["north", "süd"],
        (8, 8),
    ),
}


def write(folder, files):
    for number, file in enumerate(files):
        write_image(Path(folder, file), number)


def dealt(data):
    clients = range(len(data.client_names))
    return {(part, k): data.files(part, k) for part in get_args(Part) for k in clients}


@pytest.mark.parametrize("spell", [str, str.upper])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_its_clients_and_uses_every_image_once(layout, spell):
    files, clients, sizes = LAYOUTS[layout]
    write(layout, map(spell, files))
    Path(layout, ".DS_Store").touch()
    data = PalmDataModule(".", layout, image_size=8)
    assert data.client_names == (list(map(spell, clients)) if layout == "folders" else clients)
    assert data.num_classes == 4
    assert (len(data.files("train", 0)), len(data.files("test", 0))) == sizes
    used = Counter(Path(file).as_posix().upper() for part in dealt(data).values() for file in part)
    assert (len(used), max(used.values())) == (len(files), 1)
    images = data.images("train", None)
    assert images.pixels.shape == (sizes[0] * len(clients), 3, 8, 8)
    assert images.labels.bincount().tolist() == [len(images) // 4] * 4


@pytest.mark.parametrize(
    ("layout", "first_session"),
    [
        ("mpd", lambda file: file[4] == "1"),
        ("polyu-ms", lambda file: "/1_" in file),
        ("casia-ms", lambda file: file[-5] in "123"),
        ("tongji", lambda file: "session1" in file),
        ("folders", lambda file: int(Path(file).stem) < 11),
    ],
)
def test_the_first_session_trains_and_the_later_one_tests(layout, first_session):
    write(layout, LAYOUTS[layout][0])
    for (part, _), files in dealt(PalmDataModule(".", layout, open_palms=2)).items():
        assert all(
            first_session(file) == (part in ("train", "adaptation", "reference")) for file in files
        )


def test_the_real_names_of_mpd_and_polyu(benchmarks):
    names = benchmarks("formats")
    mpd = parse("mpd", (names / "names_mpd.txt").read_text().split())
    assert len({shot.palm for shot in mpd}) == 360
    assert Counter(shot.client for shot in mpd) == {"HW": 7200, "XM": 7200}
    polyu = parse("polyu-ms", (names / "names_polyu_ms.txt").read_text().split())
    assert len({shot.palm for shot in polyu}) == 500
    assert Counter(shot.client for shot in polyu) == {"Blue": 6000, "Green": 6000, "NIR": 6000}
    assert {shot.session for shot in mpd} == {shot.session for shot in polyu} == {1, 2}


def test_the_desk_split_of_tongji(benchmarks):
    options = {"simulate": True, "palms": 200, "public_palms": 50, "open_palms": 50}
    data = PalmDataModule(str(benchmarks("tongji").parent), "tongji", **options)
    expected = {"train": 200, "adaptation": 50, "test": 200, "validation": 50, "public": 250}
    expected |= {"validation reference": 0, "validation probe": 0}
    for (part, k), files in dealt(data).items():
        palms = [(int(Path(file).stem) - 1) // 10 for file in files]
        assert data.labels(part, k).tolist() == palms
        span = {"public": range(100, 150), "reference": range(150, 200), "probe": range(150, 200)}
        assert set(palms) <= set(span.get(part, range(100)))
        assert len(files) == pytest.approx(
            expected.get(part, 125), abs=0 if part in expected else 1
        )
        if part in ("train", "test"):
            assert set(Counter(palms).values()) == {2}
    files = [file for part in dealt(data).values() for file in part]
    assert len(files) == len(set(files)) == 4000


def test_simulated_devices_differ_and_do_not_depend_on_the_seed():
    for file in LAYOUTS["tongji"][0]:
        write_image(Path("tongji", file), 0, "L")  # one picture throughout
    loaded = []
    for seed in 0, 1:
        torch.manual_seed(seed)
        loaded.append(PalmDataModule(".", "tongji", simulate=True, image_size=16))
    assert torch.equal(*(data.images("train", None).pixels for data in loaded))
    colours = torch.stack(
        [loaded[0].images("train", k).pixels.float().mean((0, 2, 3)) for k in range(4)]
    )
    assert torch.pdist(colours).min() > 5
    assert loaded[0].flags == ["simulated devices", "32 images shared with training"]
    assert loaded[0].fingerprint != PalmDataModule(".", "tongji").fingerprint


def test_a_palm_is_never_mirrored():
    images = torch.zeros(64, 3, 16, 16, dtype=torch.uint8)
    images[..., :8] = 255
    augmented = PalmAugmentation(shift=0.1, degrees=10, jitter=0.2)(images)
    assert (augmented[..., :4].mean((1, 2, 3)) > augmented[..., -4:].mean((1, 2, 3))).all()


@pytest.mark.parametrize(
    ("options", "extra", "message"),
    [
        ({"layout": "casia-ms"}, None, "001_l_460_01.jpg"),
        ({}, "hands/001_1_h_l_01.jpg", "one shot twice"),
        ({"clients": ["HW", "LG"]}, None, "HW, XM"),
        ({"simulate": True}, None, "one device"),
        ({"open_palms": 3}, None, "4 palms"),
        ({"palms": 5}, None, "has 4"),
        ({"folder": "elsewhere"}, None, "elsewhere"),
        ({"image_size": 10**6}, None, "1024"),
    ],
)
def test_a_set_that_does_not_fit_is_refused(options, extra, message):
    write("mpd", [*LAYOUTS["mpd"][0], *filter(None, [extra])])
    with pytest.raises(BioveilError, match=message):
        PalmDataModule(".", **{"layout": "mpd", "folder": "mpd"} | options).describe()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a/p/IMG_4.jpg", "a/p/img_04_ROI.png"], "one shot twice"),
        (["p/Session1/1.png"], "no client's folder"),
        (["a/p/1.png", "a/p/session1/2.png", "a/q/1.png"], "in no session"),
        (
            [
                f"a/{palm}/session{s + (palm == 'r')}/{n}.png"
                for palm, s, n in product("pqr", SESSIONS, "12")
            ],
            "such as r, have no image in the first",
        ),
    ],
)
def test_folders_that_would_mislead_are_refused(files, message):
    write("folders", files)
    with pytest.raises(BioveilError, match=message):
        PalmDataModule(".").describe()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["left_1", "left_2", "Right_1", "Right_2"], "left and right"),
        (["07_L_1", "07_L_2", "07_R_1", "07_R_2"], "left and right"),
        (["palmar 1", "palmar 2", "dorsal 1", "dorsal 2"], "both sides"),
    ],
)
def test_a_label_that_holds_two_hands_is_refused(names, message):
    write("folders", [f"site/{person}/{name}.png" for person, name in product("abc", names)])
    with pytest.raises(BioveilError, match=message):
        PalmDataModule(".").describe()


def test_a_list_of_people_needs_the_column_that_names_the_hand():
    rows = list(product(("ann", "bob", "cy"), ("Left", "Right"), range(4)))
    write(".", [f"{number}.png" for number in range(len(rows))])
    lines = [f"{n}.png,{person},{hand}" for n, (person, hand, _) in enumerate(rows)]
    Path("hands.csv").write_text("\n".join(["path,subject,hand", *lines]))
    with pytest.raises(BioveilError, match="left and right"):
        PalmDataModule(".", folder="hands.csv").describe()
    assert PalmDataModule(".", folder="hands.csv", label_column="subject+hand").num_classes == 6


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "folders"])
def test_a_published_tree_is_known_by_its_names(layout):
    hands = ["Left Hand/001_1.JPG", "Right Hand/001_1.JPG"] if layout == "iitd" else []
    write("download", [*LAYOUTS[layout][0], *hands])
    assert layout_of_tree(Path("download")) == layout
    assert len(read_shots(Path("download"), layout)[1]) == len(LAYOUTS[layout][0])


def test_folders_of_sessions_are_not_taken_for_tongji():
    write("all/mine", [f"a/{p}/session{s}/{n}.png" for p, s, n in product("pq", SESSIONS, "12")])
    write("faces", ["train/Ann/1.png", "train/Bob/1.png"])
    assert layout_of_tree(Path("all/mine")) == "folders"
    assert layout_of_tree(Path("all")) is layout_of_tree(Path("faces")) is None


def test_one_sites_whole_hands_are_refused_with_the_command_that_cuts_them(benchmarks):
    write("folders", LAYOUTS["folders"][0])
    for number, photo in enumerate(sorted(benchmarks("tongji_hands").rglob("*.*"))[:8]):
        Path(f"folders/west/{number // 4}").mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, f"folders/west/{number // 4}")
    with pytest.raises(BioveilError, match=r"west/0/.*bioveil prepare palms"):
        PalmDataModule(".").describe()
    assert PalmDataModule(".", clients=["north"]).describe()["classes"] == 4


def test_any_changed_palm_changes_the_content():
    files = [f"a/{palm}/{shot}.png" for palm, shot in product(range(66), range(4))]
    write("folders", files)
    before = PalmDataModule(".")
    unsampled = before.files("train", 0)[1]
    description, digests = before.describe(), before.digests("train", 0)
    write_image(Path("folders", unsampled), 10**6)
    after = PalmDataModule(".")
    assert after.fingerprint == description["fingerprint"]
    assert after.evaluation_sets("test")[0].facts()["content"] != description["content"]
    assert set(digests) - set(after.digests("train", 0)) == {digests[1]}


def test_a_stray_image_is_named_and_a_client_without_enough_is_refused():
    write("mine", [*LAYOUTS["folders"][0], "sheet.png", "east/palm a/1.png"])
    with pytest.raises(BioveilError, match="east gets 1 train"), pytest.warns(match="sheet.png"):
        PalmDataModule(".", folder="mine").describe()


def test_bsds_edges_are_where_three_annotators_agree():
    root = Path("bsds500/BSR/BSDS500/data")
    maps = write_bsds(root)
    data = BSDSDataModule(".", crop_size=16)
    assert next(iter(data.train_dataloader()))["edges"].sum((1, 2)).tolist() == [3 * 16] * 8
    assert (next(iter(data.val_dataloader()))["boundaries"][0].numpy() == maps).all()
    (image,) = (root / "images/train").iterdir()
    Image.open(image).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(image)
    assert BSDSDataModule(".").fingerprint != data.fingerprint
    (root / "groundTruth/val/7.mat").write_bytes(b"damaged")
    with pytest.raises(BioveilError, match=r"val/7\.mat"):
        BSDSDataModule(".").describe()


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("xjtu-up", {"device": "HW", "light": "flash"}),
        ("mpd", {"device": "HW"}),
        ("polyu-ms", {"light": "Blue"}),
        ("casia-ms", {"light": "460"}),
        ("folders", {"device": "north"}),
    ],
)
def test_a_layout_tells_whether_its_clients_are_devices_or_lights(layout, expected):
    write(layout, LAYOUTS[layout][0])
    assert PalmDataModule(".", layout).evaluation_sets("test")[0].conditions[0] == expected
