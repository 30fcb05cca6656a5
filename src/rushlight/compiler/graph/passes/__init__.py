"""Rewrites of the graph. `compiler.pipeline` lists them in order."""
