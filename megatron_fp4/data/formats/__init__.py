"""One reader for each file format. Each yields `(line or row number, row)` and keeps nothing."""

from pathlib import PurePath

SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")


def format_suffix(name: str) -> str:
    """The suffix that tells a file's format: `.jsonl` for `Train.JSONL.gz`."""
    return PurePath(name.lower().removesuffix(".gz")).suffix
