"""Race Rushlight against other runtimes: `python -m benchmarks --help`."""
