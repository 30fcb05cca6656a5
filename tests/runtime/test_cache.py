import gc
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from oracle import assert_matches, exported

import rushlight
from rushlight.compiler import pipeline
from rushlight.compiler.graph.method import Tensor
from rushlight.runtime import cache, compiling
from rushlight.runtime.model import load_uncached

X = torch.arange(6.0)


@pytest.fixture(scope="module")
def programs():
    return [exported(lambda x, n=n: x + torch.tensor(n), X) for n in (1.0, 2.0)]


@pytest.fixture
def folder(tmp_path, monkeypatch, programs):
    rushlight.load(programs[0])  # the pool's code goes to the usual cache
    monkeypatch.setenv("RUSHLIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch, folder):
    calls, original = [], pipeline.compile_program
    monkeypatch.setattr(
        pipeline, "compile_program", lambda *a, **k: calls.append(a) or original(*a, **k)
    )
    return calls


def test_each_program_and_target_compiles_once(programs, compiles):
    for _ in range(2):
        for number, program in enumerate(programs, 1):
            assert_matches(rushlight.load(program)(X), X + number)
    assert len(compiles) == 2
    forced = rushlight.load(programs[0], target="baseline")
    assert len(compiles) == 2 + (forced.target != rushlight.load(programs[0]).target)


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("rushlight.runtime.cache.object", list),  # a larger header, as without the GIL
        ("rushlight.runtime.cache.np", SimpleNamespace(ndarray=list, __version__=np.__version__)),
        ("sys.version", "3.99.0"),
        ("sys.platform", "plan9"),
        ("numpy.__version__", "9.0"),
        ("llvmlite.__version__", "9.0"),
    ],
)
def test_code_is_not_shared_with_another_kind_of_process(folder, monkeypatch, name, other):
    assert cache.cached(b"program", (), lambda: "ours") == "ours"
    with monkeypatch.context() as patch:
        patch.setattr(name, other, raising=False)
        assert cache.cached(b"program", (), lambda: "theirs") == "theirs"
    assert cache.cached(b"program", (), lambda: "again") == "ours"


def test_an_uncached_load_neither_writes_nor_reads_an_entry(programs, folder, compiles):
    assert_matches(load_uncached(programs[0])(X), X + 1)
    assert not folder.exists()
    rushlight.load(programs[0])
    load_uncached(programs[0])
    assert len(compiles) == 3


def test_a_warm_load_imports_neither_a_pass_nor_llvm(programs, folder, tmp_path):
    (tmp_path / "model.pte").write_bytes(programs[0])
    code = "import rushlight, sys; rushlight.load('model.pte'); print(*sys.modules)"
    runs = [subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) for _ in range(2)]
    assert [b"rushlight.compiler.graph.passes" in run for run in runs] == [True, False]
    assert [b"llvmlite.binding" in run for run in runs] == [True, False]
    assert not any(b"ml_dtypes" in run for run in runs)


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b"", lambda b: b[:99] + bytes(99) + b[198:]]
)
def test_a_damaged_entry_is_replaced(programs, folder, compiles, damage):
    rushlight.load(programs[0])
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        assert_matches(rushlight.load(programs[0])(X), X + 1)
    assert len(compiles) == 2


def test_a_cache_that_cannot_be_written_costs_only_time(programs, folder):
    folder.write_text("a file is in the way")
    assert_matches(rushlight.load(programs[1])(X), X + 2)


def test_the_least_recently_used_entry_goes_first(programs, folder, monkeypatch):
    rushlight.load(programs[0])
    (old,) = folder.iterdir()
    monkeypatch.setattr(cache, "MOST_BYTES", old.stat().st_size * 3 // 2)
    rushlight.load(programs[1])
    (kept,) = folder.iterdir()
    assert kept != old


def test_a_compile_leaves_nothing_behind(programs, folder, monkeypatch):
    monkeypatch.setattr(compiling, "_LARGE_WEIGHTS", -1)
    thresholds, before = gc.get_threshold(), graphs()
    for number, program in enumerate(programs, 1):  # LLVM still works after its pages are dropped
        monkeypatch.setenv("RUSHLIGHT_SKIP", "canonicalise")
        assert_matches(rushlight.load(program)(X), X + number)
    assert gc.get_threshold() == thresholds and graphs() <= before


def graphs():
    return sum(type(each) is Tensor for each in gc.get_objects())
