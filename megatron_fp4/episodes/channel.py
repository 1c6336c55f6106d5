"""An episode's way to ask the trainer for turns. It runs in a worker."""

import threading
from dataclasses import replace

from megatron_fp4.episodes.messages import EPISODE_ENDED, TurnAnswer, TurnRequest
from megatron_fp4.workers.protocol import CallContext


class TurnChannel:
    """Carries the requests of `chat.reply`, and those of the endpoint from its own thread."""

    def __init__(self, context: CallContext) -> None:
        self.has_asked = False
        self.tool_errors = 0
        self._context = context
        self._is_open = True
        self._lock = threading.Lock()

    async def ask(self, request: TurnRequest) -> TurnAnswer:
        with self._lock:
            if not self._is_open:
                return EPISODE_ENDED
            request = replace(request, is_first=not self.has_asked, tool_errors=self.tool_errors)
            answer = self._context.ask(request)
            self.has_asked = True
        return await answer

    def count_tool_error(self) -> None:
        with self._lock:
            self.tool_errors += 1

    def close(self) -> None:
        """Send no further request, so that none follows the episode's result."""
        with self._lock:
            self._is_open = False
