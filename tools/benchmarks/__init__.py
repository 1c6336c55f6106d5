"""One module for each benchmark of bench.py. Its `run` yields the rows of a table."""
