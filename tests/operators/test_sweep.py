"""PyTorch's OpInfo samples: a slice by default, and all of them with `-m slow`."""

import subprocess
import sys

import pytest
from operators import refusals, sweep


def run(folder, *options):
    """In a process of its own, since importing PyTorch's tests changes its settings."""
    journal = folder / "sweep.jsonl"
    command = [sys.executable, sweep.__file__, "--journal", journal, *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    verdicts = sweep.read_journal(journal)
    faults = {
        key: (verdict, detail)
        for key, (verdict, detail) in verdicts.items()
        if verdict in (sweep.WRONG, sweep.CRASHED)
        or (verdict == sweep.REFUSED and not refusals.is_expected(key, detail))
    }
    assert not faults
    return verdicts


def keys_with(verdict, verdicts):
    return [key for key, (found, _) in verdicts.items() if found == verdict]


def test_a_seeded_slice_of_the_samples(tmp_path):
    sizes = "--operators", "70", "--samples", "1", "--other-types", "1", "--other-samples", "1"
    assert len(keys_with(sweep.RIGHT, run(tmp_path, *sizes))) > 90


@pytest.mark.slow
def test_every_sample(tmp_path):
    verdicts = run(tmp_path)
    assert len(keys_with(sweep.RIGHT, verdicts)) > 85_000
    refused = {key.split()[0] for key in keys_with(sweep.REFUSED, verdicts)}
    assert refused == refusals.EXPECTED.keys()
