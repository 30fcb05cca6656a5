"""`python -m rushlight`, the same as the `rushlight` command."""

from rushlight.cli.main import main

if __name__ == "__main__":
    main(prog_name="rushlight")
