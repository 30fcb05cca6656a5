"""llama.cpp, built for this machine from the source that llama-cpp-python carries."""

import json
import os
import re
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.perplexity import CHUNK_TOKENS, CHUNKS
from benchmarks.workspace import note, output_of

VERSION = "0.3.38"
_TOOLS = ("llama-bench", "llama-quantize", "llama-perplexity")
_LEFT_OUT = ("OPENSSL", "BUILD_SERVER", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP")
# Half of the build would go on optimising the tools' argument parsing, downloads and templates.
_QUICKER_BUILD = """
cmake_language(DEFER CALL target_compile_options llama-common PRIVATE -O0)
cmake_language(DEFER CALL target_compile_options cpp-httplib PRIVATE -O0)
"""


@dataclass(frozen=True)
class LlamaCpp:
    folder: Path
    model: str

    @property
    def _source(self) -> Path:
        return self.folder / f"llama_cpp_python-{VERSION}/vendor/llama.cpp"

    def _tool(self, name: str) -> Path:
        return self.folder / "llama.cpp/bin" / name

    def file(self, precision: str) -> Path:
        return self.folder / f"{Path(self.model).name}.{precision}.gguf"

    def prepare(self) -> None:
        """Build the tools and convert the model, unless an earlier run has."""
        if not all(self._tool(name).exists() for name in _TOOLS):
            self._build()
        if not self.file("Q4_0").exists():
            self._convert()

    def _build(self) -> None:
        note("Building llama.cpp, which takes some minutes")
        package = "llama-cpp-python"
        only_source = "--no-deps", "--no-binary", package, f"{package}=={VERSION}"
        output_of(sys.executable, "-m", "pip", "download", "-d", self.folder, *only_source)
        with tarfile.open(self.folder / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
            archive.extractall(self.folder, filter="data")
        build, quicker = self.folder / "llama.cpp", self.folder / "quicker.cmake"
        quicker.write_text(_QUICKER_BUILD)
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"]
        options += [f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={quicker}"]
        options += [f"-DLLAMA_{name}=OFF" for name in _LEFT_OUT]
        output_of("cmake", "-S", self._source, "-B", build, *options)
        output_of("cmake", "--build", build, "-j", os.cpu_count(), "--target", *_TOOLS)

    def _convert(self) -> None:
        from huggingface_hub import snapshot_download

        note(f"Converting {self.model} for llama.cpp")
        wanted = ["config.json", "generation_config.json", "*token*.json", "model*.safetensors"]
        weights = snapshot_download(self.model, allow_patterns=wanted)
        converter, half = self._source / "convert_hf_to_gguf.py", self.file("f16")
        output_of(sys.executable, converter, weights, "--outtype", "f16", "--outfile", half)
        unfinished = self.file("unfinished")
        output_of(self._tool("llama-quantize"), half, unfinished, "Q4_0")
        unfinished.replace(self.file("Q4_0"))

    def speed(self, threads: int, prompt: int, generated: int, depth: int, repeats: int) -> float:
        """Q4_0's median tokens a second, with or without flash attention, whichever is better."""
        printed = output_of(
            *(self._tool("llama-bench"), "-m", self.file("Q4_0"), "-o", "json", "-fa", "on,off"),
            *("-t", threads, "-p", prompt, "-n", generated, "-d", depth, "-r", repeats),
        )
        return max(median(each["samples_ts"]) for each in json.loads(printed))

    def first_token(self, threads: int, prompt: int) -> None:
        """Load the model, and read one prompt."""
        output_of(
            *(self._tool("llama-bench"), "-m", self.file("Q4_0"), "--no-warmup"),
            *("-t", threads, "-p", prompt, "-n", 0, "-r", 1),
        )

    def perplexity(self, precision: str, name: str, text: str) -> dict[str, Any]:
        """The perplexity, and the chunks of tokens that it was taken on. Kept for the next run."""
        kept = self.file(precision).with_suffix(f".{name}.json")
        if not kept.exists():
            note(f"Taking llama.cpp's perplexity in {precision} on {name}")
            kept.write_text(json.dumps(self._score(precision, text)))
        return json.loads(kept.read_text())

    def _score(self, precision: str, text: str) -> dict[str, Any]:
        with TemporaryDirectory() as scratch:
            prompt, logits = Path(scratch, "text"), Path(scratch, "logits")
            prompt.write_text(text, encoding="utf-8")
            printed = output_of(
                *(self._tool("llama-perplexity"), "-m", self.file(precision), "-f", prompt),
                *("-c", CHUNK_TOKENS, "--chunks", CHUNKS, "--save-all-logits", logits),
                *("-t", 1, "--no-escape"),
            )
            # The tokens follow an 8-byte tag and three counts.
            tokens = np.fromfile(logits, np.int32, CHUNKS * CHUNK_TOKENS, offset=20)
        (value,) = re.findall(rf"\[{CHUNKS}\]([\d.]+)", printed)
        return {"perplexity": float(value), "chunks": tokens.reshape(CHUNKS, -1).tolist()}
