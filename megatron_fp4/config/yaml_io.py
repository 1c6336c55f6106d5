"""Reading and writing config files with ruamel.yaml, which decodes and parses them as YAML 1.2.

This module adds what the library lacks:

- Limits on a document's size with its aliases expanded, so that a hostile file is refused quickly.
- Checks for two silent mistakes: a key that is set twice, also as `a.b` and under `a:`, and LaTeX
  in double quotes, where the `\\b` of `\\boxed` is a backspace.
- Scalars that stay text until their key's declared type reads them, with their line numbers.
- Agreement with YAML 1.1, which most Python programs use, where an ordinary value would differ.
"""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode, YAMLError
from ruamel.yaml.composer import Composer, MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.resolver import VersionedResolver

from megatron_fp4.config.tasks import TASK_KEYS, split_task_key
from megatron_fp4.errors import UserError

MAX_BYTES = 1 << 20
MAX_VALUES = 20_000
MAX_DEPTH = 32

_TAG = "tag:yaml.org,2002:"
# Escapes that give a control character, where the writer meant LaTeX or a Windows path.
_MISTAKEN_ESCAPE = re.compile(
    r"\\\\|(\\(?:[abefvLNP_][A-Za-z]*|(?:text[a-z]*|tfrac|times|theta|tau|tan|triangle|neq|nabla"
    r"|right[a-z]*|rho|rangle|rceil|rfloor)\b))"
)
# pydantic cannot read an integer from text such as 0x10 or 1.0e+3, so the library reads these.
_HEX_OR_EXPONENT = re.compile(r"[-+]?(0[xb]|[\d_]*\.[\d_]*[eE][-+]\d+$)")
_TASK = re.compile(r"tasks\.[^.]+")
_TASK_OR_ITS_SECTION = re.compile(rf"{_TASK.pattern}(\.({'|'.join(TASK_KEYS)}))?")


class InvalidYAML(UserError):
    """The text does not parse as YAML."""


@dataclass(frozen=True)
class Setting:
    """The value of one dotted key. `where` is its file and line, or empty for an override."""

    key: str
    value: Any
    where: str = ""


def is_untyped(key: str) -> bool:
    """Return whether `key` lies inside a free-form map, such as `data.chat_template_args`."""
    return split_task_key(key)[1].count(".") > 1


def read_settings(path: Path, *, check_escapes: bool = True) -> list[Setting]:
    """Return each `section.key` that a config file sets, in the file's order."""
    try:
        with path.open("rb") as file:
            document = _Document(file.read(MAX_BYTES + 1), str(path), check_escapes)
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}.") from error
    if document.root is None or document.root.tag == _TAG + "null":
        return []
    if not isinstance(document.root, MappingNode):
        raise UserError(f"{path} must hold sections such as `model:` and `run:`.")
    return list(document.settings(document.root))


def parse_yaml(source: str | bytes, name: str, *, check_escapes: bool = True) -> Any:
    """Return the value of a YAML document, typed by YAML's rules. Errors call it `name`."""
    document = _Document(source, name, check_escapes)
    return document.root and document.construct(document.root)


