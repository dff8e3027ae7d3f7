"""Read palm, device, session and shot from the file names of each palm data set.

A class is a palm, not a person. Names match in any letter case, below any further folders.
"""

import re
import shlex
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from bioveil.datamodules.formats.image_lists import read_entries
from bioveil.datamodules.formats.images import list_folder, list_tree, natural, read_image
from bioveil.datamodules.formats.lists import is_list
from bioveil.datamodules.formats.paths import find, folded
from bioveil.errors import BioveilError
from bioveil.hands import are_whole_hands
from bioveil.metrics.protocols import evenly

Layout = Literal["xjtu-up", "mpd", "polyu-ms", "casia-ms", "tongji", "iitd", "folders"]


class Shot(NamedTuple):
    """One photograph. `session` is 0 in a set that has none, and `number` orders its shots."""

    palm: str
    client: str
    session: int
    number: str
    file: str = ""
    conditions: tuple[tuple[str, str], ...] = ()  # such as (("device", "iPhone"), ("light", …))


_PHONES = {"iphone": "IP", "huawei": "HW", "lg": "LG", "mi8": "MI", "samsung": "SS"}
_BANDS = {"b": "Blue", "g": "Green", "r": "Red", "n": "NIR", "i": "NIR"}


def _palm(subject: str, hand: str) -> str:
    """Subject first, so that a person's two palms sort together."""
    return f"{int(subject):03}_{hand[0].upper()}"


def _xjtu(phone: str, light: str, hand: str, subject: str, shot: str) -> Shot:
    device = _PHONES[phone.lower()]
    conditions = ("device", device), ("light", light.lower())
    return Shot(_palm(subject, hand), device + light[0].upper(), 0, shot, conditions=conditions)


def _mpd(subject: str, session: str, phone: str, hand: str, shot: str) -> Shot:
    client = "HW" if phone.lower() == "h" else "XM"
    return Shot(_palm(subject, hand), client, int(session), shot, conditions=(("device", client),))


def _polyu(band: str, palm: str, session: str, shot: str) -> Shot:
    client = _BANDS[band[0].lower()]
    return Shot(f"{int(palm):03}", client, int(session), shot, conditions=(("light", client),))


def _casia(subject: str, hand: str, band: str, shot: str) -> Shot:
    client, session = band.upper(), 1 if int(shot) <= 3 else 2
    return Shot(_palm(subject, hand), client, session, shot, conditions=(("light", client),))


def _tongji(session: str, number: str) -> Shot:
    return Shot(f"{(int(number) - 1) // 10 + 1:03}", "Tongji", int(session), number)


def _iitd(hand: str, subject: str, shot: str) -> Shot:
    return Shot(_palm(subject, hand), "IITD", 0, shot)


def _folders(client: str, palm: str, session: str | None, shot: str) -> Shot:
    return Shot(palm, client, int(session or 0), shot, conditions=(("device", client),))


class _Names(NamedTuple):
    example: str
    pattern: str  # of the path without its extension
    read: Callable[..., Shot]


_ABOVE = "(?:.*/)?"
_SESSION = r"session[ _-]?(\d+)"
_LAYOUTS: dict[Layout, _Names] = {
    "xjtu-up": _Names(
        "iPhone/Flash/L_001/IMG_0001.JPG",
        rf"{_ABOVE}({'|'.join(_PHONES)})/(flash|nature)/([lr])_(\d+)/([^/]+)",
        _xjtu,
    ),
    "mpd": _Names("001_1_h_l_01.jpg", rf"{_ABOVE}(\d+)_(\d)_([hm])_([lr])_(\d+)(?:_roi)?", _mpd),
    "polyu-ms": _Names(
        "Blue/0001/1_01_s.jpg",
        rf"{_ABOVE}(?:multispectral_)?(blue|green|red|nir|[bgri])/(\d+)/(\d)_(\d+)(?:_s)?",
        _polyu,
    ),
    "casia-ms": _Names(
        "001_l_460_01.jpg", rf"{_ABOVE}(\d+)_([lr])_(460|630|700|850|940|wht)_(\d+)", _casia
    ),
    "tongji": _Names("session1/00001.bmp", rf"{_ABOVE}session(\d)/(\d+)", _tongji),
    "iitd": _Names("Segmented/Left/001_1.bmp", rf"{_ABOVE}(left|right)/(\d+)_(\d+)", _iitd),
    "folders": _Names(
        "client/palm/image.jpg", rf"([^/]+)/([^/]+)/(?:{_SESSION}/)?([^/]+)", _folders
    ),
}
# These sets ship whole hands beside the folder of their ROIs.
_ROI_FOLDERS = {"iitd": "Segmented", "tongji": "ROI"}
_SAMPLED_FOLDERS, _SAMPLED_IMAGES = 20, 6
# Words that tell two palms of one person apart, or a palm from the back of its hand.
_OPPOSITES = {
    "left and right hands": (r"l|lh|left", r"r|rh|right"),
    "palms and backs of hands": (r"palmar|palm|front", r"dorsal|dorsum|back"),
}


