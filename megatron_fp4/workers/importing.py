"""Import the functions and classes of a user's that the config names."""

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

BUILTINS = {
    "math": "megatron_fp4.rewards.maths:compute_score",
    "exact": "megatron_fp4.rewards.exact:compute_score",
}
_SPARE_NAME = "user_reward"
_OURS = Path(__file__).parent


def load_function(spec: str) -> Callable[..., Any]:
    """The built-in, `file.py:name` or `package.module:name` that `reward.function` names."""
    if spec not in BUILTINS and not spec.rpartition(":")[0]:
        raise UserError(
            f"reward.function is {spec!r}. Use {', '.join(BUILTINS)}, or file.py:name or "
            "package.module:name for a function of your own."
        )
    return load_callable(BUILTINS.get(spec, spec), "reward.function")


def load_callable(spec: str, key: str) -> Callable[..., Any]:
    """The function or class that `spec` names. `key` is the setting that holds it."""
    module, found = _find(spec, key)
    if not callable(found):
        raise _not_defined(module, spec, key)
    return found


def load_callables(spec: str, key: str) -> list[Callable[..., Any]]:
    """`load_callable`, where the name may also be that of a list of functions."""
    module, found = _find(spec, key)
    functions = list(found) if isinstance(found, list | tuple) else [found]
    if not all(map(callable, functions)):
        raise _not_defined(module, spec, key)
    return functions


def is_async(function: Callable[..., Any]) -> bool:
    """It may be decorated, or be an object with an async `__call__`."""
    faces = (function, inspect.unwrap(function), type(function).__call__)
    return any(map(inspect.iscoroutinefunction, faces))


def describe_exception(error: BaseException) -> str:
    """The exception and the line that raised it, or that called us wrongly, in one line."""
    every = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in every if not Path(frame.filename).is_relative_to(_OURS)] or every
    raised_at = frames[-1] if frames and not isinstance(error, SyntaxError) else None
    where = f" ({raised_at.filename}, line {raised_at.lineno})" if raised_at else ""
    return f"{type(error).__name__}: {error!s:.500}{where}"


def _find(spec: str, key: str) -> tuple[ModuleType, Any]:
    place, _, name = spec.rpartition(":")
    if not place:
        raise UserError(f"{key} is {spec!r}. Write it as file.py:name or package.module:name.")
    module = _import(place, key)
    return module, getattr(module, name, None)


def _not_defined(module: ModuleType, spec: str, key: str) -> UserError:
    place, _, name = spec.rpartition(":")
    kind, is_kind = (
        ("class", inspect.isclass) if "environment" in key else ("function", inspect.isfunction)
    )
    members = inspect.getmembers(module, is_kind)
    defined = [name for name, value in members if value.__module__ == module.__name__]
    return UserError(
        f"{place} has no {kind} {name!r}. Set {key} to one that it defines: "
        f"{', '.join(defined) or 'it has none yet'}."
    )


def _import(place: str, key: str) -> ModuleType:
    path = Path(place).expanduser().absolute()
    if place.endswith(".py") and not path.is_file():
        raise UserError(f"The file {path} does not exist. Correct {key}.")
    try:
        if place.endswith(".py"):
            return _import_file(path)
        sys.path.append(str(Path.cwd()))
        return importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"Importing {key}'s {place} failed: {describe_exception(error)}. "
            "Fix it so that Python can import it."
        ) from error


def _import_file(path: Path) -> ModuleType:
    """Import it under its real name where that is free, so that a spawned child finds it too."""
    for known in filter(None, map(sys.modules.get, (path.stem, _SPARE_NAME))):
        if getattr(known, "__file__", None) == str(path):  # Several names in one file share it.
            return known
    top = _outermost_package(path) or path
    # Last, so that a neighbour called math.py hides nothing.
    sys.path += dict.fromkeys([str(path.parent), str(top.parent)])
    name = top.stem if _imports_as_itself(top) else _SPARE_NAME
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


def _outermost_package(path: Path) -> Path | None:
    """The package that the file's relative imports need. Without any, it needs none."""
    nodes = ast.walk(ast.parse(path.read_bytes(), path))
    depth = max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
    if not depth:
        return None
    top = path.parents[depth - 1]
    while (top.parent / "__init__.py").exists() and top != top.parent:
        top = top.parent
    return top


def _imports_as_itself(top: Path) -> bool:
    """Whether `import` finds this file or folder by its name, and no other module."""
    if "." in top.name.removesuffix(".py") or top.stem in sys.modules:
        return False
    found = importlib.util.find_spec(top.stem)
    ours = PathFinder.find_spec(top.stem, [str(top.parent)])
    return found is not None and ours is not None and found.origin == ours.origin
