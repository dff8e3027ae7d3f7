import os
import stat
import struct
from pathlib import Path

import pytest

from bioveil import files


@pytest.fixture(autouse=True)
def _permissive_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def modes(*paths):
    return [stat.S_IMODE(Path(path).stat().st_mode) & 0o777 for path in paths]


def test_new_files_and_folders_are_their_owners_alone():
    Path("open").mkdir(0o775)
    files.write_text(Path("open/a/b/names.txt"), "Ash")
    written = "open", "open/a", "open/a/b", "open/a/b/names.txt"
    assert modes(*written) == [0o775, 0o700, 0o700, 0o600]


def test_a_file_that_others_could_read_is_private_once_it_is_written_again():
    Path("names.txt").write_text("Ash")
    files.write_text(Path("names.txt"), "Birch")
    assert modes("names.txt") == [0o600]


@pytest.mark.parametrize(
    ("parent", "folder", "file"), [(0o2775, 0o770, 0o660), (0o2750, 0o750, 0o640)]
)
def test_a_groups_folder_passes_its_settings_on_but_not_to_others_or_to_secrets(
    parent, folder, file
):
    Path("lab").mkdir()
    Path("lab").chmod(parent)
    files.write_text(Path("lab/a/b/names.txt"), "Ash")
    with files.replacing(Path("lab/a/key"), secret=True) as key:
        key.write_text("0123")
    assert modes("lab/a/b", "lab/a/b/names.txt", "lab/a/key") == [folder, file, 0o600]


def test_a_default_acl_keeps_its_effect():
    # Linux's format: a version, then (tag, permissions, id) for owner, group, a named group, the
    # mask and others.
    entries = (1, 7, -1), (4, 0, -1), (8, 5, 4321), (16, 5, -1), (32, 0, -1)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    Path("lab").mkdir()
    try:
        for kind in "access", "default":
            os.setxattr("lab", f"system.posix_acl_{kind}", acl)
    except OSError:
        pytest.skip("this file system has no ACLs")
    files.write_text(Path("lab/a/names.txt"), "Ash")
    assert modes("lab/a", "lab/a/names.txt") == [0o750, 0o640]  # the group's bits are the mask


def test_what_a_library_writes_is_private_too():
    with files.private(Path("run")):
        Path("run/checkpoints").mkdir()
        Path("run/last.ckpt").touch()
    Path("later").touch()
    assert modes("run/checkpoints", "run/last.ckpt", "later") == [0o700, 0o600, 0o666]
