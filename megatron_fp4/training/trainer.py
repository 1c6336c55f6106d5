"""Assemble the parts that an algorithm needs into a `Run`, and train it to its last step."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Protocol

from megatron_fp4.config.data import DataConfig
from megatron_fp4.config.schema import Config, warn_if_past_positions
from megatron_fp4.config.tasks import task_prefix
from megatron_fp4.data import PromptSet, PromptStream
from megatron_fp4.errors import UserError
from megatron_fp4.families.lora import adapters_for
from megatron_fp4.learner.drafter import DrafterTrainer
from megatron_fp4.learner.learner import Learner
from megatron_fp4.learner.reference import Reference
from megatron_fp4.parallel import world
from megatron_fp4.plan.reference import reference_config
from megatron_fp4.run import folder as run_folder
from megatron_fp4.run.checkpointer import Checkpointer, check_finite
from megatron_fp4.run.log import RunLog, StepReport
from megatron_fp4.run.origin import find_origin, find_other_reference, lora_record, with_reference
from megatron_fp4.run.progress import Command
from megatron_fp4.run.resume import Start, announce, check_secrets_repeated, find_start, progress_in
from megatron_fp4.run.stop import StopRequest
from megatron_fp4.run.wandb_writer import check_wandb_installed
from megatron_fp4.tasks.mix import Mix
from megatron_fp4.tasks.task import Task, about_task, open_task, shared_sampler
from megatron_fp4.terminal import say
from megatron_fp4.training.evaluation import check_kv_cache, open_eval_sets
from megatron_fp4.training.schedule import last_step
from megatron_fp4.training.steps import Callback, Run
from megatron_fp4.weights.checkpoint.reader import load_optimizer
from megatron_fp4.weights.load import load_policy, load_reference
from megatron_fp4.weights.source import ModelSource


@dataclass(frozen=True)
class Needs:
    """What an algorithm needs from its run, besides the training data and the learner.

    command: the name that checkpoints store, so that no other algorithm resumes them.
    rollouts: it samples responses to the training prompts, so it needs the episodes' workers.
    rewards: it grades those responses, so it needs the reward's workers and gradable rows.
    reference: it needs the frozen model of the `reference` section.
    updates_per_step: with more than one, a failure can leave a step half applied.
    """

    command: Command
    rollouts: bool = False
    rewards: bool = False
    reference: bool = False
    updates_per_step: int = 1


class Algorithm(Protocol):
    """A training algorithm. It says what it needs, and takes one step at a time."""

    @staticmethod
    def needs(config: Config) -> Needs: ...

    def __init__(self, run: Run) -> None: ...

    def step(self, step: int) -> StepReport:
        """Turn the next data into examples and a loss, update the weights, and report on it."""


def run_algorithm(
    config: Config, algorithm: type[Algorithm], callback: Callback | None = None
) -> None:
    """Train to the run's last step, or until a stop is requested."""
    with open_run(config, algorithm) as run:
        instance = algorithm(run)
        for step in run.steps():
            run.finish_step(step, instance.step(step), callback)


