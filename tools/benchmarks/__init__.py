"""The benchmarks of bench.py, and their helpers. A benchmark's `run` yields a table's rows."""