def read_shots(source: Path, layout: Layout) -> tuple[Path, list[Shot]]:
    """A list or a folder -> the folder that the files are relative to, and the shots in order."""
    if is_list(source):
        return source.parent, _listed(source)
    if not source.is_dir():
        raise BioveilError(f"--data.folder names {source}, which is not a folder. Unpack it.")
    folder = _rois(source, layout)
    return folder, parse(layout, list_tree(folder), folder)


def require_rois(folder: Path, shots: list[Shot]) -> None:
    """Refuse photographs of whole hands, which would be shrunk and scored by their outlines."""
    for client in dict.fromkeys(shot.client for shot in shots):
        files = [shot.file for shot in shots if shot.client == client]
        images = []
        for place in evenly(len(files), _SAMPLED_IMAGES).tolist():
            with suppress(BioveilError):  # whoever needs a damaged image reports it
                images.append(read_image(folder / files[place]))
        if are_whole_hands(images):
            raise BioveilError(
                f"{folder} has photographs of whole hands, such as {files[0]}. Cut their ROIs "
                f"with `bioveil prepare palms {shlex.quote(str(folder))} ROIS`, and name that "
                "folder, or the list in it, in --data.folder."
            )


def layout_of_tree(folder: Path) -> Layout | None:
    """The layout that the names below `folder` prove.

    Without folders for sessions, `folders` proves nothing: faces are filed in the same way.
    """
    for layout in sorted(_LAYOUTS, key=lambda name: name == "tongji"):
        examples = _examples(_rois(folder, layout))
        matches = [_match(layout, file) for file in examples]
        if not matches or not all(matches):
            continue
        if layout == "folders" and not all(match and match[3] for match in matches):
            continue
        if layout == "tongji":
            # It has one set of sessions, where a tree of folders has one for each palm.
            files = list_tree(_rois(folder, layout))
            if len({PurePosixPath(file).parent.parent for file in files}) > 1:
                continue
        return layout
    return None


def _rois(folder: Path, layout: Layout) -> Path:
    if layout in _ROI_FOLDERS:
        return find(folder, _ROI_FOLDERS[layout]) or folder
    return folder


