"""The `generate` and `score` commands: the sampler or the learner alone, from file to file."""

from collections.abc import Sequence
from hashlib import sha256
from itertools import chain
from pathlib import Path

import torch

from megatron_fp4.config.sampling import SamplingConfig
from megatron_fp4.config.schema import Config, warn_if_past_positions
from megatron_fp4.data import Prompt
from megatron_fp4.errors import UserError
from megatron_fp4.learner.forward import score
from megatron_fp4.parallel import world
from megatron_fp4.plan.advice import explaining_out_of_memory
from megatron_fp4.rewards import UNGRADED, Response
from megatron_fp4.rollouts.files import Row, check_writable, read_rollouts, rollout_row, write_rows
from megatron_fp4.rollouts.journal import Journal
from megatron_fp4.rollouts.record import Request
from megatron_fp4.sampler import Sampler
from megatron_fp4.sampler.counts import SamplerCounts
from megatron_fp4.seeds import derive_seed
from megatron_fp4.tasks.groups import all_responses
from megatron_fp4.tasks.rollout import GroupRequest, sample_groups
from megatron_fp4.tasks.stopwatch import Stopwatch
from megatron_fp4.tasks.task import Task, open_task
from megatron_fp4.terminal import say, warn
from megatron_fp4.weights.checkpoint.folder import MANIFEST
from megatron_fp4.weights.drafter import drafter_for_sampling
from megatron_fp4.weights.load import load_policy
from megatron_fp4.weights.source import ModelSource, find_model
from megatron_fp4.workers.source_files import code_digest

# The rollout settings that can change a response. The others only schedule the work.
_RESULT_KEYS = {
    *SamplingConfig.model_fields,
    *("stop", "ignore_eos", "episode", "tools", "environment", "max_turns", "max_tool_tokens"),
    "tool_timeout_s",
}
# The journal has one entry for a response. This field holds the rows of its further sequences.
_OTHER_SEQUENCES = "other_sequences"


def generate_file(config: Config, input: str, output: Path) -> SamplerCounts:
    """Write one response for each row of `input`, reusing those of an interrupted attempt."""
    config.check_secrets_given(grades=False)
    source = find_model(config.model)
    with open_task(config, source, grades=False) as task:
        prompts = _read_prompts(task, input)
        requests = [Request(p.ids, derive_seed(config.run.seed, 0, p.index, 0)) for p in prompts]
        check_writable(output)
        policy = load_policy(source, config, trainable=False)
        drafter = drafter_for_sampling(policy, config.rollout, source)
        sampler = Sampler(
            policy, config.rollout, source.eos_ids, tokenizer=source.tokenizer, draft_model=drafter
        )

        journal = Journal(output)
        keys = world.gather(_journal_keys(prompts, requests, config, source))[0]
        reused = journal.read()
        todo = [index for index, key in enumerate(keys) if key not in reused]
        if len(todo) < len(keys):
            say(f"Keeping {len(keys) - len(todo)} responses that an earlier attempt finished.")

        def record(position: int, response: Response) -> None:
            if _episode_error(response) is None:  # A rerun tries a failed episode again.
                journal.add(keys[todo[position]], _response_columns(response))

        groups = [GroupRequest(task, prompts[i], [requests[i].seed], config.rollout) for i in todo]
        responses = all_responses(sample_groups(sampler, groups, Stopwatch(), on_finish=record))
    sampled = {keys[index]: response for index, response in zip(todo, responses, strict=True)}

    def new_columns(key: str) -> list[Row]:
        """Return the columns of each of a response's sequences."""
        main = dict(reused[key] if key in reused else _response_columns(sampled[key]))
        sequences = [main, *main.pop(_OTHER_SEQUENCES, ())]
        return [s | {"text": source.tokenizer.decode(s["response_ids"])} for s in sequences]

    def rows(prompt: Prompt, key: str) -> list[Row]:
        columns = {name: value for name, value in prompt.columns.items() if name != "response_mask"}
        return [columns | new for new in new_columns(key)]

    if errors := list(filter(None, map(_episode_error, responses))):
        if not reused and len(errors) == len(responses):
            raise UserError(
                f"Every episode failed: {errors[0]}. Fix it, or the data that it is given."
            )
        warn(f"{len(errors)} of {len(responses)} episodes failed. The first error: {errors[0]}")
    if replaced := [name for name in new_columns(keys[0])[0] if name in prompts[0].columns]:
        warn(f"The input's own {', '.join(replaced)} will be replaced in {output}.")
    if world.rank() == 0:
        write_rows(output, chain.from_iterable(map(rows, prompts, keys)))
        journal.remove()
    counts = sampler.counts
    say(
        f"Wrote {len(keys)} responses to {output} ({counts.prefix_tokens} prompt tokens from "
        f"the prefix cache, {counts.evictions} evictions, {counts.graph_replays} graph replays)"
    )
    return counts


