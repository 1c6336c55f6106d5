import sys

from megatron_fp4.cli import main
from megatron_fp4.parallel import agreement, world
from megatron_fp4.training.algorithms.grpo import GRPO
from tests.support.runs import TINY, torchrun


def test_when_one_rank_raises_the_job_ends_and_names_the_rank_and_the_cause(tmp_path):
    settings = (*TINY, "parallel.ep=2", f"run.dir={tmp_path}")
    result = torchrun(2, "tests.cli.test_rank_failure", *settings, check=False)
    assert result.returncode != 0
    assert "error on rank 1: RuntimeError: the card fell off the bus" in result.stderr


def fail_in_step_2(grpo, step, take_step=GRPO.step):
    if step == 2:
        raise RuntimeError("the card fell off the bus")
    return take_step(grpo, step)


if __name__ == "__main__":
    agreement.BARRIER_TIMEOUT_SECONDS = 5
    if world.rank() == 1:
        GRPO.step = fail_in_step_2  # Rank 0 goes on into a collective, and joins no save.
    main(["train", *sys.argv[1:]])
