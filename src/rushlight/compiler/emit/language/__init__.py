"""The kernel language: typed scalars and vectors, loops and branches, over `llvmlite.ir`."""