def _examples(folder: Path) -> list[str]:
    """An image from below each of a few subfolders, or else one of the folder's own."""
    images, folders = list_folder(folder)
    sampled = folders[:: max(1, len(folders) // _SAMPLED_FOLDERS)]
    examples = [f"{name}/{image}" for name in sampled for image in _first_image(folder / name)]
    return examples or images[:1]


def _first_image(folder: Path, depth: int = 6) -> list[str]:
    images, folders = list_folder(folder)
    if images or not depth:
        return images[:1]
    for name in folders[:5]:
        for image in _first_image(folder / name, depth - 1):
            return [f"{name}/{image}"]
    return []


def _match(layout: Layout, file: str) -> re.Match[str] | None:
    stem = str(PurePosixPath(file).with_suffix(""))
    return re.fullmatch(_LAYOUTS[layout].pattern, stem, re.IGNORECASE)


def layout_of(file: str) -> str | None:
    """The published set that names its files so."""
    return next((name for name in _LAYOUTS if name != "folders" and _match(name, file)), None)


def _listed(path: Path) -> list[Shot]:
    """From a list of `path,label[,client]`."""
    shots = []
    for entry in read_entries(path, clients=True):
        client = entry.client or "all"
        conditions = (("device", client),)
        shots.append(Shot(entry.label, client, entry.session, entry.file, entry.file, conditions))
    _require_one_palm_a_label(shots, path)
    return _ordered(shots)


def _require_one_palm_a_label(shots: Iterable[Shot], where: object) -> None:
    """Refuse a label that is a person, if the names of its files say which hand each shows."""
    names: dict[tuple[str, str], set[str]] = defaultdict(set)
    for shot in shots:
        names[shot.palm, shot.client].add(shot.number)
    for (palm, _), files in names.items():
        for what, words in _OPPOSITES.items():
            first, second = ({file for file in files if _says(file, word)} for word in words)
            if first - second and second - first and first | second == files:
                raise BioveilError(
                    f"In {where}, the label {palm} holds {what}, such as {min(first - second)} "
                    f"and {min(second - first)}. A class is one palm: give each hand a label or "
                    "a folder of its own, and leave out the backs of hands."
                )


def _says(text: str, word: str) -> bool:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", text)
    pattern = rf"(?<![^\W_])\d*({word})(hand|palm)?\d*(?![^\W_])"
    return re.search(pattern, spaced, re.IGNORECASE) is not None


def localised(shots: Iterable[Shot]) -> list[Shot]:
    """Each client's palms apart. The label comes first, so that the clients' palms alternate."""
    return _ordered(shot._replace(palm=f"{shot.palm}@{shot.client}") for shot in shots)


def chosen(shots: list[Shot], clients: list[str] | None, palms: int | None) -> list[Shot]:
    """Those of the named clients, and of their first so many palms. None stands for all."""
    if clients is not None:
        present = {shot.client.casefold(): shot.client for shot in shots}
        wanted = {client.casefold() for client in clients}
        if not wanted or wanted - set(present):
            raise BioveilError(
                f"--data.clients names {clients}, and the set has "
                f"{', '.join(sorted(present.values()))}."
            )
        shots = [shot for shot in shots if shot.client.casefold() in wanted]
    names = list(dict.fromkeys(shot.palm for shot in shots))
    if palms is not None and palms > len(names):
        raise BioveilError(f"--data.palms is {palms}, and the set has {len(names)}.")
    kept = set(names[:palms])
    return [shot for shot in shots if shot.palm in kept]


def census(shots: list[Shot], published: bool) -> tuple[dict[str, int], list[str]]:
    """The counts of palms, images and clients, and remarks on the palms that clients share."""
    homes = Counter(palm for palm, _ in {(shot.palm, shot.client) for shot in shots})
    clients = {shot.client for shot in shots}
    shared = sum(count > 1 for count in homes.values())
    remarks = [f"The clients share {shared:,} palms."] if len(clients) > 1 else []
    if shared and not published:  # those sets do photograph each palm with every device
        remarks.append("If each client numbers its own palms, set --data.local_labels true.")
    return {"palms": len(homes), "images": len(shots), "clients": len(clients)}, remarks


def _ordered(shots: Iterable[Shot]) -> list[Shot]:
    return sorted(shots, key=lambda s: (natural(s.palm), s.session, natural(s.number), s.client))


def parse(layout: Layout, files: Iterable[str], where: object = "The folder") -> list[Shot]:
    """The shots among relative paths, by palm, session, number and client."""
    example, _, read = _LAYOUTS[layout]
    shots: dict[tuple[object, ...], Shot] = {}
    strangers = []
    spellings: dict[str, str] = {}
    for file in files:
        match = _match(layout, file)
        if not match:
            strangers.append(file)
            continue
        shot = read(*match.groups())._replace(file=file)
        # Clients that spell a palm's folder in another letter case mean the same palm.
        shot = shot._replace(palm=spellings.setdefault(folded(shot.palm), shot.palm))
        if re.fullmatch(_SESSION, shot.palm, re.IGNORECASE):
            raise BioveilError(f"{where} has {file}, with no client's folder above the palm's.")
        number = re.sub("[ _-]?roi", "", shot.number.casefold())
        key = shot.palm, shot.client, shot.session, *natural(number)
        if key in shots:
            raise BioveilError(
                f"{where} holds one shot twice, as {shots[key].file} and {file}: it could be both "
                "trained and tested on. Keep one, or name the folder of ROIs in --data.folder."
            )
        shots[key] = shot
    if not shots:
        others = f"such as {strangers[0]}" if strangers else "at all"
        raise BioveilError(
            f"{where} has no images named as in {layout} ({example}), and {len(strangers)} others "
            f"{others}. Check --data.layout and --data.folder."
        )
    if strangers:
        warnings.warn(
            f"{len(strangers)} images of {where} are not named as in {layout} ({example}) and are "
            f"left out, such as {strangers[0]}.",
            stacklevel=2,
        )
    if layout == "folders":
        _require_one_palm_a_label(shots.values(), where)
    return _ordered(shots.values())
