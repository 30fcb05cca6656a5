"""Rewrites of a graph whose algorithms are chosen: packing, layout, fusion groups and limits."""
