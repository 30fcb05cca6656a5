"""Delegates, one folder each."""
