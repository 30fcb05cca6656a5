"""The far side of `Workspace.call`: run one function and print its result as the last line."""

import gc
import json
import sys
from importlib import import_module
from typing import Any


def each(module: str, function: str, jobs: dict[str, list[Any]]) -> dict[str, dict[str, Any]]:
    """Call a function on each job's arguments. An outcome is a `result` or a `failure`."""
    outcomes = {}
    for name, arguments in jobs.items():
        try:
            outcomes[name] = {"result": getattr(import_module(module), function)(*arguments)}
        except Exception as error:
            outcomes[name] = {"failure": " ".join(f"{type(error).__name__}: {error}".split())[:400]}
        gc.collect()  # so that one model's threads and memory are gone before the next
    return outcomes


if __name__ == "__main__":
    module, function, arguments = sys.argv[1:]
    result = getattr(import_module(module), function)(*json.loads(arguments))
    print("\n" + json.dumps(result))
