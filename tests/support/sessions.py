"""An environment that logs its life to the file $SESSION_LOG. Workers import this file."""

import os
import threading
import time
import uuid
from pathlib import Path


class Session:
    def __init__(self):
        self.id = uuid.uuid4().hex
        self.thread = threading.get_ident()
        self.is_dropped = False
        self._log("open")

    def reset(self, fault=None):
        if self.is_dropped or fault == "reset":
            raise ConnectionError("the server has dropped this session")
        self._log("reset")
        self.fault, self.is_dropped = fault, fault == "drop"

    def get_reward(self):
        assert self.fault != "raise"
        time.sleep(600 if self.fault == "hang" else 0)
        self._log("reward")
        return 1

    def name(self, delay: float = 0) -> str:
        """Name this session.

        Args:
            delay: Seconds to wait first.
        """
        assert self.thread == threading.get_ident()
        time.sleep(delay)
        return self.id[:8]

    @staticmethod
    def rules() -> str:
        """Explain the game."""
        return "none"

    def close(self):
        self._log("close")

    def _log(self, event):
        with Path(os.environ["SESSION_LOG"]).open("a") as log:
            log.write(f"{event} {self.id}\n")


class AsyncSession(Session):
    async def close(self):
        self._log("close")


class CollectedSession(Session):
    """It ends its session in `__del__`, like Harbor's, and its `close` is a tool."""

    def close(self, door: str) -> str:
        """Shut a door.

        Args:
            door: Which one.
        """
        return door

    def __del__(self):
        self._log("close")
