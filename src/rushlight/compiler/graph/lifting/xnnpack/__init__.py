"""Opens XNNPACK delegates into the compiler's own operators, so that they fuse like any others."""
