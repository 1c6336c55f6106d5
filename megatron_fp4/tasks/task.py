"""A task: the data, the episode and the reward that turn a row into a graded response."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from megatron_fp4.chat import ReplyParser
from megatron_fp4.config.data import DataConfig
from megatron_fp4.config.sampling import SamplingConfig
from megatron_fp4.config.schema import Config
from megatron_fp4.config.tasks import task_prefix
from megatron_fp4.data import Prompt, PromptSet
from megatron_fp4.episodes.runner import EpisodeRunner, open_episodes, prompt_settings
from megatron_fp4.errors import UserError
from megatron_fp4.model.drafter import DraftModel
from megatron_fp4.model.policy import Policy
from megatron_fp4.rewards import Grader
from megatron_fp4.sampler import Sampler
from megatron_fp4.seeds import derive_seed
from megatron_fp4.tasks.groups import Group
from megatron_fp4.tasks.rollout import GroupRequest, sample_groups
from megatron_fp4.tasks.stopwatch import Stopwatch
from megatron_fp4.weights.source import ModelSource


@dataclass(frozen=True)
class Task:
    """Data, an episode and a reward. Every rank passes all prompts, and gets all responses.

    config: the run's config, with this task's own keys in the place of the top-level ones.
    data: the settings under which rows become prompts, the tools' schemas included.
    episodes: runs the user's episodes. Without it, each response is a single turn.
    grader: runs the reward function. Without it, a response has only its episode's own grade.
    name: its name under `tasks`. A config without that section has one task, whose name is empty.
    """

    config: Config
    model: ModelSource
    data: DataConfig
    episodes: EpisodeRunner | None
    grader: Grader | None
    name: str = ""

    def read(self, sources: Sequence[str], *, graded: bool) -> PromptSet:
        """Open the rows of `sources`. To be `graded` by a built-in reward, each needs an answer."""
        return PromptSet(
            sources,
            self.data,
            self.model.tokenizer,
            need_answers=graded and self.config.needs_answers,
            vocab_size=self.model.architecture.vocab_size,
        )

    def check_gradable(self, prompt: Prompt) -> None:
        """Refuse a row that lacks a column which the reward function needs."""
        assert self.grader is not None
        self.grader.check_columns(prompt)

    def request(
        self, prompt: Prompt, size: int, settings: SamplingConfig, seed_key: tuple[int | str, ...]
    ) -> GroupRequest:
        """Ask for `size` responses, each seeded by `seed_key` and its position in the group."""
        seeds = [derive_seed(*seed_key, sample) for sample in range(size)]
        return GroupRequest(self, prompt, seeds, settings)

    def sample_groups(
        self,
        sampler: Sampler,
        prompts: Sequence[Prompt],
        size: int,
        settings: SamplingConfig,
        seed_key: tuple[int | str, ...],
        clock: Stopwatch,
    ) -> list[Group]:
        """Sample and grade `size` responses to each prompt, in a rollout of this task alone.

        A group's seeds are derived from `seed_key` and its prompt's position in `prompts`.
        """
        groups = [self.request(p, size, settings, (*seed_key, i)) for i, p in enumerate(prompts)]
        return sample_groups(sampler, groups, clock)


@contextmanager
def about_task(name: str) -> Iterator[None]:
    """Name the task in any `UserError` of the block."""
    try:
        yield
    except UserError as error:
        if not name:
            raise
        raise UserError(task_prefix(name) + str(error)) from error


@contextmanager
def open_task(
    config: Config, model: ModelSource, name: str = "", *, samples: bool = True, grades: bool = True
) -> Iterator[Task]:
    """Start the episodes' workers if the caller `samples`, and the reward's if it `grades`."""
    with ExitStack() as stack:
        with about_task(name):
            if samples:
                episodes, data = stack.enter_context(open_episodes(config, model))
            else:
                episodes, data = None, prompt_settings(config)
            grader = stack.enter_context(_new_grader(config, model, data)) if grades else None
        yield Task(config, model, data, episodes, grader, name)


def shared_sampler(
    policy: Policy,
    config: Config,
    model: ModelSource,
    longest: int = 0,
    draft_model: DraftModel | None = None,
) -> Sampler:
    """Return a sampler for all of `config`'s tasks. Each request brings its task's stop strings."""
    settings = config.rollout.model_copy(update={"stop": []})
    return Sampler(
        policy, settings, model.eos_ids, longest, tokenizer=model.tokenizer, draft_model=draft_model
    )


def _new_grader(config: Config, model: ModelSource, data: DataConfig) -> Grader:
    # TRL's `think_format_reward` relies on this rule: no response template, no parsing.
    parses = model.tokenizer.response_template or data.chat_template_args.get("tools")
    parser = ReplyParser(model.tokenizer, data.chat_template_args) if parses else None
    return Grader(config.reward, has_environments=bool(config.rollout.environment), parser=parser)
