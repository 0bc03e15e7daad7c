"""The dataflow graph as data. It runs nothing, and holds no modules."""
