"""A small backend to copy: pointwise float32 arithmetic, run by NumPy.

`lowering` is the side that exports, and needs PyTorch. `running` is the side that runs, and does
not. `payload` is the format between them.
"""
