"""Copy an environment from its episode's worker process to the reward function's."""

import pickle
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

_CLASS = "__class__"


def take_snapshot(environment: Any) -> dict[str, bytes]:
    """Pickle the class and each attribute and property separately, skipping any that fail."""
    snapshot = {}
    with suppress(Exception):  # Properties and pickling may raise anything.
        snapshot[_CLASS] = pickle.dumps(type(environment))
    for name in dir(environment):
        with suppress(Exception):
            if not name.startswith("__") and not callable(value := getattr(environment, name)):
                snapshot[name] = pickle.dumps(value)
    return snapshot


def restore_snapshot(snapshot: dict[str, bytes]) -> Any:
    """Build an object with the snapshot's values, and its class's methods if that can be imported.

    The values become attributes of a new subclass, so that they override properties too.
    """
    values = {}
    for name, pickled in snapshot.items():
        with suppress(ImportError, AttributeError):
            values[name] = pickle.loads(pickled)
    if original := values.pop(_CLASS, None):
        with suppress(Exception):  # A class may refuse to have subclasses.
            # The copy must not close what the episode's own instance had opened.
            members = values | {"__del__": lambda _: None}
            return object.__new__(type(original.__name__, (original,), members))
    return SimpleNamespace(**values)
