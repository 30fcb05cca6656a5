"""From a method's instructions to a graph, with every shape inferred."""
