"""Measure avg@k and pass@k on held-out sets, during training or as the `eval` command."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from megatron_fp4.config.schema import Config, warn_if_past_positions
from megatron_fp4.config.tasks import task_prefix
from megatron_fp4.config.training import AlgorithmConfig
from megatron_fp4.data import Prompt
from megatron_fp4.errors import UserError
from megatron_fp4.parallel import world
from megatron_fp4.rewards import Grade, RewardMonitor
from megatron_fp4.rollouts.files import Row, check_writable, write_rows
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.sampler import Sampler
from megatron_fp4.sampler.capacity import Capacity
from megatron_fp4.tasks.groups import (
    Group,
    all_responses,
    check_part_exists,
    reward_failures,
    sampled_rollouts,
)
from megatron_fp4.tasks.rollout import sample_groups
from megatron_fp4.tasks.stopwatch import Stopwatch
from megatron_fp4.tasks.task import Task, about_task, open_task, shared_sampler
from megatron_fp4.terminal import say, warn
from megatron_fp4.training.advantages import AdvantageFunction
from megatron_fp4.training.metrics import episode_means, part_means, under_task
from megatron_fp4.weights.drafter import drafter_for_sampling
from megatron_fp4.weights.load import load_policy
from megatron_fp4.weights.source import find_model

_ACCURACY_PARTS = ("acc", "correct")


@dataclass(frozen=True)
class EvalSet:
    """One source of a task's `data.eval`. `name` is unique among that task's sets."""

    task: Task
    name: str
    prompts: list[Prompt]

    @property
    def longest_prompt(self) -> Prompt:
        return max(self.prompts, key=lambda prompt: len(prompt.ids))

    def metrics(self, unique_name: str, values: dict[str, float]) -> dict[str, float]:
        """Put the set's `values` under `eval/`, and repeat them under its task's name."""
        own = {f"eval/{self.name}/{key}": value for key, value in values.items()}
        shared = {f"eval/{unique_name}/{key}": value for key, value in values.items()}
        return shared | under_task(self.task.name, own)


# The evaluation sets of all tasks, by names that are unique among them all.
EvalSets = dict[str, EvalSet]


def open_eval_sets(tasks: Iterable[Task], *, need_answers: bool = True) -> EvalSets:
    """Read each set of `data.eval`, and refuse now any row that could not be evaluated later.

    Unless the caller will `need_answers`, a set that lacks some is sampled but not graded.
    """
    sets = []
    for task in tasks:
        with about_task(task.name):
            sets += _open_task_sets(task, need_answers)
    names = Counter(found.name for found in sets)
    return {s.name if names[s.name] == 1 else f"{s.task.name}.{s.name}": s for s in sets}


def check_kv_cache(sets: EvalSets, sampler: Sampler) -> None:
    """Refuse sets whose longest sequence the KV cache cannot hold. Every rank must call this."""
    if not sets:
        return
    ends = [(found.longest_prompt, found.task.config.eval) for found in sets.values()]
    prompt, settings = max(ends, key=lambda end: len(end[0].ids) + end[1].max_new_tokens)
    positions = sampler.policy.architecture.max_positions
    tokens = min(len(prompt.ids) + settings.max_new_tokens, positions)
    try:
        with sampler.running(Capacity(1, tokens), settings):
            pass
    except UserError as error:
        raise UserError(
            f"{prompt.where}: this prompt cannot be evaluated with "
            f"eval.max_new_tokens={settings.max_new_tokens}. {error}"
        ) from error


def evaluate(
    sets: EvalSets,
    sampler: Sampler,
    output: Path | None = None,
    kl: Callable[[list[Rollout]], float] | None = None,
) -> dict[str, float]:
    """Return each set's metrics, and write every response to `output` if that is given.

    Every evaluation of a run uses the same seeds, so two differ only through the weights. `kl`
    measures the divergence from a reference model, on a set's responses.
    """
    results: dict[str, list[Group]] = {}
    metrics: dict[str, float] = {}
    for name, eval_set in sets.items():
        task, config = eval_set.task, eval_set.task.config
        requests = [
            task.request(prompt, config.eval.samples, config.eval, (config.run.seed, "eval", row))
            for row, prompt in enumerate(eval_set.prompts)
        ]
        is_graded = _is_gradable(task, eval_set.prompts)
        groups = sample_groups(sampler, requests, Stopwatch(), graded=is_graded)
        rollouts = sampled_rollouts(groups)
        if kl is not None and rollouts:
            metrics |= eval_set.metrics(name, {"kl": kl(rollouts)})
        if not is_graded:
            continue
        groups = reward_failures(groups, config.reward.on_error)
        with about_task(task.name):
            for warning in RewardMonitor().check(all_responses(groups)):
                warn(f"{name}: {warning}")
            check_part_exists(groups, "reward.accuracy_part", config.reward.accuracy_part)
        metrics |= eval_set.metrics(name, _set_metrics(groups, config.reward.accuracy_part))
        results[name] = groups
    if output is not None and world.rank() == 0:
        algorithm = next(iter(sets.values())).task.config.algorithm  # All tasks share it.
        write_rows(output, _rows(results, algorithm))
    return metrics


def evaluate_model(config: Config, output: Path | None = None) -> dict[str, float]:
    """Run the `eval` command."""
    evaluated = {name: own for name, own in config.task_configs.items() if own.data.eval}
    if not evaluated:
        raise UserError("There is nothing to evaluate. Set data.eval to one or more files.")
    if output is not None:
        check_writable(output)
        AdvantageFunction(config.algorithm)  # The rows need it, so refuse a bad one now.
    source = find_model(config.model)
    with ExitStack() as stack:
        tasks = [stack.enter_context(open_task(c, source, name)) for name, c in evaluated.items()]
        sets = open_eval_sets(tasks)
        policy = load_policy(source, config, trainable=False)
        drafter = drafter_for_sampling(policy, config.rollout, source)
        sampler = shared_sampler(policy, config, source, draft_model=drafter)
        check_kv_cache(sets, sampler)
        return evaluate(sets, sampler, output)


def _open_task_sets(task: Task, need_answers: bool) -> list[EvalSet]:
    config, positions = task.config, task.model.architecture.max_positions
    sets: dict[str, EvalSet] = {}
    for source in config.data.eval:
        rows = task.read([source], graded=need_answers)
        count = min(len(rows), config.eval.max_prompts or len(rows))
        limit = f"the model has {positions} positions for it and its response"
        rows.check(positions - 1, limit, count)
        prompts = [rows[index] for index in range(count)]
        if not _is_gradable(task, prompts):
            say(f"{rows.name} has rows without a gold answer, so it is not graded.")
        for prompt in prompts:
            task.check_gradable(prompt)
        name = rows.name if rows.name not in sets else f"{rows.name}-{len(sets)}"
        sets[name] = EvalSet(task, name, prompts)
    if sets:
        longest = max(len(found.longest_prompt.ids) for found in sets.values())
        warn_if_past_positions(task_prefix(task.name) + "eval", config.eval, longest, positions)
    return list(sets.values())


def _is_gradable(task: Task, prompts: Sequence[Prompt]) -> bool:
    return not task.config.needs_answers or all(prompt.answer is not None for prompt in prompts)


def _set_metrics(groups: Sequence[Group], accuracy_part: str | None) -> dict[str, float]:
    """Return the metrics of a whole set and, if it has several data sources, those of each."""
    parts = (accuracy_part,) if accuracy_part else _ACCURACY_PARTS
    metrics = _metrics(groups, parts)
    sources = sorted({group.prompt.data_source for group in groups})
    for source in sources if len(sources) > 1 else ():
        found = _metrics([group for group in groups if group.prompt.data_source == source], parts)
        metrics |= {f"sources/{source}/{key}": value for key, value in found.items()}
    return metrics


def _metrics(groups: Sequence[Group], accuracy_parts: Sequence[str]) -> dict[str, float]:
    # Where some responses of a data source have an accuracy part, the reward of one that lacks it
    # is a shaped reward, such as from an early return for bad formatting. It is not an accuracy.
    with_part = [g for g in groups if any(x.parts.keys() & accuracy_parts for x in g.grades)]
    sources_with_part = {group.prompt.data_source for group in with_part}

    def accuracy(grade: Grade, source: str) -> float | None:
        fallback = None if grade.error is not None or source in sources_with_part else grade.reward
        return next((grade.parts[p] for p in accuracy_parts if p in grade.parts), fallback)

    responses = all_responses(groups)
    grades = [grade for group in groups for grade in group.grades]
    rewards = [reward for group in groups for reward in group.rewards]
    found = [[accuracy(r.grade, g.prompt.data_source) for r in g.responses] for g in groups]
    # A response without an accuracy counts as a miss. Leaving it out would flatter a model whose
    # wrong answers time out, and so would counting it as 0 where wrong answers earn -1.
    miss = min([0.0, *(value for group in found for value in group if value is not None)])
    accuracies = [[miss if value is None else value for value in group] for group in found]
    samples = len(groups[0].responses)
    return {
        f"avg@{samples}": fmean(map(fmean, accuracies)),
        f"pass@{samples}": fmean(max(group) > 0 for group in accuracies),
        "length": fmean(response.length for response in responses),
        "truncated": fmean(response.rollout.truncated for response in responses),
        "errors": fmean(response.grade.error is not None for response in responses),
        **({"reward": fmean(rewards)} if rewards else {}),
        **part_means(grades),
        **episode_means(responses),
    }


def _rows(results: dict[str, list[Group]], algorithm: AlgorithmConfig) -> Iterator[Row]:
    advantage = AdvantageFunction(algorithm)
    for name, groups in results.items():
        for number, group in enumerate(groups):
            advantages = advantage(group, group.signal)
            yield from ({"set": name, **row} for row in group.rows(number, advantages))
