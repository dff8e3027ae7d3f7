"""Pair lists as the field has them."""

from pathlib import Path

import pytest
from fakes import write_image, write_lfw, write_people
from hypothesis import given, settings
from hypothesis import strategies as st

from bioveil.datamodules import FaceDataModule
from bioveil.datamodules.formats import lists
from bioveil.datamodules.formats.pair_lists import listed_pairs
from bioveil.datamodules.layouts import index_faces
from bioveil.errors import BioveilError
from bioveil.preparation.inventory import check

NAMES = "Ash", "Birch", "Cèdre", "Elm", "Fir"
MATED = [(name, 1, name, shot) for name in NAMES for shot in (2, 3)]
OTHERS = [(a, 1, b, 2) for n, a in enumerate(NAMES) for b in NAMES[:n]]
PAIRS = [pair for both in zip(MATED, OTHERS, strict=True) for pair in both]
EXPECTED = [(f"{a}_{i:04}", f"{b}_{j:04}", a == b) for a, i, b, j in PAIRS]
BY_NAME = "".join(f"{a}\t{i}\t{j}\n" if a == b else f"{a}\t{i}\t{b}\t{j}\n" for a, i, b, j in PAIRS)


def by_path(line="{a} {b} {same}", spell=str, words=(0, 1)):
    paths = ((f"{a}/{a}_{i:04}.png", f"{b}/{b}_{j:04}.png", a == b) for a, i, b, j in PAIRS)
    return "".join(
        line.format(n=n, a=spell(a), b=spell(b), same=words[same]) + "\n"
        for n, (a, b, same) in enumerate(paths)
    )


def read(path):
    faces = index_faces(Path(path))
    return {
        name: [
            (Path(faces.file(a)).stem, Path(faces.file(b)).stem, mated)
            for (a, b), mated in zip(pairs.images.tolist(), pairs.mated.tolist(), strict=True)
        ]
        for name, pairs in listed_pairs("set", faces).items()
    }


@pytest.fixture
def root():
    return write_people(Path("set"), NAMES, shots=3)


@settings(max_examples=40)
@given(
    columns=st.sampled_from(["a b same", "same a b", "a same b", "n a b same"]),
    header=st.booleans(),
    separator=st.sampled_from([" ", "\t", ",", "; ", "|"]),
    words=st.sampled_from(
        [("non-match", "match"), (-1, 1), ("FALSE", "TRUE"), (0.0, 1.0), ("diff", "same")]
    ),
    spell=st.sampled_from(
        [
            str,
            str.upper,
            lambda path: path.replace("/", "\\").replace("è", "e\u0300"),
            lambda path: path.replace(".png", ".jpg"),
            lambda path: path.partition("/")[2],
            lambda path: f"/Users/me/set/{path}",
        ]
    ),
    file=st.sampled_from(["test_pair.txt", "protocol.csv"]),
)
def test_two_paths_and_a_label_in_any_order(root, columns, header, separator, words, spell, file):
    line = separator.join(f"{{{column}}}" for column in columns.split())
    top = line.format(n="n", a="img1", b="img2", same="label") + "\n"
    (root / file).write_text(top * header + by_path(line, spell, words), encoding="utf-8")
    try:
        assert read(root) == read(root / file) == {"set": EXPECTED}
    finally:
        (root / file).unlink()


