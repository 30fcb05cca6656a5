"""Scenarios that may kill or hang a process, so test_heavy_use.py runs each in one of its own.

The folder has N.pte, which gives `tanh(x) + N`, and the other programs that the test saves.
"""

import os
import resource
import shutil
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
from numpy.testing import assert_allclose  # now, since a fork in mid-import hangs the child

import rushlight
from rushlight.errors import FileError, FormatError, InputError
from rushlight.formats.files import map_file, unchanged
from rushlight.formats.mapping import FileMap
from rushlight.runtime import Runtime

X = np.linspace(-1, 1, 8, dtype="f4")
ROWS = np.array([0, 4999])
PROGRAMS = 4
SLACK = 2_500_000  # The system may hand out memory in pages of 2 MB.


def check(number, model=None):
    model = model or rushlight.load(f"{number}.pte", threads=2)
    assert_allclose(model(X), np.tanh(X) + number, atol=1e-6)
    return model


def check_table(model):
    assert model(ROWS)[:, 0].tolist() == [0, 4999]


def is_interrupted(seconds, work, *arguments):
    """Press Ctrl-C after a time. Python's imports and ctypes may wrap it in another error."""
    presses = []

    def press(*_):
        presses.append(seconds)
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, press)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        work(*arguments)
        signal.setitimer(signal.ITIMER_REAL, 0)
    except BaseException:
        if not presses:
            raise
    return bool(presses)


def many_models_load_and_run_at_once():
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(8) as callers:
        numbers = [n % PROGRAMS for n in range(100)]
        models = list(callers.map(check, numbers))
        list(callers.map(check, numbers * 5, models * 5))


def threads_take_turns_with_state():
    counter, one = rushlight.load("counter.pte"), np.ones(1, "i8")
    with ThreadPoolExecutor(8) as callers:
        batches = callers.map(lambda _: [counter(one).item() for _ in range(2000)], range(8))
        assert sorted(total for batch in batches for total in batch) == [*range(1, 16001)]


def fork_while_another_thread_compiles():
    loader = threading.Thread(target=lambda: [check(n) for n in range(1, PROGRAMS)])
    loader.start()
    for _ in range(3):
        time.sleep(0.1)
        if (child := os.fork()) == 0:
            signal.alarm(200)
            check(0)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    loader.join()


def ctrl_c_during_compiles():
    """Each load is interrupted later than the last, until one gets through."""
    for number in range(PROGRAMS):
        delay = 0.0007 * (number + 1)
        while is_interrupted(delay, rushlight.load, f"{number}.pte", 2):
            delay *= 1.3
        check(number)
    assert not list(Path("cache").glob(".*"))


def ctrl_c_during_calls():
    """A short call ends first, so its work is done whole."""
    model, x = rushlight.load("slow.pte", threads=2), np.ones((500, 500), "f4")
    interrupted = sum(is_interrupted(1e-4 * turn, model, x) for turn in range(1, 21))
    product, calls = model(x)
    assert interrupted and (product == 500**2).all() and calls[0] == calls[1]


def a_file_changes_between_the_stages():
    def opened():
        shutil.copy("table.pte", "mine.pte")
        return Runtime.get().load_program("mine.pte")

    def overwrite():
        with open("mine.pte", "r+b") as file:
            file.write(bytes(4096))
        os.utime("mine.pte", (1, 1))  # The clock may not have ticked since the copy.

    for change in (lambda: os.truncate("mine.pte", 0), overwrite):
        program = opened()
        change()
        try:
            program.load_method("forward")
        except FileError as error:
            assert "mine.pte has changed" in str(error)
        else:
            raise AssertionError("the change went unnoticed")
    for change in (lambda: os.replace(shutil.copy("0.pte", "new"), "mine.pte"), None):
        program = opened()
        change() if change else os.remove("mine.pte")
        check_table(program.load_method("forward"))

    shutil.copy("1.pte", "mine.pte")
    small = Runtime.get().load_program("mine.pte")
    os.truncate("mine.pte", 0)
    check(1, small.load_method("forward"))


def copy_as_mine(stem):
    for original in Path().glob(f"{stem}.pt?"):
        shutil.copy(original, "mine" + original.suffix)


