"""The data sets that bioveil knows by name, and where each lies in a data folder."""

from pathlib import Path
from typing import NamedTuple


class DataSet(NamedTuple):
    """`folder` and insightface's `bin` are given where they have another name than the set.

    A set that `has_pairs` has a published protocol, whose name drawn pairs must not take.
    """

    title: str
    has_pairs: bool = False
    folder: str = ""
    bin: str = ""


DATA_SETS = {
    "lfw": DataSet("LFW", True),
    "cfp-fp": DataSet("CFP-FP", True, "cfp", "cfp_fp.bin"),
    "cfp-ff": DataSet("CFP-FF", True, "cfp", "cfp_ff.bin"),
    "agedb": DataSet("AgeDB", True, bin="agedb_30.bin"),
    "calfw": DataSet("CALFW", True),
    "cplfw": DataSet("CPLFW", True),
    "ms-celeb": DataSet("MS-Celeb"),
    "vggface2": DataSet("VGGFace2"),
    "xjtu-up": DataSet("XJTU-UP"),
    "tongji": DataSet("Tongji"),
    "mpd": DataSet("MPD"),
    "polyu-ms": DataSet("PolyU-MS"),
    "bsds500": DataSet("BSDS500"),
}
# What `evaluate` looks for. The folder of cfp-fp gives cfp-ff too.
VERIFICATION = "lfw", "cfp-fp", "agedb", "calfw", "cplfw"


def known(name: str) -> DataSet:
    return DATA_SETS.get(name, DataSet(name))


def folder_of(name: str) -> str:
    return known(name).folder or name


def protocol_of(name: str) -> str:
    """In 1:1 verification a folder stands for its first protocol, as cfp does for cfp-fp."""
    return next((protocol for protocol in DATA_SETS if folder_of(protocol) == name), name)


def locate(root: Path, typed: str) -> dict[str, str]:
    """The set as an entry of --data.benchmarks, or nothing. A folder goes before a .bin."""
    name = typed.lower().removesuffix(".bin")
    places = [(name, known(name).bin or f"{name}.bin"), (name, f"{name}.bin")]
    if name == typed.lower():
        places.insert(0, (folder_of(name), folder_of(name)))
    present = {path.name.lower() for path in root.glob("*") if path.exists()}
    for key, place in places:
        if place.lower() in present or (root / place).exists():
            return {key: place}
    return {}