@contextmanager
def open_run(config: Config, algorithm: type[Algorithm]) -> Iterator[Run]:
    """Start or resume the run in `run.dir`. If the block raises, the finished steps are saved.

    Everything that can be a user's mistake is checked before the folder changes, and most of it
    before the weights are read.
    """
    needs = algorithm.needs(config)
    start = find_start(config, needs.command)
    model = start.model
    adapters_for(model.architecture, config)  # This refuses a bad target or rank.
    teacher = _find_teacher(config, start, needs)
    follows_start = needs.reference and teacher is None
    grades = needs.rewards or any(task.data.eval for task in config.task_configs.values())
    config.check_secrets_given(grades=grades)
    if start.checkpoint is not None:
        check_secrets_repeated(config, grades=grades)
    check_wandb_installed(config)
    with ExitStack() as stack:
        # Load the user's code and data.
        tasks = {
            name: stack.enter_context(_open_task(task, model, name, needs))
            for name, task in config.task_configs.items()
        }
        rows = {name: _open_training_rows(t, graded=needs.rewards) for name, t in tasks.items()}
        data = {
            name: _leave_room_for_responses(task) if needs.rollouts else task.config.data
            for name, task in tasks.items()
        }
        eval_sets = open_eval_sets(tasks.values(), need_answers=needs.command != "distill")

        # Claim the folder, and load the weights.
        if world.rank() == 0:
            stack.enter_context(run_folder.lock(config.run.dir, start.checkpoint))
        _join_ranks(config, start)
        start, origin = find_origin(config, start, needs_reference=follows_start)
        start = with_reference(config, start, teacher)
        saved = progress_in(rows, config, start)
        streams = {
            name: PromptStream(rows[name], data[name], config.run.seed, saved.data[name].position)
            for name in tasks
        }
        mix = Mix(config, tasks, streams)
        is_finished = saved.step >= last_step(config, mix.rows, saved.step, mix.rows_visited)
        announce(start, is_finished=is_finished)
        lora = lora_record(config, start, origin)
        base = origin if lora and start.checkpoint else None
        learner = Learner(load_policy(model, config, trainable=True, base=base), config)
        if start.checkpoint is not None:
            load_optimizer(start.checkpoint, learner.policy, learner.optimizer, saved.adam_steps)
        check_finite(learner.policy, "Before any step", "Start from another model.path.")
        drafter = None
        if needs.rollouts and config.trains_drafter:
            drafter = DrafterTrainer.open(learner.policy, config.rollout, model)
        longest, draft_model = _longest_sequence(config, model), drafter.model if drafter else None
        sampler = shared_sampler(learner.policy, config, model, longest, draft_model)
        reference = None
        if needs.reference:
            frozen = load_reference(teacher or origin, config, learner.policy)
            reference = Reference(frozen, learner.policy, is_start=follows_start)
        check_kv_cache(eval_sets, sampler)

        world.barrier()  # The folder changes only once every rank has loaded its shard.
        if world.rank() == 0 and not is_finished:
            run_folder.prepare(config)
        log = stack.enter_context(RunLog(config, saved.step, saved.unlogged is not None))
        world.barrier()  # No rank writes to the folder before rank 0 has cleared it.
        checkpointer = Checkpointer(
            config, model, learner, log, saved, needs.updates_per_step, drafter, lora
        )
        # A resume must find the same reference and base. But another run may prune the checkpoint
        # that this one started from, and random weights differ between kinds of device.
        # A random base of adapters is drawn again, and checked against its digest.
        origin_may_vanish = model.is_checkpoint or (model.folder is None and lora is None)
        if (follows_start or lora) and start.checkpoint is None and origin_may_vanish:
            checkpointer.write_reference()

        stop = stack.enter_context(StopRequest(config.run.dir))
        try:
            yield Run(
                config=config,
                origin=origin,
                mix=mix,
                eval_sets=eval_sets,
                sampler=sampler,
                learner=learner,
                drafter=drafter,
                reference=reference,
                log=log,
                checkpointer=checkpointer,
                stop=stop,
            )
        except BaseException:
            checkpointer.save_after_failure()
            raise


def _find_teacher(config: Config, start: Start, needs: Needs) -> ModelSource | None:
    """Return the model of `reference.path` if the run follows one, and refuse an unsuitable one."""
    teacher = find_other_reference(config, start) if needs.reference else None
    if teacher is not None:
        reference_config(teacher.architecture, config, world.size())
        longest = _longest_sequence(config, start.model)
        if needs.rollouts and longest > (positions := teacher.architecture.max_positions):
            raise UserError(
                f"reference.path={config.reference.path} has {positions} positions, but a sequence "
                f"may have {longest}. Lower rollout.max_new_tokens or data.max_prompt_tokens."
            )
    return teacher


def _longest_sequence(config: Config, model: ModelSource) -> int:
    tasks = config.task_configs.values()
    longest = max(task.data.max_prompt_tokens + task.rollout.max_new_tokens for task in tasks)
    return min(longest, model.architecture.max_positions)


def _open_task(
    config: Config, model: ModelSource, name: str, needs: Needs
) -> AbstractContextManager[Task]:
    """Start only the workers that the algorithm, or this task's evaluation, has a use for."""
    evaluates = bool(config.data.eval)
    samples, grades = needs.rollouts or evaluates, needs.rewards or evaluates
    return open_task(config, model, name, samples=samples, grades=grades)


def _open_training_rows(task: Task, *, graded: bool) -> PromptSet:
    tokens, vocab_size = task.model.tokenizer.vocab_size, task.model.architecture.vocab_size
    if tokens > vocab_size:
        raise UserError(
            f"The tokenizer has {tokens} tokens, but the model only "
            f"{vocab_size}. Set model.tokenizer to the model's own."
        )
    with about_task(task.name):
        rows = task.read(task.data.train, graded=graded)
        say(task_prefix(task.name) + rows.summary().describe())
        if graded:
            task.check_gradable(rows[0])
    return rows


def _leave_room_for_responses(task: Task) -> DataConfig:
    """Return the task's `data`, changed to drop prompts that fill all of the model's positions."""
    config, positions = task.config, task.model.architecture.max_positions
    section = task_prefix(task.name) + "rollout"
    warn_if_past_positions(section, config.rollout, config.data.max_prompt_tokens, positions)
    limit = min(config.data.max_prompt_tokens, positions - 1)
    return config.data.model_copy(update={"max_prompt_tokens": limit})


def _join_ranks(config: Config, start: Start) -> None:
    """Create the process groups, and check that all ranks start from the same step."""
    start.model.architecture.check_layout(config.parallel, world.size())
    world.start(config.parallel)
    if len(set(world.gather(start.progress.step))) > 1:
        raise UserError(
            f"The ranks see different checkpoints in run.dir={config.run.dir}. "
            "Put it on a file system that all nodes share."
        )
