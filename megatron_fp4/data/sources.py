"""Resolves the sources in `data.train` and `data.eval` to files and their readers."""

import glob
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from megatron_fp4.config.data import DataConfig
from megatron_fp4.data import hub
from megatron_fp4.data.builtin_datasets import BUILTIN_DATASETS
from megatron_fp4.data.columns import has_prompt_column
from megatron_fp4.data.formats import SUFFIXES, NumberedRows, format_suffix
from megatron_fp4.data.formats.delimited import read_delimited
from megatron_fp4.data.formats.json_document import read_json
from megatron_fp4.data.formats.jsonl import read_jsonl
from megatron_fp4.data.formats.parquet import read_parquet, read_shapes
from megatron_fp4.data.formats.shapes import Shape
from megatron_fp4.errors import UserError


@dataclass(frozen=True)
class Table:
    """One file or built-in data set, with the function that reads its rows.

    Attributes:
        label: its name in error messages, such as the file's path.
        name: the `data_source` of its rows that have none of their own.
        unit: what the numbers from `rows` count, `line` or `row`.
        config: the settings that apply to its rows.
        revisions: the commit of the hub data set that it belongs to, by repository.
    """

    label: str
    name: str
    unit: str
    config: DataConfig
    rows: Callable[[], NumberedRows]
    revisions: dict[str, str] = field(default_factory=dict)

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The shape of each nested or JSON column. Only Parquet declares any."""
        return read_shapes(Path(self.label)) if format_suffix(self.label) == ".parquet" else {}

    def where(self, number: int) -> str:
        """Name a row's place for an error message, such as `train.jsonl, line 7`."""
        return f"{self.label}, {self.unit} {number}"


def find_tables(source: str, name: str, config: DataConfig) -> list[Table]:
    """Return the tables of one source: a file, a glob, `hf:owner/name` or `task:NAME`."""
    if not source.strip():
        raise UserError("The name of a data source is empty. For no source, write [].")
    if source.startswith("task:"):
        return [_builtin_table(source, name)]
    if source.startswith("hf:"):
        paths, commit = hub.download(source.removeprefix("hf:"))
        revisions = {source.split(":")[1]: commit}
        return [replace(_file_table(path, name, config), revisions=revisions) for path in paths]
    return [_file_table(path, name, config) for path in _matching_files(source)]


def short_name(source: str) -> str:
    """Return a source's name for metrics.

    `sets/test.jsonl` gives `test`, and `hf:openai/gsm8k:main` gives `gsm8k-main`.
    """
    path = Path(source.removeprefix("task:").removeprefix("hf:").removesuffix(".gz"))
    stem = path.stem if path.suffix.lower() in SUFFIXES else path.name
    for candidate in (stem, path.parent.name):
        if name := _slug(candidate):
            return name
    return "data"


def distinct_names(sources: Iterable[str]) -> dict[str, str]:
    """Return each source's short name, lengthened where another source has the same.

    `a/train.jsonl` and `b/train.jsonl` give `a-train` and `b-train`. Files of one folder are
    told apart by their suffixes, and any that are still alike by their order.
    """
    paths = {source: Path(source.removeprefix("hf:")) for source in sources}
    names = {}
    for source, path in paths.items():
        name = short_name(source)
        alike = list(dict.fromkeys(p for s, p in paths.items() if short_name(s) == name))
        deepest = max(len(other.parts) for other in alike)
        spellings = [
            [name] * len(alike),
            *([_slug(*p.parent.parts[-n:], name) for p in alike] for n in range(1, deepest)),
            [_slug(*p.parts) for p in alike],
            [f"{name}-{number}" for number in range(1, len(alike) + 1)],
        ]
        names[source] = next(s for s in spellings if len(set(s)) == len(s))[alike.index(path)]
    return names


def _slug(*parts: str) -> str:
    return re.sub(r"[^\w.]+", "-", "-".join(parts)).strip("-_.")


def _builtin_table(source: str, name: str) -> Table:
    generate = BUILTIN_DATASETS.get(source.removeprefix("task:"))
    if generate is None:
        known = ", ".join(f"task:{name}" for name in BUILTIN_DATASETS)
        raise UserError(f"{source} is not a built-in data set. Use one of: {known}.")
    # Settings such as `data.prompt_key` describe the user's own files, so they do not apply here.
    return Table(source, name, "row", DataConfig(), lambda: enumerate(generate(), 1))


def _matching_files(source: str) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_dir():
        raise UserError(f"{source} is a folder. Name its files, as in '{path / '*.parquet'}'.")
    if path.exists():
        return [path]
    matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if files := [match for match in matches if match.is_file()]:
        return files
    raise UserError(
        f"No data file matches {path.absolute()}. Give a file, a glob, "
        "hf:owner/name for a hub data set, or task:NAME."
    )


def _file_table(path: Path, name: str, config: DataConfig) -> Table:
    read: Callable[[Path, int], NumberedRows]
    unit = "line"
    has_prompt = partial(has_prompt_column, config=config)
    match format_suffix(path.name):
        case ".jsonl" | ".ndjson":
            read = read_jsonl
        case ".json":
            read = partial(read_json, has_prompt_column=has_prompt)
        case ".csv" | ".tsv":
            read = partial(read_delimited, has_prompt_column=has_prompt)
        case ".parquet":
            read, unit = read_parquet, "row"
        case _:
            raise UserError(f"{path} has an unknown format. Save it as {', '.join(SUFFIXES)}.")
    return Table(str(path), name, unit, config, partial(read, path, config.max_row_bytes))
