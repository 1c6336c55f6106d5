"""Iterates over the training prompts without end, in a seeded order that a run can resume."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy

import numpy as np

from megatron_fp4.config.data import DataConfig
from megatron_fp4.data.prompts import SKIP_HINT, Prompt, PromptSet
from megatron_fp4.errors import UserError
from megatron_fp4.seeds import derive_seed

# Tokenising millions of rows to prove that none fits would look like a hang.
_MAX_CONSECUTIVE_DROPS = 10_000


class PromptStream:
    """Yields a data set's prompts epoch after epoch, with a new seeded shuffle for each epoch.

    Attributes:
        position: the number of rows visited, including dropped ones. With the seed, it is all the
            state that a resumed run needs.
        dropped: the number of overlong or bad rows that this stream has passed over.
    """

    def __init__(
        self, prompts: PromptSet, config: DataConfig, seed: int, position: int = 0
    ) -> None:
        self.position = position
        self.dropped = 0
        self.rows = prompts
        self._config = config
        self._seed = seed
        self._shuffled_epoch: int | None = None
        self._order = np.arange(len(prompts))

    @property
    def epoch(self) -> float:
        return self.position / len(self.rows)

    def take(self, count: int) -> list[Prompt]:
        """Return the next `count` prompts that fit in `data.max_prompt_tokens`."""
        return self.take_as(count, lambda prompt: prompt)

    def preview(self, count: int) -> list[Prompt]:
        """Return what `take(count)` would, without moving on, and only up to a row that raises."""
        ahead = copy(self)
        prompts: list[Prompt] = []
        with suppress(UserError):
            while len(prompts) < count:
                prompts += ahead.take(1)
        return prompts

    def take_as[T](self, count: int, convert: Callable[[Prompt], T]) -> list[T]:
        """Like `take`, but return `convert(prompt)` for each prompt.

        If `convert` raises a `UserError`, the row counts as bad, as if it had failed to render.
        """
        return [self._next(convert) for _ in range(count)]

    def _next[T](self, convert: Callable[[Prompt], T]) -> T:
        overlong: dict[int, int] = {}
        bad: set[int] = set()
        while len(overlong) + len(bad) < min(len(self.rows), _MAX_CONSECUTIVE_DROPS):
            index = self._next_index()
            try:
                prompt = self.rows[index]
                if len(prompt.ids) <= self._config.max_prompt_tokens:
                    return convert(prompt)
                overlong[index] = len(prompt.ids)
            except UserError as error:
                self._skip_or_raise(index, error)
                bad.add(index)
            self.dropped += 1
        raise self._no_usable_rows(overlong, len(bad))

    def _skip_or_raise(self, index: int, error: UserError) -> None:
        if not self._config.skip_bad_rows:
            raise UserError(f"{error} {SKIP_HINT}") from error
        self.rows.warn_once(index, f"Skipped a row. {error}")

    def _no_usable_rows(self, overlong: dict[int, int], bad: int) -> UserError:
        dropped = len(overlong) + bad
        is_all = dropped == len(self.rows)
        subject = "Every prompt" if is_all else f"Each of {dropped:,} consecutive prompts"
        if bad:
            return UserError(f"{subject} of {self.rows.name} is bad or overlong. See the warnings.")
        return UserError(
            f"{subject} of {self.rows.name} has more than {self._config.max_prompt_tokens} tokens "
            f"after templating; the shortest has {min(overlong.values())}. "
            "Raise data.max_prompt_tokens."
        )

    def _next_index(self) -> int:
        epoch, offset = divmod(self.position, len(self.rows))
        if self._config.shuffle and epoch != self._shuffled_epoch:
            # RandomState's output is the same in every NumPy release, so a run that is resumed
            # after an upgrade keeps its order.
            bits = np.random.MT19937(derive_seed("data order", self._seed, epoch))
            self._order = np.random.RandomState(bits).permutation(len(self.rows))
            self._shuffled_epoch = epoch
        self.position += 1
        return int(self._order[offset])
