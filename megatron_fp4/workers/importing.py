"""Import a user's function or class from its spec, `file.py:name` or `package.module:name`."""

import ast
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from megatron_fp4.errors import UserError
from megatron_fp4.redaction import hide_secrets

# The module name of a user's file whose own name is taken, such as math.py.
_FALLBACK_MODULE_NAME = "user_reward"
PACKAGE_ROOT = Path(__file__).parent.parent


def load_callable(spec: str, key: str) -> Callable[..., Any]:
    """Return the function or class that `spec` names. `key` is its config key, for errors."""
    module, found = _find(spec, key)
    if not callable(found):
        raise _not_defined(module, spec, key)
    return found


def load_callables(spec: str, key: str) -> list[Callable[..., Any]]:
    """Return the functions that `spec` names, which may be one function or a list of them."""
    module, found = _find(spec, key)
    functions = list(found) if isinstance(found, list | tuple) else [found]
    if not all(map(callable, functions)):
        raise _not_defined(module, spec, key)
    return functions


def is_async(function: Callable[..., Any]) -> bool:
    """Tell whether `function` is async, also behind a decorator or as an object's `__call__`."""
    candidates = (function, inspect.unwrap(function), type(function).__call__)
    return any(map(inspect.iscoroutinefunction, candidates))


def describe_exception(error: BaseException) -> str:
    """Describe an exception in one line, with the innermost frame outside this package."""
    stack = traceback.extract_tb(error.__traceback__)
    frames = [f for f in stack if not Path(f.filename).is_relative_to(PACKAGE_ROOT)] or stack
    raised_at = frames[-1] if frames and not isinstance(error, SyntaxError) else None
    where = f" ({raised_at.filename}, line {raised_at.lineno})" if raised_at else ""
    return f"{type(error).__name__}: {hide_secrets(str(error)):.500}{where}"


def _find(spec: str, key: str) -> tuple[ModuleType, Any]:
    location, _, name = spec.rpartition(":")
    if not location:
        raise UserError(f"{key} is {spec!r}. Write it as file.py:name or package.module:name.")
    module = _import(location, key)
    return module, getattr(module, name, None)


def _not_defined(module: ModuleType, spec: str, key: str) -> UserError:
    location, _, name = spec.rpartition(":")
    kind, is_kind = (
        ("class", inspect.isclass) if "environment" in key else ("function", inspect.isfunction)
    )
    members = inspect.getmembers(module, is_kind)
    defined = [name for name, value in members if value.__module__ == module.__name__]
    return UserError(
        f"{location} has no {kind} {name!r}. Set {key} to one that it defines: "
        f"{', '.join(defined) or 'it has none yet'}."
    )


def _import(location: str, key: str) -> ModuleType:
    path = Path(location).expanduser().absolute()
    if location.endswith(".py") and not path.is_file():
        raise UserError(f"The file {path} does not exist. Correct {key}.")
    try:
        if location.endswith(".py"):
            return _import_file(path)
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        return importlib.import_module(location)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"Importing {key}'s {location} failed: {describe_exception(error)}. "
            "Fix it so that Python can import it."
        ) from error


def _import_file(path: Path) -> ModuleType:
    """Import a file, under its own name if that is free, so that spawned children find it too."""
    for known in filter(None, map(sys.modules.get, (path.stem, _FALLBACK_MODULE_NAME))):
        if getattr(known, "__file__", None) == str(path):  # Specs in one file share a module.
            return known
    top = outermost_package(path) or path
    # The folders go last on the path, so that a file in them such as math.py shadows no module.
    sys.path += dict.fromkeys([str(path.parent), str(top.parent)])
    name = top.stem if _imports_as_itself(top) else _FALLBACK_MODULE_NAME
    code = top if top == path else top / "__init__.py"
    spec = importlib.util.spec_from_file_location(name, code) if code.exists() else None
    spec = spec or ModuleSpec(name, None)
    if top != path:
        spec.submodule_search_locations = [str(top)]
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if code.exists():
        assert spec.loader is not None
        spec.loader.exec_module(module)
    inside = path.with_suffix("").relative_to(top).parts if top != path else ()
    return importlib.import_module(".".join([name, *inside]))


def outermost_package(path: Path) -> Path | None:
    """Return the package folder that the file's relative imports need, or None if it has none."""
    nodes = ast.walk(ast.parse(path.read_bytes(), path))
    depth = max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
    if not depth:
        return None
    top = path.parents[depth - 1]
    while (top.parent / "__init__.py").exists() and top != top.parent:
        top = top.parent
    return top


def _imports_as_itself(top: Path) -> bool:
    """Tell whether importing this file's or folder's name finds it, and not another module."""
    if "." in top.name.removesuffix(".py") or top.stem in sys.modules:
        return False
    found = importlib.util.find_spec(top.stem)
    local = PathFinder.find_spec(top.stem, [str(top.parent)])
    return found is not None and local is not None and found.origin == local.origin