@pytest.mark.parametrize(
    ("file", "top", "name"),
    [
        ("pairs.txt", "10\t1\n", "set"),
        ("pairsDevTest.txt", "10\n", "set-devtest"),
        ("pairsDevTrain.txt", "10\n", "set-devtrain"),
        ("pairs.csv", "name\timagenum1\timagenum2\n", "set"),
        ("xqlfw_pairs.txt", "10\t1\n", "set"),
    ],
)
@pytest.mark.parametrize("images", [".", "aligned_112"])
def test_lfws_and_xqlfws_lists(file, top, name, images):
    write_people(Path("set", images), NAMES, shots=3)
    Path("set", file).write_text(top + BY_NAME, encoding="utf-8")
    assert read("set") == read(f"set/{file}") == {name: EXPECTED}
    faces = index_faces(Path("set"))
    assert faces.names == list(NAMES)
    assert listed_pairs("set", faces)[name].folds.tolist() == [n // 2 for n in range(20)]


def test_pairs_txt_is_the_protocol_whatever_lies_beside_it():
    clean = read(write_lfw(Path("set")))
    Path("set/pairsDevTest.txt").write_text("1\nBirch\t1\t2\nBirch\t1\tDune\t2\n")
    assert read("set") == clean


def test_one_path_a_line_is_paired_by_its_folders(root):
    (root / "pair_hard.txt").write_text(by_path("{a}\n{b}"), encoding="utf-8")
    assert read(root) == read(root / "pair_hard.txt") == {"set": EXPECTED}
    (root / "pair_hard.txt").write_text(by_path("{a}\n{b}").partition("\n")[2], encoding="utf-8")
    with pytest.raises(BioveilError, match="39 paths"):
        read(root)


def test_a_pair_table_past_the_limit_is_named(monkeypatch):
    write_people(Path("set/group"), NAMES, shots=3)
    Path("set/trials.csv").write_text(by_path("group/{a},group/{b},{same}"), encoding="utf-8")
    assert read("set") == {"set": EXPECTED}
    monkeypatch.setattr(lists, "MAX_BYTES", 100)
    with pytest.raises(BioveilError, match=r"trials\.csv is over .* the limit"):
        read("set")


def test_rfw_keeps_its_lists_apart_from_its_images():
    for group in "African", "Asian":
        write_people(Path("rfw/test/data", group), NAMES, shots=3)
        Path("rfw/test/txts", group).mkdir(parents=True)
        Path(f"rfw/test/txts/{group}/{group}_pairs.txt").write_text(BY_NAME, encoding="utf-8")
    assert read("rfw") == {"set-african": EXPECTED, "set-asian": EXPECTED}
    assert index_faces(Path("rfw")).names == list(NAMES)  # each is filed under both groups
    for path in "data/Asian", "txts/Asian/Asian_pairs.txt":
        assert read(f"rfw/test/{path}") == {"set": EXPECTED}
    assert [each["pairs"] for each in check(Path("rfw"))["sets"]] == [20, 20]


def test_the_ann_layout_is_a_benchmark_a_list_and_names_no_people():
    for seed, name in enumerate(["agedb_30", "calfw"]):
        images = [f"{name}_112x112/{n}.bmp" for n in range(40)]
        for n, image in enumerate(images):
            write_image(Path("val", image), [seed, n])
        lines = (f"{n % 2} {images[2 * n]} {images[2 * n + 1]}\n" for n in range(20))
        Path(f"val/{name}_ann.txt").write_text("".join(lines))
    expected = [(str(2 * n), str(2 * n + 1), n % 2 == 1) for n in range(20)]
    assert read("val") == {"set-agedb_30": expected, "set-calfw": expected}
    assert read("val/calfw_ann.txt") == read("val/calfw_112x112") == {"set": expected}
    sets = check(Path("val"))["sets"]
    assert [(each["identities"], each["images"], each["pairs"]) for each in sets] == [
        (None, 40, 20)
    ] * 2
    with pytest.raises(BioveilError, match="can only be a benchmark"):
        FaceDataModule(".", "val").describe()
    Path("val/calfw_112x112/7.bmp").unlink()
    with pytest.raises(BioveilError, match=r"calfw_ann.txt, line 4.*no image"):
        read("val")


def test_a_lists_own_folds_are_kept(root):
    lines = (f"{n // 10 + 1},{line}" for n, line in enumerate(by_path("{a},{b},{same}").split()))
    (root / "pairs.csv").write_text("\n".join(["fold,p1,p2,label", *lines]), encoding="utf-8")
    assert listed_pairs("set", index_faces(root))["set"].folds.tolist() == [0] * 10 + [1] * 10


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Ash and Birch\nAsh and Ash\n", "no pair list that bioveil knows"),
        (by_path("{a} {b}"), "two paths and a label"),
        (by_path(words=(1, 0)), "should show two people"),
        ("a,b,different\n" + by_path("{a},{b},{same}"), "its 1 may mean two people"),
        (by_path() + "Ash/Ash_0001.png 1\n", "line 21"),
        (by_path("{same} {a} {b}").replace("\n0", "\n#REF!", 2), "two paths and a label"),
        ("11\n" + BY_NAME, "promises 22"),
        (BY_NAME.partition("\n")[2], "10 even folds"),
    ],
    ids=["prose", "no label", "flipped", "negated", "cut", "error", "count", "no header"],
)
def test_a_list_that_is_not_understood_is_never_replaced_by_drawn_pairs(root, text, message):
    (root / "my_pairs.txt").write_text(text, encoding="utf-8")
    assert len(index_faces(root)) == 15  # which is all that training needs
    with pytest.raises(BioveilError, match=message):
        read(root)


def test_pairs_are_not_drawn_beside_a_workbook_of_pairs(root):
    (root / "pairs.xlsx").write_text("1 with 2")
    with pytest.raises(BioveilError, match=r"pairs\.xlsx cannot be read"):
        read(root)
