"""However a list is laid out and typed, it gives its set or a refusal, and never another set."""

import csv
import io
import os
import unicodedata
from pathlib import Path

import pytest
from fakes import write_image, write_people
from formats import RED_HEIC
from hypothesis import given, settings
from hypothesis import strategies as st

from bioveil.datamodules.formats.image_lists import read_entries
from bioveil.datamodules.identities import read_names, without_listed
from bioveil.datamodules.layouts import index_faces
from bioveil.errors import BioveilError

NAMES = "#1", "Ash_Grove", "Birch Hill", "Cèdre", "Elm, Old", "Fir_Ridge"
SHOTS = [(f"{name}/{shot}.png", n, name) for n, name in enumerate(NAMES) for shot in (1, 2, 3)]
LAYOUTS = {
    "plain": (None, lambda i, path, n, name: [path, name]),
    "numbered": (None, lambda i, path, n, name: [path, n]),
    "label first": (None, lambda i, path, n, name: [name, path]),
    "sites": (None, lambda i, path, n, name: [path, name, f"site{i % 2}"]),
    "im2rec": (None, lambda i, path, n, name: [i, f"{n}.000000", path]),
    "savetxt": (None, lambda i, path, n, name: [path, f"{n:.18e}"]),
    "insightface": (None, lambda i, path, n, name: [1, path, n]),
    "with a box": (None, lambda i, path, n, name: [1, path, n, 3, 4, 50, 60]),
    "pandas": (["", "path", "label"], lambda i, path, n, name: [i, path, name]),
    "note": (["Path", "Label", "note"], lambda i, path, n, name: [path, name, "seen\ntwice"]),
    "blank site": (["path", "id", "site"], lambda i, path, n, name: [path, n, "north" * (i % 2)]),
    "reordered": (["sex", "Name", "File name"], lambda i, path, n, name: ["mf"[n % 2], name, path]),
    "other words": (["picture", "who"], lambda i, path, n, name: [path, name]),
}
AMBIGUOUS = {
    "unknown header": (["picture", "sex", "who"], lambda i, p, n, name: [p, "mf"[n % 2], name]),
    "no identity": (["picture", "sex"], lambda i, path, n, name: [path, "mf"[n % 2]]),
    "surname": (None, lambda i, path, n, name: [path, ["Green", "Brown"][n % 2], name]),
    "one first word": (None, lambda i, path, n, name: [path, "Old", name]),
    "coded sex": (None, lambda i, path, n, name: [path, n % 2, n]),
    "flag alone": (None, lambda i, path, n, name: [1, path]),
    "site first": (None, lambda i, path, n, name: [f"site{i % 2}", name, path]),
}
SPELLINGS = {
    "as stored": str,
    "upper case": str.upper,
    "backslashes": lambda path: ".\\" + path.replace("/", "\\"),
    "decomposed": lambda path: unicodedata.normalize("NFD", path),
    "absolute": lambda path: str(Path("set", path).absolute()),
    "another machine": lambda path: "C:\\Users\\me\\Set\\" + path.replace("/", "\\"),
}
savings = st.fixed_dictionaries(
    {
        "separator": st.sampled_from(",;\t| "),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        "end": st.sampled_from(["\n", "\r\n", "\r"]),
        "title": st.sampled_from(["", "\ufeff", "# exported; by us\n", "Faces of the lab\n\n"]),
        "gaps": st.booleans(),
    }
)


def save(path, rows, separator=",", quoting=csv.QUOTE_MINIMAL, end="\n", title="", gaps=False):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator="\n")
    for row in rows:
        writer.writerows([row, [""] * len(row)] if gaps else [row])
    Path(path).write_bytes((title + text.getvalue()).replace("\n", end).encode())
    return Path(path)


def rows_of(layout, spell=str, shots=SHOTS):
    header, line = layout
    return [header] * bool(header) + [
        line(i, spell(p), n, name) for i, (p, n, name) in enumerate(shots)
    ]


def people_of(faces):
    groups = {}
    for file, label in zip(faces.files(), faces.labels, strict=True):
        groups.setdefault(label, set()).add(os.path.relpath(faces.root / file, "set"))
    return sorted(map(sorted, groups.values()))


