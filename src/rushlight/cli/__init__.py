"""The `rushlight` command: `main` declares the arguments, and each command has a module."""
