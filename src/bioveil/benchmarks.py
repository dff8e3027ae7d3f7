"""The data sets that bioveil knows by name, and where each lies in a data folder."""

from pathlib import Path
from typing import NamedTuple


class DataSet(NamedTuple):
    """A published data set, or one protocol of it.

    Attributes:
        title: How papers spell its name.
        use: `pairs` and `search` test faces in 1:1 and 1:N. `training` is for faces too.
        folder: Where it has another name than the set.
        bin: Likewise, of insightface's verification file.
    """

    title: str
    use: str
    folder: str | None = None
    bin: str | None = None


DATA_SETS = {
    "lfw": DataSet("LFW", "pairs"),
    "cfp-fp": DataSet("CFP-FP", "pairs", "cfp", "cfp_fp.bin"),
    "cfp-ff": DataSet("CFP-FF", "pairs", "cfp", "cfp_ff.bin"),
    "agedb": DataSet("AgeDB", "pairs", bin="agedb_30.bin"),
    "calfw": DataSet("CALFW", "pairs"),
    "cplfw": DataSet("CPLFW", "pairs"),
    "ms-celeb": DataSet("MS-Celeb", "search"),
    "vggface2": DataSet("VGGFace2", "training"),
    "xjtu-up": DataSet("XJTU-UP", "palms"),
    "tongji": DataSet("Tongji", "palms"),
    "mpd": DataSet("MPD", "palms"),
    "polyu-ms": DataSet("PolyU-MS", "palms"),
    "bsds500": DataSet("BSDS500", "edges"),
}
# What `evaluate` looks for. The folder of cfp-fp gives cfp-ff too.
VERIFICATION = "lfw", "cfp-fp", "agedb", "calfw", "cplfw"


def title(name: str) -> str:
    return DATA_SETS[name].title if name in DATA_SETS else name


def folder_of(name: str) -> str:
    return (DATA_SETS[name].folder if name in DATA_SETS else None) or name


def bin_of(name: str) -> str:
    return (DATA_SETS[name].bin if name in DATA_SETS else None) or f"{name}.bin"


def protocol_of(name: str) -> str:
    """In 1:1 verification a folder stands for its first protocol, as cfp does for cfp-fp."""
    return next((known for known in DATA_SETS if folder_of(known) == name), name)


def has_protocol(name: str) -> bool:
    """Whether the field knows the set's pairs, so that drawn ones must not take its name."""
    return name in DATA_SETS and DATA_SETS[name].use == "pairs"


def locate(root: Path, name: str, folder: str = "", file: str = "") -> dict[str, str]:
    """The set as an entry of --data.benchmarks, or nothing if `root` lacks it.

    A folder goes before a .bin, unless `name` ends in .bin. `folder` and `file` replace the usual.
    """
    wants_file = name.lower().endswith(".bin")
    name = name.lower().removesuffix(".bin")
    folder = folder or folder_of(name)
    places = [] if wants_file else [(folder, folder)]
    places += [(name, file or bin_of(name)), (name, f"{name}.bin")]
    present = {path.name.lower() for path in root.glob("*") if path.exists()}
    for key, place in places:
        if place.lower() in present or (root / place).exists():
            return {key: place}
    return {}
