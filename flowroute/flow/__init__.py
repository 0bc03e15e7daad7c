"""Building a graph of modules, and running it as generated Python."""