@pytest.fixture
def folder():
    for seed, (path, *_) in enumerate(SHOTS):
        write_image(Path("set", path), seed)
    return index_faces(Path("set"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_folders_set_and_fingerprint(folder, layout):
    faces = index_faces(save("set/list.lst", rows_of(LAYOUTS[layout]), "\t"))
    assert (faces.names, faces.fingerprint()) == (list(NAMES), folder.fingerprint())


@pytest.mark.parametrize("layout", AMBIGUOUS)
def test_a_layout_that_would_merge_people_is_refused_with_its_first_lines(folder, layout):
    with pytest.raises(BioveilError, match=r"(?s)candidates are.*--label-column.*line 2: \['"):
        index_faces(save("set/list.csv", rows_of(AMBIGUOUS[layout])))


@settings(max_examples=80)
@given(
    layout=st.sampled_from([*LAYOUTS, *AMBIGUOUS]),
    spelling=st.sampled_from([*SPELLINGS]),
    shots=st.permutations(SHOTS),
    saving=savings,
)
def test_any_layout_and_spelling_gives_the_set_or_a_refusal(
    folder, layout, spelling, shots, saving
):
    rows = rows_of((LAYOUTS | AMBIGUOUS)[layout], SPELLINGS[spelling], shots)
    try:
        found = people_of(index_faces(save("set/list.txt", rows, **saving)))
    except BioveilError:
        assert layout in AMBIGUOUS or saving["separator"] == " "
    else:
        assert found == people_of(folder)


@given(columns=st.permutations(["Class_ID", "Gender", "Name", "Samples"]), saving=savings)
def test_a_name_file_is_read_by_its_header(columns, saving):
    folders = [f"n{n:06}" for n in range(len(NAMES) - 1)]
    people = [
        {"Class_ID": code, "Gender": "mf"[n % 2], "Name": NAMES[n + 1], "Samples": 40 + n}
        for n, code in enumerate(folders)
    ]
    rows = [columns, *([person[column] for column in columns] for person in people)]
    assert read_names(save("meta.csv", rows, **saving), folders) == list(NAMES[1:])


@pytest.mark.parametrize(
    "text",
    [
        "n1 Ash Grove\nn2 Elm Field\n",
        "List by name\nn1 Ash Grove\nn2 Elm Field\n",
        "id,sex,name\nn0,f,Yew Marsh\nn1,m,Ash Grove\nn2,f,Elm Field\n",
        "id;name;surname\nn1;Ash;Grove\nn2;Elm;Field\n",
        "Ash Grove,n1\nElm Field,n2\n",
        "id,first name,last name\nn1,Ash,Grove\nn2,Elm,Field\n",
        "n0,Yew Marsh,12,f\nn1,Ash Grove,40,m\nn2,Elm Field,41,f\n",
    ],
)
def test_a_name_of_two_words_stays_whole(text):
    Path("names.txt").write_text(text)
    assert read_names(Path("names.txt"), ["n1", "n2"]) == ["Ash Grove", "Elm Field"]


@pytest.mark.parametrize("line", ["n{n},{sex},{name}", "n{n},{sex}", "n{n},{name}x, {name}"])
def test_a_name_file_that_may_hold_something_else_is_refused(line):
    lines = (line.format(n=n, sex="mf"[n % 2], name=name) for n, name in enumerate("abcdef"))
    Path("names.csv").write_text("\n".join(lines))
    with pytest.raises(BioveilError, match="Add a header"):
        read_names(Path("names.csv"), [f"n{n}" for n in range(6)])


@given(
    chosen=st.lists(st.sampled_from(NAMES), min_size=1, max_size=4, unique=True),
    reason=st.booleans(),
    saving=savings,
)
def test_an_exclusion_list_leaves_out_its_people(folder, chosen, reason, saving):
    rows = [["Name", "why"], *([name, "twin"] for name in chosen)]
    path = save("out.txt", [row[: 1 + reason] for row in rows], **saving)
    assert without_listed(folder, path).folders == [name for name in NAMES if name not in chosen]


def test_two_numbers_are_never_one_person():
    faces = index_faces(write_people(Path("set"), ["1", "2", "12"], shots=1))
    Path("out.txt").write_text("1, 2\n# 12\n")
    assert without_listed(faces, Path("out.txt")).folders == ["12"]


def test_a_name_that_blanks_split_is_joined_where_its_folder_says_so():
    write_people(Path("set"), ["Ash_Grove", "Ash_Old_Hill"], shots=1)
    lines = (
        f"{p.parent.name}/{p.name} {p.parent.name.replace('_', ' ')}"
        for p in Path().glob("set/*/*")
    )
    Path("set/list.txt").write_text("\n".join(lines))
    assert index_faces(Path("set/list.txt")).names == ["Ash Grove", "Ash Old Hill"]


def test_comments_and_repeats_are_left_out_and_a_missing_image_is_not(folder):
    rows = [[path, name] for path, _, name in SHOTS]
    rows[3][0], rows[6][0] = f"#{rows[3][0]}", "gone.png"
    faces = index_faces(save("set/list.csv", [*rows, rows[-1]]))
    assert len(faces) == 17
    assert [faces.file(n) for n in range(17) if not faces.is_readable(n)] == ["gone.png"]


# Five people, with two Anns and two Lees, in two rooms. Their files' names say nothing.
STAFF = [("Ann", "Lee"), ("Ann", "Roe"), ("Bo", "Lee"), ("Cy", "Poe"), ("Di", "Fay")]


def staff(header, line, shots=2, folder="all"):
    lines = [header] * bool(header)
    for n in range(5 * shots):
        who = n // shots
        fields = {"n": n, "who": who, "first": STAFF[who][0], "last": STAFF[who][1]}
        fields |= {"room": "ab"[who % 2], "shot": n % shots, "side": "LR"[n % 2]}
        file = f"{folder.format(**fields)}/{'qwertyuiopasdfghjklz'[n]}x.png"
        Path(file).parent.mkdir(exist_ok=True)
        Path(file).touch()
        lines.append(line.format(file=file, **fields))
    Path("staff.csv").write_text("\n".join(lines))
    return Path("staff.csv")


def count(path, **options):
    return len({entry.label for entry in read_entries(path, **options)})


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("photo,first_name,last_name", "{file},{first},{last}"),
        ("Surname,Name,Photo", "{last},{first},{file}"),
        ("img,Participant ID,age", "{file},{who},3{shot}"),
        ("id,path,label", "{n},{file},{who}"),
        ("path,label,name", "{file},{who},{first}"),
        ("path,name,lighting,md5", "{file},{first} {last},{shot},f{n}"),
        ("# path,label,kind", "{file},{who},{room}"),
        ("", "#{who},{file}"),
    ],
)
def test_plain_columns_give_the_people(header, line):
    assert count(staff(header, line)) == 5