def a_file_shrinks_during_loads():
    for stem, suffix in (("table", ".pte"), ("apart", ".ptd")):
        for turn in range(40):
            copy_as_mine(stem)
            cutter = threading.Timer(turn * 2e-4 or 0.1, os.truncate, ["mine" + suffix, 4096])
            cutter.start()
            with suppress(
                FileError, FormatError
            ):  # The latter, if it is short before it is opened.
                check_table(rushlight.load("mine.pte", threads=2))
            cutter.join()
        check_table(rushlight.load(f"{stem}.pte"))


def a_file_shrinks_under_each_reader():
    """Each time, the file is emptied just after another of the checks that it is whole."""
    from rushlight.cli.inspect import inspect
    from rushlight.standalone import build

    def is_refused(read, name, turn):
        checks, has_changed = count(), FileMap.has_changed

        def cutting(mapped):
            answer = has_changed(mapped)
            if next(checks) == turn:
                os.truncate(name, 0)
            return answer

        try:
            with patch.object(FileMap, "has_changed", cutting):
                read()
        except FileError as error:
            assert f"{name} has changed" in str(error), error
            return True
        return False

    loaders = [
        lambda: check_table(rushlight.load("mine.pte", threads=2)),
        lambda: check_table(Runtime.get().load_program("mine.pte").load_method("forward")),
        lambda: build("mine.pte", "aarch64-ios", "built"),
    ]
    for stem, name, readers in (
        ("table", "mine.pte", [*loaders, lambda: inspect(Path("mine.pte"), None, True)]),
        ("apart", "mine.ptd", loaders),
    ):
        for read in readers:
            for turn in count():
                copy_as_mine(stem)
                if not is_refused(read, name, turn):
                    break
            assert turn > 0


def another_bus_error_still_ends_the_process():
    if (child := os.fork()) == 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.alarm(60)
        foreign = np.memmap(shutil.copy("table.pte", "foreign"))
        os.truncate("foreign", 0)
        with unchanged([map_file("table.pte")]):
            foreign.sum()
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGBUS


def the_cache_is_full():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    check(0), check(0)
    assert not os.listdir("cache")


def the_cache_is_read_only():
    programs = [Path(f"{number}.pte").read_bytes() for number in (1, 2)]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RUSHLIGHT_CACHE"] = folder
        check(1, rushlight.load(programs[0]))  # which imports all that is needed
        before, user = os.listdir(folder), os.geteuid()
        os.chmod(folder, 0o555)
        os.seteuid(user or 65534)  # Root may write anywhere.
        for number, program in enumerate(programs, 1):
            check(number, rushlight.load(program))
        os.seteuid(user)
        assert os.listdir(folder) == before


def processes_race_for_the_cache():
    import rushlight.compiler.pipeline
    from rushlight.runtime import cache

    children = []
    for turn in range(4):
        if (child := os.fork()) == 0:
            if turn % 2:
                cache.MOST_BYTES = 0  # so it deletes what the others write
            for number in [*range(PROGRAMS)] * 3:
                check(number)
            os._exit(0)
        children.append(child)
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 4
    assert all(name.endswith(".artifact") for name in os.listdir("cache"))
    check(0, rushlight.load("0.pte"))


def growth(work, times):
    """In resident bytes, mappings and open files, after a warm-up."""

    def held():
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        mappings = Path("/proc/self/maps").read_text().count("\n")
        return np.array([pages * resource.getpagesize(), mappings, len(os.listdir("/dev/fd"))])

    for _ in range(times // 5):
        work()
    before = held()
    for _ in range(times):
        work()
    return held() - before


def a_million_calls():
    model, table = check(0), rushlight.load("table.pte")

    def unusual():
        table(ROWS[::-1])
        with suppress(InputError):
            model(ROWS)
        with suppress(rushlight.Error):
            table(ROWS + 1)

    for work, times in ((lambda: model(X), 1_000_000), (unusual, 30_000)):
        assert (grown := growth(work, times))[0] < SLACK, grown


def a_thousand_loads():
    """A model's memory comes back when it is dropped, without waiting for the cycle collector."""
    for name, times in (("counter.pte", 1000), ("table.pte", 50), ("apart.pte", 50)):
        grown = growth(lambda name=name: rushlight.load(name), times)
        assert (grown <= [SLACK if times > 50 else 4 * SLACK, 10, 0]).all(), (name, grown)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
