"""PyTorch's OpInfo samples: a slice by default, and all of them with `-m slow`."""

import subprocess
import sys

import pytest
from operators import sweep


def run(folder, *options):
    """In a process of its own, since importing PyTorch's tests changes its settings."""
    journal = folder / "sweep.jsonl"
    command = [sys.executable, sweep.__file__, "--journal", journal, *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    verdicts = sweep.read_journal(journal)
    faults = {k: v for k, v in verdicts.items() if v[0] in (sweep.WRONG, sweep.CRASHED)}
    assert not faults
    found = [verdict for verdict, _ in verdicts.values() if verdict in sweep.COUNTED]
    return found.count(sweep.RIGHT), len(found)


def test_a_seeded_slice_of_the_samples(tmp_path):
    sizes = "--operators", "70", "--samples", "1", "--other-types", "1", "--other-samples", "1"
    right, accepted = run(tmp_path, *sizes)
    assert right >= 0.95 * accepted > 90


@pytest.mark.slow
def test_every_sample(tmp_path):
    right, accepted = run(tmp_path)
    assert right >= 0.98 * accepted > 10_000