@pytest.mark.parametrize(
    ("header", "line", "shots", "folder", "column"),
    [
        ("photo,pupil,class", "{file},p{who},{room}", 2, "{room}", "pupil"),
        ("photo,student_id,class", "{file},{who},{room}", 1, "{room}", "Student ID"),
        ("photo,name,nachname", "{file},{first},{last}", 2, "all", "name+nachname"),
        ("photo,name,badge", "{file},{first},B{who}", 1, "all", "badge"),
        ("photo,person,badge", "{file},{first},B{who}", 2, "all", "badge"),
        ("id,file,wer", "{n},{file},w{who}", 2, "all", "wer"),
        ("id,file,subject_id", "{n},{file},{who}", 2, "all", "other|subject_id"),
        ("file,label,person", "{file},{room},{who}", 2, "all", "person"),
        ("", "{file},{first},{last}", 2, "all", "2+3"),
        ("", "{file},{n},p{who}", 2, "all", 3),
        ("", "{file},{side},p{who}", 2, "all", 3),
    ],
)
def test_rival_columns_are_shown_and_the_option_chooses(header, line, shots, folder, column):
    path = staff(header, line, shots, folder)
    with pytest.raises(BioveilError, match=r"\(5 values\)|\(4 values\).*\(4 values\)") as refusal:
        read_entries(path)
    assert "--label-column" in str(refusal.value)
    assert count(path, label_column=column) == 5
    with pytest.raises(BioveilError, match="no column 'nmae'"):
        read_entries(path, label_column="nmae")


def test_folders_confirm_a_label_against_another_column():
    line = "{file},{who},{first}"
    assert count(staff("file,id,name", line, folder="p{who}")) == 5
    with pytest.raises(BioveilError, match=r"`id` \(5 values\), `name` \(4 values\)"):
        read_entries(staff("file,id,name", line))


