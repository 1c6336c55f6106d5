"""The commands as Python functions.

Each function imports its implementation when called, so `import megatron_fp4` does not load torch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from megatron_fp4.compat.megatron_import import import_megatron
from megatron_fp4.config.schema import Config


def train(config: Config, callback: Callable[[dict[str, float]], object] | None = None) -> None:
    """Train with GRPO, or resume if `run.dir` holds a checkpoint, as `megatron-fp4 train` does.

    `callback` gets each step's metrics once they are logged, with the step under "step". If it
    returns True, the run saves and stops, and calling `train` again resumes it.

    Under torchrun every rank calls this. It raises `UserError` where the command exits 2.
    """
    config.check_trainable()
    with _distributed():
        from megatron_fp4.training.algorithms import grpo
        from megatron_fp4.weights.source import with_hub_precision

        grpo.train(with_hub_precision(config, resumes=True), callback)


def generate(config: Config, input: str | PathLike[str], output: str | PathLike[str]) -> None:
    """Sample one response to each prompt of `input`, and write them in order to `output`.

    `input` is anything that `data.train` accepts, and `output` is a JSONL file.
    """
    with _distributed():
        from megatron_fp4.training.offline import generate_file
        from megatron_fp4.weights.source import with_hub_precision

        warn_if_run_is_unused(config)
        generate_file(with_hub_precision(config), fspath(input), Path(output).expanduser())


def score(config: Config, input: str | PathLike[str], output: str | PathLike[str]) -> None:
    """Compute the learner's log-prob of each response token in the JSONL file `input`.

    The rows need `prompt_ids` and `response_ids`. They go to `output` with `logprobs` replaced.
    """
    with _distributed():
        from megatron_fp4.training.offline import score_file
        from megatron_fp4.weights.source import with_hub_precision

        warn_if_run_is_unused(config)
        score_file(with_hub_precision(config), Path(input).expanduser(), Path(output).expanduser())


def with_nvfp4_experts[Spec](layer_spec: Spec) -> Spec:
    """Return a copy of a Megatron MoE layer spec or block spec whose experts compute in W4A4.

    The rest of the model and the training loop stay Megatron's. Building the model raises
    `UserError` for a setting that these experts do not support.
    """
    from megatron_fp4.drop_in.spec import replace_experts

    return replace_experts(layer_spec)


def math_reward(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: dict[str, Any],
    prompt: str = "",
    finish_reason: str = "stop",
) -> bool:
    """The built-in `math` reward: whether the response's final answer equals the gold one."""
    from megatron_fp4.rewards.maths import compute_score

    return compute_score(data_source, solution_str, ground_truth, extra_info, prompt, finish_reason)


def warn_if_run_is_unused(config: Config) -> None:
    """Warn if `run.dir` has trained weights, but this command will load others: `model.path`."""
    from megatron_fp4.terminal import warn
    from megatron_fp4.weights.checkpoint.folder import list_checkpoints

    path, run = config.model.path, config.run.dir
    is_run = path and Path(path).expanduser().resolve().is_relative_to(run.resolve())
    if list_checkpoints(run) and not is_run:
        model = f"model.path={path}" if path else "a random model"
        warn(
            f"This uses {model}. For the weights that were trained in {run}, set model.path={run}."
        )


@contextmanager
def _distributed() -> Iterator[None]:
    """Import Megatron, and afterwards close the process groups that the command opened."""
    import_megatron()
    from megatron_fp4.parallel import world

    try:
        yield
    except BaseException:
        # With several ranks, closing could hang on a rank that is still inside a collective.
        if world.size() == 1:
            world.leave()
        raise
    world.barrier()  # No rank returns before rank 0 has written the results.
    world.leave()
