"""Traces that between them are right for all the declared sizes.

A trace follows Python down one path, for one example. `search.py` is the place to start reading.
"""
