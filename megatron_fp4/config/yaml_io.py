"""YAML without its surprises: what it would lose, misread or take minutes over is refused."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from megatron_fp4.errors import UserError

MAX_BYTES = 1 << 20
MAX_VALUES = 20_000
MAX_DEPTH = 32

# In double quotes these are control characters, where their writer meant LaTeX or a path.
_MISTAKEN_ESCAPE = re.compile(
    r"\\\\|(\\(?:[abefvLNP_][A-Za-z]*|(?:text[a-z]*|tfrac|times|theta|tau|tan|triangle|neq|nabla"
    r"|right[a-z]*|rho|rangle|rceil|rfloor)\b))"
)
# pydantic reads no integer from these.
_HEX_OR_EXPONENT = re.compile(r"[-+]?(0[xb]|[\d_]*\.[\d_]*[eE][-+]\d+$)")
_NULL = "tag:yaml.org,2002:null"


class _Loader(yaml.SafeLoader):
    """Reads 1e-3 as a number, as YAML 1.2 does, for the maps whose values have no declared type."""

    def __init__(self, source: str | bytes, name: str) -> None:
        super().__init__(source)
        self.name = name
        self._nodes = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Stop early in a long document, which would take many seconds to parse."""
        self._nodes += 1
        if self._nodes > MAX_VALUES:
            raise _too_large(f"{self.name}, line {self.line + 1}")
        return super().compose_node(parent, index)


class Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would take for a number."""


yaml.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
    _Loader,
    Dumper,
)


@dataclass(frozen=True)
class Setting:
    """The value of one dotted key. `where` is its file and line, and empty for an override."""

    key: str
    value: Any
    where: str = ""


def is_untyped(key: str) -> bool:
    """Whether `key` lies inside a map of any values, such as `data.chat_template_args`."""
    return key.count(".") > 1


def read_settings(path: Path, *, check_escapes: bool = True) -> list[Setting]:
    """The keys that a config file sets."""
    try:
        with path.open("rb") as file:
            source = file.read(MAX_BYTES + 1)
        with _document(source, str(path), check_escapes) as (loader, root):
            if root is None or root.tag == _NULL:
                return []
            if not isinstance(root, yaml.MappingNode):
                raise UserError(f"{path} must hold sections such as `model:` and `run:`.")
            return [
                Setting(key, _value(loader, key, node), f"{path}, line {line}")
                for key, line, node in _keys(loader, root)
            ]
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error


def read_value(text: str, key: str) -> Any:
    """The value of an override. Text that is not YAML raises `yaml.YAMLError`."""
    with _document(text, key, check_escapes=True) as (loader, root):
        return None if root is None else loader.construct_document(root)


@contextmanager
def _document(
    source: str | bytes, name: str, check_escapes: bool
) -> Iterator[tuple[yaml.SafeLoader, yaml.Node | None]]:
    """A loader and the checked tree of `source`, from which no value has been built yet."""
    if len(source) > MAX_BYTES:
        raise UserError(f"{name} is larger than {MAX_BYTES:,} bytes, which no config needs.")
    loader = _Loader(source, name)
    try:
        root = loader.get_single_node()
    except RecursionError:
        raise _too_deep(f"{name}, line {loader.line + 1}") from None
    if root is not None:
        _Checker(name, check_escapes).visit(root, "", 0)
    try:
        yield loader, root
    except ValueError as error:  # Such as a date in month 13.
        raise yaml.YAMLError(error) from error


class _Checker:
    """Walks a document with its aliases expanded, and stops at the first limit that it passes."""

    def __init__(self, name: str, check_escapes: bool) -> None:
        self._name = name
        self._check_escapes = check_escapes
        self._values = 0
        self._characters = 0
        self._key_lines: dict[str, int] = {}

    def visit(self, node: yaml.Node, prefix: str, depth: int) -> None:
        self._values += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if depth > MAX_DEPTH:
            raise _too_deep(self._where(node))
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            raise _too_large(self._where(node))
        if isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                self.visit(key, prefix, depth + 1)
                self.visit(value, f"{self._claim(key, prefix)}.", depth + 1)
        elif isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.visit(item, f"{prefix}{index}.", depth + 1)
        elif isinstance(node, yaml.ScalarNode) and node.style == '"' and self._check_escapes:
            self._refuse_mistaken_escapes(node)

    def _claim(self, node: yaml.Node, prefix: str) -> str:
        """The dotted name of a key, which must be the first of that name."""
        if not isinstance(node, yaml.ScalarNode):
            raise UserError(
                f"{self._where(node)}: a key is a list or a map. Put the text in quotes."
            )
        key = prefix + node.value
        if key in self._key_lines:
            raise UserError(
                f"{self._where(node)}: {key} is already set on line {self._key_lines[key]}, and "
                "one would be lost. Join the two."
            )
        self._key_lines[key] = node.start_mark.line + 1
        return key

    def _refuse_mistaken_escapes(self, node: yaml.ScalarNode) -> None:
        written = str(node.start_mark.buffer)[node.start_mark.pointer : node.end_mark.pointer]
        for escape in filter(None, _MISTAKEN_ESCAPE.findall(written)):
            raise UserError(
                f"{self._where(node)}: in double quotes, the {escape[:2]} of {escape} is a control "
                "character. Use single quotes, or double the backslash."
            )

    def _where(self, node: yaml.Node) -> str:
        return f"{self._name}, line {node.start_mark.line + 1}"


def _too_large(where: str) -> UserError:
    return UserError(
        f"{where}: with its aliases expanded, the config has more than {MAX_VALUES:,} values or "
        f"{MAX_BYTES:,} characters. Name many files by a glob."
    )


def _too_deep(where: str) -> UserError:
    return UserError(f"{where}: the config is nested more than {MAX_DEPTH} deep.")


def _keys(
    loader: yaml.SafeLoader, mapping: yaml.MappingNode, prefix: str = ""
) -> Iterator[tuple[str, int, yaml.Node]]:
    """Each `section.key` with its line and its value. An empty section sets nothing."""
    loader.flatten_mapping(mapping)
    for key, value in mapping.value:
        if not prefix and isinstance(value, yaml.MappingNode):
            yield from _keys(loader, value, f"{key.value}.")
        elif prefix or value.tag != _NULL:
            yield prefix + key.value, key.start_mark.line + 1, value


def _value(loader: yaml.SafeLoader, key: str, node: yaml.Node) -> Any:
    """A scalar stays text for its key's type to read: YAML takes `on` for 1 and `010` for 8."""
    is_text = isinstance(node, yaml.ScalarNode) and node.tag != _NULL and not is_untyped(key)
    if is_text and node.tag in loader.yaml_constructors and not _HEX_OR_EXPONENT.match(node.value):
        return node.value
    return loader.construct_object(node, deep=True)
