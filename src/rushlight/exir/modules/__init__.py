"""The user's module as a Python object: what its calls change, and how it is left as it was."""
