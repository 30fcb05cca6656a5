"""The files that people have in hand when they think that they have a `.pte` or a `.ptd`."""

import re

_EXPORT = "export the PyTorch model with `rushlight export`"
_AGAIN = "download it again, from the link to the raw file"

# By a pattern of their first bytes: what the file is, and what to do.
_LOOKALIKES = {
    rb"version https://git-lfs": ("a Git LFS pointer", "fetch the real file with `git lfs pull`"),
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|!--|\?xml)": ("a web page", _AGAIN),
    rb"GGUF": ("a GGUF file, for llama.cpp", _EXPORT),
    rb"....TFL3": ("a TFLite file", _EXPORT),
    rb'....\0{4}\{\s*"': ("a safetensors file, which holds only weights", _EXPORT),
    rb"PK\x03\x04.{26}[^/]*/data\.pkl": ("a file from torch.save or TorchScript", _EXPORT),
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46": ("a file from torch.save", _EXPORT),
    rb"PK\x03\x04.{26}[^/]*/(data/(weights|constants|sample_inputs)/|models/|archive_format)": (
        "a .pt2 file from torch.export.save",
        "convert it with `rushlight export`",
    ),
    rb"PK\x03\x04": ("a zip archive", "unpack it first"),
    rb"\x1f\x8b\x08|\xfd7zXZ|\x28\xb5\x2f\xfd": ("a compressed file", "unpack it first"),
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]": ("an ONNX file", _EXPORT),
    rb"\0{64}": ("blank at its start, like an unfinished download", _AGAIN),
    rb"[\t\n\r -~]{8,}\Z": ("text, such as a server's error message", _AGAIN),
}


def lookalike(data: memoryview) -> tuple[str, str] | None:
    start = bytes(data[:512])
    matches = (found for mark, found in _LOOKALIKES.items() if re.match(mark, start, re.DOTALL))
    return next(matches, None)
