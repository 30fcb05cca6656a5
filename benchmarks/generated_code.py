"""Compares the machine code of this tree with that of another revision, and the time to make it."""

import hashlib
import json
import re
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.tables import Findings, figures_table
from benchmarks.workspace import Workspace, note, output_of

TARGETS = {
    "AVX2": ("x86_64-linux", "avx2"),
    "AVX-512": ("x86_64-linux", "avx512-vnni"),
    "NEON": ("aarch64-linux", "neon-dot"),
    "Cortex-M4": ("cortex-m4", "hard"),
    "WebAssembly": ("wasm32", "simd"),
}
# What a device holds. The other sections are of symbols, whose names do not matter.
_LOADED = re.compile(rb"\.text|\.rodata|\.data|CODE|DATA")


def compile_for(path: str, target: str) -> dict[str, Any]:
    """Runs on either revision's source, so it uses only what `rushlight build` does."""
    import llvmlite.binding as llvm

    from rushlight.compiler.pipeline import compile_for_device
    from rushlight.runtime.compiling import compile_frugally
    from rushlight.runtime.program import Program
    from rushlight.runtime.threads import support_library
    from rushlight.standalone.platforms import choose

    support_library()
    program, device, objects = Program(path), choose(*TARGETS[target])[1], list[bytes]()

    def build() -> Any:
        artifact, packing = compile_for_device(program.file, device, program.target, "model.")
        objects.extend(artifact.objects + packing.objects)
        return artifact

    start = time.process_time()
    artifact = compile_frugally(build)
    seconds = time.process_time() - start
    sections = (part for each in objects for part in llvm.ObjectFileRef.from_data(each).sections())
    loaded = (part for part in sections if _LOADED.match(part.name() or b""))
    code = b"".join(part.data() for part in loaded)
    arenas = [(each.arena_bytes, each.scratch_bytes) for each in artifact.methods.values()]
    digest = hashlib.sha256(code + repr((arenas, artifact.weight_bytes)).encode()).hexdigest()
    return {"digest": digest, "bytes": len(code), "seconds": seconds}


def compare(workspace: Workspace, files: list[str], revision: str) -> Findings:
    table = figures_table(
        f"Code against {revision}, and the ratio of compile times", ["File", *TARGETS]
    )
    results: list[dict[str, Any]] = []
    with TemporaryDirectory() as old:
        output_of("git", "archive", "--output", archive := Path(old, "src.tar"), revision, "src")
        output_of("tar", "--extract", "--file", archive, "--directory", old)
        for file in files:
            note(f"Compiling {Path(file).name}")
            cells = []
            for target in TARGETS:
                before, after = (_on(workspace, tree, file, target) for tree in (old, "."))
                results.append({"file": file, "target": target, "before": before, "after": after})
                is_same = before["digest"] == after["digest"]
                verdict = "same" if is_same else f"{after['bytes'] - before['bytes']:+} bytes"
                cells.append(f"{verdict}, {after['seconds'] / before['seconds']:.2f}")
            table.add_row(Path(file).name, *cells)
    ratios = (each["after"]["seconds"] / each["before"]["seconds"] for each in results)
    table.caption = f"Compile time, as a geometric mean: {statistics.geometric_mean(ratios):.2f}"
    return Findings({"compiles": results}, [table], [])


def _on(workspace: Workspace, tree: str, file: str, target: str) -> dict[str, Any]:
    call = __name__, compile_for.__name__, json.dumps([file, target])
    environment = {"PYTHONPATH": str(Path(tree, "src")), "RUSHLIGHT_CACHE": str(workspace.cache)}
    printed = output_of(sys.executable, "-m", "benchmarks.child", *call, environment=environment)
    return json.loads(printed.splitlines()[-1])