def _read_prompts(task: Task, input: str) -> list[Prompt]:
    positions = task.model.architecture.max_positions
    rows = task.read([input], graded=False)
    rows.check(positions - 1, f"the model has {positions} positions for it and its response")
    prompts = list(rows)
    longest = max(len(prompt.ids) for prompt in prompts)
    warn_if_past_positions("rollout", task.config.rollout, longest, positions)
    return prompts


def _response_columns(response: Response) -> Row:
    """Return the columns that `generate` writes, except `text`. Only an episode can be graded."""
    if response.episode is None:
        return rollout_row(response.rollout)
    grade = {} if response.grade == UNGRADED else response.grade.columns
    main, *others = (
        rollout_row(sequence.rollout, is_episode=True)
        | response.episode.columns(position, sequence)
        | grade
        for position, sequence in enumerate(response.sequences)
    )
    return main | {_OTHER_SEQUENCES: others}


def _episode_error(response: Response) -> str | None:
    return None if response.grade == UNGRADED else response.grade.error


def _journal_keys(
    prompts: Sequence[Prompt], requests: Sequence[Request], config: Config, source: ModelSource
) -> list[str]:
    """Return, for each request, a digest of everything that determines its response."""
    rollout = config.rollout
    names = ("*.safetensors", "config.json", MANIFEST)
    files = [path for name in names for path in source.folder.glob(name)] if source.folder else []
    specs = filter(None, (rollout.episode, rollout.environment, *rollout.tools))
    shared = (
        sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files),
        code_digest(specs),
        source.tokenizer.fingerprint,
        config.data.chat_template_args,
        config.model.model_dump(),
        config.precision.model_dump(),
        rollout.model_dump(include=_RESULT_KEYS),
        source.eos_ids,
        torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
    )
    rows = [prompt.row if rollout.has_episodes else None for prompt in prompts]
    return [
        sha256(ascii((shared, request, row)).encode()).hexdigest()
        for request, row in zip(requests, rows, strict=True)
    ]


def score_file(config: Config, rollouts_file: Path, output: Path) -> None:
    """Copy the rows of `rollouts_file` to `output`, with the learner's log-probs in them."""
    source = find_model(config.model)
    rows = read_rollouts(rollouts_file, source.architecture)
    check_writable(output)
    policy = load_policy(source, config, trainable=False)
    rollouts = [rollout for _, rollout in rows if rollout.sampled_tokens]
    with explaining_out_of_memory("update", config):
        scores = score(
            policy, rollouts, config.rollout.temperature, config.learner.micro_batch_tokens
        )
    logprobs = iter(scores.logprobs)
    for row, rollout in rows:
        unscored = [0.0] * len(rollout.response_ids)
        row["logprobs"] = next(logprobs).tolist() if rollout.sampled_tokens else unscored
    if world.rank() == 0:
        write_rows(output, (row for row, _ in rows))
    say(f"Wrote {len(rows)} scored rows to {output}")
