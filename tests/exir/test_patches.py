"""Each patch is still needed. If a case comes out right without its patch, delete the patch."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from exir.patch_cases import CASES, IN_TORCHVISION, assert_enough, assert_needed

import rushlight
from rushlight import turns
from rushlight.exir import patches

each_patch = pytest.mark.parametrize("name", [n for n in CASES if n not in IN_TORCHVISION])


@each_patch
def test_a_case_goes_wrong_without_its_patch(name):
    assert_needed(name)


@pytest.mark.slow
@each_patch
def test_the_patch_puts_its_case_right(name):
    assert_enough(name)


def test_every_patch_has_a_case():
    assert CASES.keys() == patches.PATCHES.keys()


def test_nothing_is_patched_outside_the_table():
    root, table = Path(rushlight.__file__).parent, Path(patches.__file__).parent
    patching = re.compile(r"unittest|patches\.redirection|setattr\(torch|^ *torch[\w.]+ = ", re.M)
    others = (path for path in root.rglob("*.py") if table not in path.parents)
    assert [path for path in others if patching.search(path.read_text("utf-8"))] == []


def test_patches_hold_the_export_lock():
    with ThreadPoolExecutor(1) as pool, patches.applied("refusal_log"):
        assert not pool.submit(turns.TURN.acquire, False).result()
