"""What the CPU's kernels are written with, and the kernels that need no choice of algorithm."""
