import numpy as np
import pytest
import torch
from fakes import write_cfp, write_image, write_lfw, write_people
from PIL import Image

from bioveil.datamodules import FaceDataModule
from bioveil.datamodules.formats.image_set import FaceDataset
from bioveil.datamodules.formats.pair_lists import listed_pairs
from bioveil.datamodules.layouts import index_faces
from bioveil.errors import BioveilError

RESAVED = {
    "crlf and byte-order mark": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "spaces": lambda text: text.replace("\t", "  ").replace(",", " "),
    "semicolons": lambda text: text.replace("\t", ";").replace(",", ";").replace("\n", ";;\n"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n,,\n \n"),
    "title": lambda text: "Pairs for December 2026\n\n" + text,
    "upper case": str.upper,
    "backslashes": lambda text: text.replace("/", "\\"),
}


def trials(root):
    faces = index_faces(root)
    return {
        name: [
            (faces.file(a), faces.file(b), mated, fold)
            for (a, b), mated, fold in zip(*(column.tolist() for column in pairs), strict=True)
        ]
        for name, pairs in listed_pairs("set", faces).items()
    }


def test_identity_folders_are_in_natural_order_without_litter(tmp_path):
    for file in "s10/1.pgm", "s2/10.PNG", "s2/2.JPG", "s2/._2.JPG", "é 中/a b.bmp", ".trash/1.png":
        write_image(tmp_path / file, 0, "L")
    (tmp_path / "s2/Thumbs.db").touch()
    (tmp_path / "empty").mkdir()
    faces = index_faces(tmp_path)
    assert faces.files() == ["s2/2.JPG", "s2/10.PNG", "s10/1.pgm", "é 中/a b.bmp"]
    assert faces.labels.tolist() == [0, 0, 1, 2]


def test_a_folder_at_the_wrong_depth_is_refused(tmp_path):
    write_people(tmp_path / "train", ["a", "b"])
    with pytest.raises(BioveilError, match="subfolders"):
        index_faces(tmp_path)
    with pytest.raises(BioveilError, match="no faces"):
        index_faces(tmp_path / "train/a")


def test_workers_get_upright_uint8_rgb(tmp_path):
    ramp, exif = np.tile(np.arange(0, 256, 32, dtype=np.uint8), (8, 1)), Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "p").mkdir()
    Image.fromarray(ramp).save(tmp_path / "p/grey.png")
    Image.fromarray(ramp.astype(np.uint16) * 257).save(tmp_path / "p/deep.png")
    Image.fromarray(np.rot90(ramp)).save(tmp_path / "p/turned.png", exif=exif)
    Image.fromarray(ramp).convert("RGBA").save(tmp_path / "p/alpha.png")
    samples = [FaceDataset(index_faces(tmp_path), 8)[index] for index in range(4)]
    for sample in samples:
        torch.testing.assert_close(sample["image"], torch.tensor(ramp).expand(3, 8, 8))
    assert len({sample["seed"] for sample in samples}) == 1


def test_lfw_pairs(tmp_path):
    found = trials(write_lfw(tmp_path))["set"]
    assert found[1] == ("Birch/Birch_0002.png", "Birch/Birch_0004.png", True, 0)
    assert found[6] == ("Dune/Dune_0002.png", "Amber_Ash/Amber_Ash_0004.png", False, 1)
    assert len(found) == 8


def test_cfp_pairs(tmp_path):
    found, folder = trials(write_cfp(tmp_path)), "Data/Images"
    assert found["set-fp"][3] == (
        f"{folder}/002/frontal/01.jpg",
        f"{folder}/003/profile/01.jpg",
        False,
        1,
    )
    assert found["set-ff"][18] == (
        f"{folder}/010/frontal/01.jpg",
        f"{folder}/010/frontal/02.jpg",
        True,
        9,
    )
    assert index_faces(tmp_path).names[1] == "Beech Grove"


@pytest.mark.parametrize("write", [write_lfw, write_cfp])
@pytest.mark.parametrize("change", RESAVED)
def test_a_resaved_list_gives_the_same_pairs(tmp_path, write, change):
    clean = trials(write(tmp_path))
    for path in [*tmp_path.glob("pairs.txt"), *tmp_path.glob("Protocol/**/*.txt")]:
        path.write_bytes(RESAVED[change](path.read_text()).encode())
    assert trials(tmp_path) == clean


@pytest.mark.parametrize(
    ("write", "file", "old", "new", "message"),
    [
        (write_lfw, "pairs.txt", "Birch\t3\tCedar\t2\n", "", "promises 8"),
        (write_lfw, "pairs.txt", "2\t2\n", "", "must start"),
        (write_lfw, "pairs.txt", "Birch\t2\t4", "Birch\t2\t9", "line 3.*no image"),
        (write_lfw, "pairs.txt", "Birch\t2\t4", "Birch\t2\tx", "line 3.*expected"),
        (write_lfw, "pairs.txt", "Birch\t2\t4", "Birch\t2\tDune\t4", "equally many"),
        (write_lfw, "pairs.txt", "Cedar\t1\tDune", "Dune\t2\tDune", "two people"),
        (write_cfp, "Protocol/Split/FP/01/same.txt", "1,2", "1,3", "one person"),
        (write_cfp, "Protocol/Split/FP/01/same.txt", "1,2", "1,99", "no image of that number"),
        (write_cfp, "Protocol/Split/FP/01/same.txt", "1,2", "", "is empty"),
        (write_cfp, "Protocol/Split/FP/01/same.txt", "1,2", "1,2\n2,2", "equally many"),
        (write_cfp, "Data/list_name.txt", "Alder", "Names\nAlder", "no title"),
    ],
)
def test_a_damaged_list_is_an_error(tmp_path, write, file, old, new, message):
    path = write(tmp_path) / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(BioveilError, match=message):
        trials(tmp_path)


def test_a_list_that_powershell_wrote_gives_the_same_pairs(tmp_path):
    clean, path = trials(write_lfw(tmp_path)), tmp_path / "pairs.txt"
    path.write_text(path.read_text(), encoding="utf-16")
    assert trials(tmp_path) == clean


def test_whole_photos_are_refused_with_the_command_that_aligns_them(benchmarks):
    photos = benchmarks("lfw_unaligned")
    with pytest.raises(BioveilError, match=f"`bioveil prepare faces {photos} "):
        FaceDataModule(benchmarks={"t": str(photos)}).evaluation_sets("predict")
    with pytest.raises(BioveilError, match="holds whole photos"):
        FaceDataModule(train=str(photos)).describe()


@pytest.mark.parametrize(("name", "sizes"), [("lfw", [6000]), ("cfp", [7000, 7000])])
def test_the_real_protocols_load(benchmarks, name, sizes):
    found = trials(benchmarks(name)).values()
    assert [len(pairs) for pairs in found] == sizes
    assert all(2 * sum(mated for _, _, mated, _ in pairs) == len(pairs) for pairs in found)
