"""Measuring quantized programs."""

from collections import Counter


def decibels(actual, expected):
    error = actual.double() - expected.double()
    return float(20 * (expected.double().norm() / error.norm()).log10().detach())


def operators(program):
    nodes = program.exported_program().graph.nodes
    return Counter(node.target._opname for node in nodes if hasattr(node.target, "_opname"))
