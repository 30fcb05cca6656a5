"""The far side of `Workspace.call`: run one function and print its result as the last line."""

import json
import sys
from importlib import import_module

if __name__ == "__main__":
    module, function, arguments = sys.argv[1:]
    result = getattr(import_module(module), function)(*json.loads(arguments))
    print("\n" + json.dumps(result))
