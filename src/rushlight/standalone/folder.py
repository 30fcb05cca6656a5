"""Writes a build's files, over nothing but the untouched files of an earlier build."""

import re
import zlib
from pathlib import Path

from rushlight.errors import FileError
from rushlight.formats.files import reporting, write_together
from rushlight.standalone.interface import STATUS_TEXT, Status
from rushlight.standalone.library import Files
from rushlight.standalone.tools import MARK

_BINARY = (".a", ".so", ".dylib", ".wasm")
_IN_EVERY_BINARY = STATUS_TEXT[Status.NOT_READY].encode()
_MARKED = re.compile(MARK.encode() + rb"(?: \(([0-9a-f]{8})\))?")


def write(folder: Path, files: Files) -> list[Path]:
    paths = {folder / name: contents for name, contents in files.items()}
    with reporting("write to", folder):
        folder.mkdir(parents=True, exist_ok=True)
        for path in filter(Path.is_file, paths):
            _require_replaceable(path)
    sealed = {p: data if p.suffix in _BINARY else _sealed(data) for p, data in paths.items()}
    write_together(dict(sealed.items()), sync=False)
    return list(paths)


def _checksum(text: bytes) -> bytes:
    """Without white space, which Git and editors change unasked."""
    return b"%08x" % zlib.crc32(b"".join(_MARKED.sub(b"", text, count=1).split()))


def _sealed(text: bytes) -> bytes:
    return _MARKED.sub(b"%s (%s)" % (MARK.encode(), _checksum(text)), text, count=1)


def _require_replaceable(path: Path) -> None:
    contents, is_binary = path.read_bytes(), path.suffix in _BINARY
    mark = None if is_binary else _MARKED.search(contents)
    if not (_IN_EVERY_BINARY in contents if is_binary else mark):
        cause = "is not from an earlier build"
    elif mark and mark[1] not in (None, _checksum(contents)):
        cause = "has been edited since it was built"
    else:
        return
    raise FileError(
        f"{path} {cause}, so it is not replaced: move it away, or choose another folder or name"
    )
