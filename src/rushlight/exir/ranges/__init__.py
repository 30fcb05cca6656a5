"""Dynamic sizes: what the user declared, and traces that between them are right for all of it.

A trace follows Python down one path, for one example. `search.py` is the place to start reading.
"""
