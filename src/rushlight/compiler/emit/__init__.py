"""From steps and kernels to object code."""