def dump_yaml(values: dict[str, Any]) -> str:
    """Return `values` as text that means the same in YAML 1.1 and 1.2, with keys in order."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Resolver, yaml.Representer = _Resolver, _Representer
    yaml.default_flow_style = yaml.representer.sort_base_mapping_type_on_output = False
    yaml.width = MAX_BYTES  # Long prompts and paths stay on one line.
    yaml.dump(values, text)
    return text.getvalue()


class _Resolver(VersionedResolver):
    """Types unquoted scalars as YAML 1.2 does, with two exceptions.

    `yes`, `no`, `on` and `off` are booleans, as in YAML 1.1: as text, `enable_thinking: no` would
    be true. Digits after a leading zero are text, since YAML 1.1 writes `09` with no quotes.
    """

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is ScalarNode and re.fullmatch("[Yy]es|YES|[Nn]o|NO|[Oo](n|ff)|ON|OFF", value):
            value = "true"
        elif kind is ScalarNode and re.fullmatch(r"[-+]?(0o?[\d_]+|\.?_+)", value):
            value = "text"
        return super().resolve(kind, value, implicit)


class _Representer(SafeRepresenter):
    """Quotes text that starts as a number does, and writes 1e-06 with the dot that 1.1 needs."""

    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> Any:
        if tag == _TAG + "float":
            value = re.sub(r"^(-?\d+)e", r"\1.0e", value)
        elif "\x85" in value:  # Unless it is escaped, this line break is read back as a space.
            style = '"'
        elif tag == _TAG + "str" and re.match(r"[-+.\d]", value):
            style = "'"
        return super().represent_scalar(tag, value, style, anchor)


class _Composer(Composer):
    """Stops at `MAX_VALUES` nodes. Parsing a list that fills the file would take many seconds."""

    nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.nodes += 1
        if self.nodes > MAX_VALUES:
            raise _too_large(self.loader.where(parent))
        return super().compose_node(parent, index)


class _Document(YAML):
    """One parsed and checked document, as a tree of nodes from which values are built on demand."""

    def __init__(self, source: str | bytes, name: str, check_escapes: bool) -> None:
        super().__init__(typ="safe", pure=True)
        if len(source) > MAX_BYTES:
            raise UserError(f"{name} is larger than {MAX_BYTES:,} bytes, which no config needs.")
        self.Resolver, self.Composer = _Resolver, _Composer
        self.max_depth = 2 * MAX_DEPTH  # This guards the stack. `_check` holds the exact limit.
        self._name, self._check_escapes = name, check_escapes
        self._values = self._characters = 0
        self._key_lines: dict[str, int] = {}
        with self._locating_errors():
            self.root = self.compose(source)
        if self.root is not None:
            self._check(self.root, "", 0)

    def where(self, node: Node) -> str:
        return f"{self._name}, line {node.start_mark.line + 1}"

    def construct(self, node: Node) -> Any:
        with self._locating_errors(node):
            return self.constructor.construct_object(node, deep=True)

    def settings(self, mapping: MappingNode, prefix: str = "") -> Iterator[Setting]:
        """Yield each `section.key` under `mapping`. An empty section sets nothing."""
        with self._locating_errors(mapping):
            self.constructor.flatten_mapping(mapping)
        for key_node, node in mapping.value:
            key, is_null = prefix + key_node.value, node.tag == _TAG + "null"
            is_section = not prefix or _TASK_OR_ITS_SECTION.fullmatch(key)
            is_empty = is_null or (isinstance(node, MappingNode) and not node.value)
            if is_empty and _TASK.fullmatch(key):  # A task needs no keys of its own.
                yield Setting(key, {}, self.where(key_node))
            elif is_section and isinstance(node, MappingNode):
                yield from self.settings(node, f"{key}.")
            elif not (is_section and is_null):
                # As text, `answer_key: 1.10` keeps its zero, and `steps: true` is an error.
                is_text = isinstance(node, ScalarNode) and not (is_null or is_untyped(key))
                is_text = is_text and node.tag in self.constructor.yaml_constructors
                is_text = is_text and not _HEX_OR_EXPONENT.match(node.value)
                value = node.value if is_text else self.construct(node)
                yield Setting(key, value, self.where(key_node))

    @contextmanager
    def _locating_errors(self, node: Node | None = None) -> Iterator[None]:
        try:
            yield
        except MaxDepthExceededError as error:
            raise _too_deep(f"{self._name}, line {error.problem_mark.line + 1}") from error
        # Besides its own errors, the library raises these for month 13, `!!bool x` or `%YAML 1.3`.
        except (YAMLError, ValueError, KeyError, AssertionError) as error:
            where = self.where(node) if node else self._name
            raise InvalidYAML(f"{where} is not valid YAML: {_cause(error)}.") from None

    def _check(self, node: Node, prefix: str, depth: int) -> None:
        """Walk the tree with its aliases expanded, and stop at the first limit that it passes."""
        self._values += 1
        self._characters += len(node.value) if isinstance(node, ScalarNode) else 0
        if depth > MAX_DEPTH:
            raise _too_deep(self.where(node))
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            raise _too_large(self.where(node))
        if isinstance(node, MappingNode):
            for key, value in node.value:
                self._check(key, prefix, depth + 1)
                self._check(value, f"{self._unique_key(key, prefix)}.", depth + 1)
        elif isinstance(node, SequenceNode):
            for index, item in enumerate(node.value):
                self._check(item, f"{prefix}{index}.", depth + 1)
        elif isinstance(node, ScalarNode) and node.style == '"' and self._check_escapes:
            written = node.start_mark.buffer[node.start_mark.pointer : node.end_mark.pointer]
            for escape in filter(None, _MISTAKEN_ESCAPE.findall(written)):
                raise UserError(
                    f"{self.where(node)}: in double quotes, the {escape[:2]} of {escape} is a "
                    "control character. Use single quotes, or double the backslash."
                )

    def _unique_key(self, node: Node, prefix: str) -> str:
        """Return a key's dotted name, and refuse it if the document has set that name before."""
        if not isinstance(node, ScalarNode):
            raise UserError(f"{self.where(node)}: a key is a list or a map. Put it in quotes.")
        if (key := prefix + node.value) in self._key_lines:
            raise UserError(
                f"{self.where(node)}: {key} is already set on line {self._key_lines[key]}. "
                "Merge the two, or one would be lost."
            )
        self._key_lines[key] = node.start_mark.line + 1
        return key


def _cause(error: Exception) -> str:
    """Describe a parser's error without the text that it quotes, which could be a secret."""
    if not isinstance(error, MarkedYAMLError):
        message, marks = str(error), []
    else:
        message = ", ".join(filter(None, (error.context, error.problem)))
        marks = [mark for mark in (error.context_mark, error.problem_mark) if mark]
    message = re.sub(r"""(['"])(.*?)\1""", _elide, " ".join(message.split()))
    places = dict.fromkeys(f"at line {m.line + 1}, column {m.column + 1}" for m in marks)
    return f"{message} {' and '.join(places)}".strip()


def _elide(quoted: re.Match[str]) -> str:
    """Keep a quoted character or a token's name, such as `<block end>`, and drop other text."""
    return quoted[0] if re.fullmatch(r"\\?.|<[a-z ]+>", quoted[2]) else "..."


def _too_large(where: str) -> UserError:
    return UserError(
        f"{where}: with its aliases expanded, the config has more than {MAX_VALUES:,} values or "
        f"{MAX_BYTES:,} characters. To name many files, use a glob."
    )


def _too_deep(where: str) -> UserError:
    return UserError(f"{where}: the config is nested more than {MAX_DEPTH} levels deep.")
