"""Find the files of a user's code without running it, so that an edit to any of them is noticed."""

import ast
import hashlib
import importlib.util
import site
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from megatron_fp4.workers.importing import PACKAGE_ROOT, outermost_package


def code_digest(specs: Iterable[str]) -> str:
    """Hash the modules that `specs` name, and the user's own modules that those import.

    Imports are read from the source, so those inside functions count too. A package counts whole.
    An installed library counts only if a spec names it.
    """
    folders, pending = [str(Path.cwd())], []
    for location in (spec.rpartition(":")[0] for spec in specs):
        if location.endswith(".py"):
            path = Path(location).expanduser().absolute()
            top = outermost_package(path) or path
            folders += [str(path.parent), str(top.parent)]
            pending += _python_files(top)
        else:
            pending += _module_files(location.partition(".")[0], folders)
    libraries = [*site.getsitepackages(), site.getusersitepackages(), str(PACKAGE_ROOT)]
    sources: dict[Path, bytes] = {}
    names_seen = set(sys.stdlib_module_names)
    while pending:
        if (path := pending.pop()) not in sources:
            sources[path] = path.read_bytes()
            names = set(_imported_names(sources[path])) - names_seen
            names_seen |= names
            pending += [file for name in names for file in _module_files(name, folders, libraries)]
    digests = sorted((p.name, hashlib.sha256(text).digest()) for p, text in sources.items())
    return hashlib.sha256(repr(digests).encode()).hexdigest()


def _imported_names(source: bytes) -> Iterator[str]:
    """Yield the top-level name of each absolute import."""
    with suppress(SyntaxError):  # A package may hold a file that is never imported.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def _module_files(name: str, folders: list[str], skipped: Iterable[str] = ()) -> list[Path]:
    """Return the files of a top-level module, unless it is missing or in a `skipped` folder."""
    found: list[ModuleSpec | None] = [PathFinder.find_spec(name, folders)]
    with suppress(ValueError):  # A module that was imported may have no spec, as `__main__`.
        found.append(importlib.util.find_spec(name))
    places = [
        Path(place)
        for spec in filter(None, found)
        for place in spec.submodule_search_locations or filter(None, [spec.origin])
    ]
    own = [place for place in places if not any(map(place.is_relative_to, skipped))]
    return [file for place in own for file in _python_files(place)]


def _python_files(place: Path) -> list[Path]:
    files = place.rglob("*.py") if place.is_dir() else [place]
    return [file for file in files if file.suffix == ".py" and file.is_file()]
