"""The `align` and `doctor` commands."""
