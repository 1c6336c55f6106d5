"""A checkpoint's progress.json: everything besides tensors that a resume needs."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel

from megatron_fp4.config.model import ModelConfig

PROGRESS = "progress.json"
Command = Literal["train", "sft", "distill"]


class UnloggedStep(BaseModel, frozen=True):
    """The log row of a step that was saved before its evaluation. A resume then logs it."""

    metrics: dict[str, Any]
    samples: list[dict[str, Any]]


class DataProgress(BaseModel, frozen=True):
    """A task's place in its training data.

    position: the rows visited so far.
    fingerprint: a digest of the rows, to notice that they have changed.
    revisions: the commit of each hub data set.
    """

    position: int = 0
    fingerprint: str | None = None
    revisions: dict[str, str] = {}


class Progress(BaseModel, frozen=True):
    """The state of a run after `step`.

    It holds no scheduler or RNG state, because the learning rate follows from the step, and all
    sampling noise from the step and the seed.

    origin: the starting model, pinned: a folder by its absolute path, a run by one checkpoint.
    origin_digest: a digest of that model's files, to notice that they have changed or moved.
    reference, reference_digest: the same for the model of `reference.path`, if that is set.
    adam_steps: the optimizer updates so far. A step may make several, or none.
    data_position, data_fingerprint, data_revisions: the `DataProgress` of a run without `tasks`.
    tasks: that of each named task, including any that the config no longer has.
    """

    command: Command
    origin: ModelConfig
    seed: int
    origin_digest: str | None = None
    reference: ModelConfig | None = None
    reference_digest: str | None = None
    step: int = 0
    adam_steps: int = 0
    data_position: int = 0
    data_fingerprint: str | None = None
    data_revisions: dict[str, str] = {}
    tasks: dict[str, DataProgress] = {}
    unlogged: UnloggedStep | None = None

    @property
    def data(self) -> dict[str, DataProgress]:
        """Each task's place by its name, which is "" for the one task of a run without `tasks`."""
        unnamed = {key: getattr(self, f"data_{key}") for key in DataProgress.model_fields}
        return {"": DataProgress(**unnamed), **self.tasks}

    def with_data(self, changed: Mapping[str, DataProgress]) -> Self:
        tasks = {**self.data, **changed}
        unnamed = {f"data_{key}": value for key, value in tasks.pop("")}
        return self.model_copy(update={**unnamed, "tasks": tasks})

    def with_positions(self, positions: Mapping[str, int]) -> Self:
        data = self.data
        return self.with_data(
            {name: data[name].model_copy(update={"position": x}) for name, x in positions.items()}
        )

    @classmethod
    def read(cls, checkpoint: Path) -> Self:
        return cls.model_validate(json.loads((checkpoint / PROGRESS).read_bytes()))

    def write(self, checkpoint: Path) -> None:
        # As in the logs, a gold answer of a type that JSON lacks becomes text.
        text = json.dumps(self.model_dump(), indent=2, default=str)
        (checkpoint / PROGRESS).write_text(text + "\n")
