import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

import megatron_fp4
from tests.support.runs import environment, read_rows, tiny_config, torchrun, write_rows


def train_generate_and_score(folder, *layout):
    """Each call opens and closes the process groups, so this does that four times."""
    run = (f"run.dir={folder / 'run'}", *layout)
    megatron_fp4.train(tiny_config(*run, "run.steps=1"))
    megatron_fp4.train(tiny_config(*run, "run.steps=2"))
    trained = tiny_config(*run, f"model.path={folder / 'run'}")
    megatron_fp4.generate(trained, "task:next-digit", folder / "sampled.jsonl")
    megatron_fp4.score(trained, str(folder / "sampled.jsonl"), folder / "scored.jsonl")
    assert not dist.is_initialized()
    assert [row["step"] for row in read_rows(folder / "run" / "metrics.jsonl")] == [1, 2]
    assert len(read_rows(folder / "sampled.jsonl")) == 10
    assert read_rows(folder / "scored.jsonl") == read_rows(folder / "sampled.jsonl")


def test_train_generate_and_score_run_in_sequence_in_one_process(tmp_path):
    train_generate_and_score(tmp_path)


def test_train_generate_and_score_run_in_sequence_on_two_ranks(tmp_path):
    torchrun(2, "tests.test_api", tmp_path)
    assert (tmp_path / "scored.jsonl").exists()


def test_the_next_call_works_after_a_user_error(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt_ids": [1], "response_ids": [2, 3, 4]}])
    with pytest.raises(megatron_fp4.UserError, match="group_size"):
        megatron_fp4.train(tiny_config("rollout.group_size=1"))
    with pytest.raises(megatron_fp4.UserError, match="KV cache"):
        megatron_fp4.generate(tiny_config("rollout.kv_cache_gb=1e-9"), rows, tmp_path / "out")
    assert not dist.is_initialized()
    megatron_fp4.score(tiny_config(), rows, rows)
    (whole,) = read_rows(rows)

    write_rows(rows, [whole | {"response_mask": mask} for mask in ([1, 0, 1], [0, 0, 0])])
    megatron_fp4.score(tiny_config(), rows, rows)
    first, _, last = whole["logprobs"]
    assert [row["logprobs"] for row in read_rows(rows)] == [[first, 0.0, last], [0.0] * 3]


def test_the_maths_reward_is_public_and_importing_the_package_loads_no_torch():
    program = (
        "import sys, megatron_fp4\n"
        "print(megatron_fp4.math_reward('', 'Answer: 12', '12', {}), 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], env=environment(), text=True)
    assert output.split() == ["True", "False"]


if __name__ == "__main__":
    train_generate_and_score(Path(sys.argv[1]), "parallel.ep=2")
