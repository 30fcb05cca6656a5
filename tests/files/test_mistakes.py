"""The wrong file is named for what it is. Those of other libraries are written by them."""

import gzip
import io
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import rushlight
from rushlight.errors import FileError, FormatError

STORED = Path(__file__).with_name("stored")
PROGRAM, DATA = ((STORED / f"external.{kind}").read_bytes() for kind in ("pte", "ptd"))
LAYER, X = torch.nn.Linear(2, 2), torch.ones(1, 2)


def saved(save, value, **options):
    save(value, file := io.BytesIO(), **options)
    return file.getvalue()


MISTAKES = {
    "a Git LFS pointer.*git lfs pull": lambda: (
        b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
    ),
    "a web page.*download it again": lambda: b"<!DOCTYPE html>\n<html><title>404</title></html>",
    "a web page": lambda: "\ufeff\r\n<HTML><body>Zugriff verweigert für Sie".encode(),
    "text, such as a server's error": lambda: b'{"error": "Invalid username or password."}',
    "text": lambda: b"404: Not Found\n",
    "empty": lambda: b"",
    "blank at its start": lambda: bytes(5000),
    "an ONNX file": lambda: b"\x08\x0a\x12\x07pytorch\x1a\x052.9.0:\x93\x01",
    "a GGUF file": lambda: b"GGUF\x03\0\0\0" + bytes(16),
    "a TFLite file": lambda: b"\x1c\0\0\0TFL3\x14\0\x20\0",
    "a safetensors file": lambda: safetensors.torch.save(LAYER.state_dict()),
    "a file from torch.save or": lambda: saved(torch.save, LAYER.state_dict()),
    "a file from torch.save,": lambda: saved(torch.save, X, _use_new_zipfile_serialization=False),
    r"a \.pt2 file.*rushlight export": lambda: saved(
        torch.export.save, torch.export.export(LAYER, (X,))
    ),
    "a compressed file.*unpack": lambda: gzip.compress(PROGRAM),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_as_the_program_and_as_the_data(message, tmp_path):
    (wrong := tmp_path / "wrong").write_bytes(contents := MISTAKES[message]())
    for source, data in ((wrong, None), (contents, None), (PROGRAM, wrong)):
        with pytest.raises((FormatError, FileError), match=f" is {message}"):
            rushlight.load(source, data=data)


def test_a_folder(tmp_path):
    with pytest.raises(FileError, match="it is a folder"):
        rushlight.load(tmp_path)


def test_the_two_files_exchanged():
    with pytest.raises(FormatError, match=r"is a data file \(.ptd\).*give its .pte file"):
        rushlight.load(DATA, data=PROGRAM)
    with pytest.raises(FormatError, match=r"is a program \(.pte\), not a data file"):
        rushlight.load(PROGRAM, data=PROGRAM)


@pytest.mark.parametrize("kept", [5, 20, 300, -1])
def test_a_download_that_was_cut_off(kept, tmp_path):
    for name, whole in (("external.pte", PROGRAM), ("external.ptd", DATA)):
        shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
        (tmp_path / name).write_bytes(whole[:kept])
        with pytest.raises(FormatError, match=f"{name} is truncated"):
            rushlight.load(tmp_path / "external.pte")


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"ET12", b"ET13"), (b"eh00", b"eh01"), (b'"version":1', b'"version":9'), (b"FT01", b"FT02")],
)
def test_a_newer_format(old, new):
    with pytest.raises(FormatError, match="needs a newer Rushlight"):
        rushlight.load(PROGRAM.replace(old, new), data=DATA.replace(old, new))
