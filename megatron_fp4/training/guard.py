"""Stop a run whose sampler and learner disagree, before the update that would learn from it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from megatron_fp4.config.loading import RUN_CONFIG
from megatron_fp4.config.schema import Config
from megatron_fp4.errors import MismatchError
from megatron_fp4.parallel import world
from megatron_fp4.parallel.agreement import failing_together
from megatron_fp4.rollouts.files import rollout_row, write_rows
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.terminal import warn


def check_mismatch(
    config: Config, step: int, rollouts: Sequence[Rollout], gaps: NDArray[np.float64]
) -> None:
    """Raise `MismatchError`, or warn, if any gap is not zero although the recipe is aligned.

    gaps: [sampled tokens] float64, the learner's log-prob minus the sampler's.
    """
    differing = np.count_nonzero(gaps)
    if not (config.precision.aligned and differing):
        return
    batch = config.run.dir / f"mismatch-step-{step}.jsonl"
    with failing_together():
        if world.rank() == 0:
            write_rows(batch, map(rollout_row, rollouts))
    message = (
        f"At step {step} the learner's log-probs differ from the sampler's, or are not finite, in "
        f"{differing} of {len(gaps)} tokens, by up to {np.abs(gaps).max():.3g}. The batch is in "
        f"{batch}."
    )
    if config.run.on_mismatch == "warn":
        warn(message)
        return
    folder = config.run.dir
    weights = f" model.path={folder}" if step > 1 else ""
    raise MismatchError(
        f"{message} To locate the cause, run `megatron-fp4 align {folder / RUN_CONFIG}{weights} "
        f"--input {batch} --report {folder / 'align'}`. "
        "To train on regardless, set run.on_mismatch=warn."
    )