@pytest.mark.parametrize(
    "lost", ["#REF!", "4.5E+12", "4,51E+15", "nan", "-1", "??", "Nguy?n", "3-Mar"]
)
@pytest.mark.parametrize("line", ["{file};{who}", "{who};{file}"])
def test_a_lost_value_is_no_label(lost, line):
    path = staff("", line)
    path.write_text(path.read_text().replace("3", lost))
    with pytest.raises(BioveilError, match=r"line [78]"):
        read_entries(path)


def test_a_lone_label_in_another_persons_folder_is_a_slip():
    path = staff("file,label", "{file},{first} {last}", shots=3, folder="p{who}")
    path.write_text(path.read_text().replace("Cy Poe", "Cy Peo", 1))
    with pytest.raises(BioveilError, match="'cy peo' and 'cy poe' may be one label"):
        read_entries(path)
    assert count(path, label_column="label") == 6


def test_a_palm_is_one_hand():
    path = staff("file,subject,hand", "{file},{who},{side}")
    with pytest.raises(BioveilError, match=r"left and right hands.*`hand`"):
        read_entries(path, clients=True)
    assert count(path, clients=True, label_column="subject+hand") == 10


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", ["Müller", "Núñez", "Søren"]),
        ("cp1251", ["Иван", "Ольга", "Пётр"]),
        ("gbk", ["张伟", "王芳", "李娜"]),
        ("utf-16", ["Zoë", "李"]),
        ("utf-8", ["李"] * 100),
    ],
)
def test_a_list_keeps_its_letters_in_any_usual_encoding(encoding, names):
    Path("0.png").touch()
    text = "".join(f"{n}.png;{name}\r\n" for n, name in enumerate(names))
    Path("list.csv").write_bytes(f"path;label\r\n{text}".encode(encoding))
    assert {entry.label for entry in read_entries(Path("list.csv"))} == set(names)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp949", ["김민이", "김민인", "김민익", "김민자", "김민종"]),
        ("cp866", ["Александр", "Александра"]),
        ("cp1250", ["Paweł", "Pawe3", "Šárka"]),
        ("mac_roman", ["René", "Renû"]),
    ],
)
def test_another_code_page_never_merges_two_people(encoding, names):
    Path("0.png").touch()
    text = "".join(f"{n}.png;{name}\r\n" for n, name in enumerate(names))
    Path("list.csv").write_bytes(f"path;label\r\n{text}".encode(encoding))
    try:
        assert count(Path("list.csv"), label_column="label") == len(names)
    except BioveilError as error:
        assert "Save it as UTF-8" in str(error)  # noqa: PT017


def test_an_open_quotation_mark_swallows_no_lines(folder):
    Path("set/list.csv").write_text('path,label,note\nCèdre/1.png,a,"odd\nCèdre/2.png,a,\n')
    with pytest.raises(BioveilError, match=r"line 2.*not closed"):
        read_entries(Path("set/list.csv"))


def test_a_path_that_could_mean_two_files_is_refused():
    for name in "ash.png", "Ash.png":
        write_image(Path(name), 0)
    if len(list(Path().glob("*.png"))) == 1:
        pytest.skip("this file system ignores letter case")
    assert read_entries(save("list.csv", [["Ash.png", "a"]]))[0].file == "Ash.png"
    with pytest.raises(BioveilError, match=r"could mean Ash\.png or ash\.png"):
        read_entries(save("list.csv", [["ASH.png", "a"]]))


def test_no_folder_is_listed_again_for_each_misspelt_or_missing_line(monkeypatch):
    Path("images").mkdir()
    for number in range(0, 400, 2):
        Path(f"images/{number}.jpg").touch()
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
    entries = read_entries(save("list.csv", [[f"IMAGES/{n}.JPG", n // 10] for n in range(400)]))
    assert sum(Path(entry.file).exists() for entry in entries) == 200
    assert listed == [Path(), Path("images")]


def test_heic_photos_are_read_and_other_files_counted():
    write_people(Path("set"), ["Ash", "Elm"], shots=1)
    Path("set/Ash/IMG_1.HEIC").write_bytes(RED_HEIC)
    for file in "Ash/clip.mov", "Elm/raw.cr2", "Elm/Thumbs.db", "README":
        Path("set", file).touch()
    with pytest.warns(UserWarning, match="2 files in set are left out, such as Ash/clip.mov"):
        faces = index_faces(Path("set"))
    assert faces.file(1) == "Ash/IMG_1.HEIC"
    assert faces.image(1).getpixel((9, 9)) == pytest.approx((200, 30, 60), abs=4)
