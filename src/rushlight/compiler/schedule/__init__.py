"""The second stage: how a machine will compute a graph. Its result is a plan, and not yet code."""
