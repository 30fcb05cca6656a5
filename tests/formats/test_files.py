import errno
import os
import subprocess
import sys

import pytest

from rushlight.errors import FileError
from rushlight.formats import Cord
from rushlight.formats.files import map_file, write_atomically, write_together


def test_a_mapping_is_read_only_and_outlives_replacement(tmp_path):
    path = tmp_path / ("long" * 60 + ".pte")
    write_atomically(path, Cord(b"first"))
    view = map_file(path)
    write_atomically(str(path), b"2nd")
    assert view.readonly and (view, map_file(path)) == (b"first", b"2nd")
    assert list(tmp_path.iterdir()) == [path]


def test_unreadable_paths_are_named(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    causes = {"missing": "No such", "empty": "empty", "folder": "folder", "pipe": "not a regular"}
    for name, cause in causes.items():
        with pytest.raises(FileError, match=f"cannot read .*{name}: .*{cause}"):
            map_file(tmp_path / name)


def test_unwritable_paths_are_named(tmp_path):
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    for name, cause in {"no/file": "No such", "folder": "folder", "pipe": "not a regular"}.items():
        with pytest.raises(FileError, match=f"cannot write .*{name}: .*{cause}"):
            write_atomically(tmp_path / name, b"data")
    assert sorted(os.listdir(tmp_path)) == ["folder", "pipe"]


def test_new_files_follow_the_umask_and_old_ones_keep_their_mode(tmp_path):
    path, umask = tmp_path / "model.pte", os.umask(0o027)
    try:
        write_atomically(path, b"new")
        assert path.stat().st_mode & 0o777 == 0o640
        path.chmod(0o600)
        write_atomically(path, b"again")
        assert path.stat().st_mode & 0o777 == 0o600
    finally:
        os.umask(umask)


def test_a_symbolic_link_is_followed(tmp_path):
    (tmp_path / "link").symlink_to("target")
    write_atomically(tmp_path / "link", b"data")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "target").read_bytes() == b"data"


@pytest.mark.parametrize(
    ("failure", "reported"),
    [(OSError(errno.ENOSPC, "No space left"), FileError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch, failure, reported):
    def fail(_):
        raise failure

    path = tmp_path / "model.pte"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(reported):
        write_atomically(path, b"new")
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_files_written_together_fail_together(tmp_path):
    program = tmp_path / "model.pte"
    program.write_bytes(b"old")
    with pytest.raises(FileError, match=r"model\.ptd"):
        write_together({program: b"new", tmp_path / "no/model.ptd": b"weights"})
    assert program.read_bytes() == b"old" and list(tmp_path.iterdir()) == [program]


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("files", {"rushlight.formats.schema", "flatbuffers"}), ("pte", {"torch", "flatbuffers"})],
)
def test_imports_stay_light(module, unwanted):
    script = f"import sys, rushlight.formats.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not unwanted.intersection(loaded)
