"""The dataflow graph as data. It runs nothing."""
