"""`distill`, and the reference that it shares with GRPO's KL terms."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from megatron_fp4 import UserError, load_config
from megatron_fp4.run import origin
from megatron_fp4.training.algorithms.distill import distill
from megatron_fp4.training.algorithms.grpo import train
from tests.support.episodes import CONVERSING
from tests.support.grading import reward_file
from tests.support.resuming import assert_same_run, repeatable_metrics, write_hf_model
from tests.support.runs import ROOT, read_rows, tiny_config, write_rows

SMALL = ("model.layers=1", "rollout.max_new_tokens=3", "rollout.group_size=2")


def run(command, folder, steps, *settings):
    command(tiny_config(*SMALL, f"run.dir={folder}", f"run.steps={steps}", *settings))
    return repeatable_metrics(folder)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """A dense model of another size, with the tiny model's tokenizer."""
    folder = tmp_path_factory.mktemp("teacher") / "model"
    write_hf_model(folder, "model.family=llama", "model.hidden_size=32")
    return folder


@pytest.fixture
def prompts(tmp_path):
    return write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"{n}?"} for n in range(3)])


def test_distilling_on_prompts_alone_lowers_the_kl_and_resumes_exactly(teacher, prompts, tmp_path):
    teacher = shutil.copytree(teacher, tmp_path / "teacher")
    settings = (f"reference.path={teacher}", "reward.function=math", "eval.every=2")
    settings += (f"data.train={prompts}", f"data.eval={prompts}", "run.rollouts_every=4")
    rows = run(distill, tmp_path / "unbroken", 4, *settings, "distill.reverse_weight=0.5")
    assert [(row["mismatch/max_abs"], row["mismatch/tokens"]) for row in rows[-4:]] == [(0, 18)] * 4
    assert rows[-1]["train/kl"] == rows[-1]["train/loss"] < 0.8 * rows[-4]["train/kl"]
    assert 0 < rows[-1]["eval/prompts/kl"] < rows[-3]["eval/prompts/kl"]
    assert not [name for name in rows[-1] if name.startswith("reward/") or "@" in name]
    written = read_rows(tmp_path / "unbroken/rollouts/step-000004.jsonl")
    assert [(row["reward"], row["error"]) for row in written] == [(None, None)] * 6

    for steps in (2, 4):
        run(distill, tmp_path / "resumed", steps, *settings, "distill.reverse_weight=0.5")
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken", 4)

    weights = load_file(teacher / "model.safetensors")
    save_file({name: 2 * x for name, x in weights.items()}, teacher / "model.safetensors")
    with pytest.raises(UserError, match="now holds other weights"):
        run(distill, tmp_path / "resumed", 5, *settings)


def test_episodes_and_their_rollout_file_give_the_same_masked_loss(prompts, tmp_path):
    settings = (*CONVERSING, f"data.train={prompts}", "reward.timeout_s=60", "run.rollouts_every=1")
    [sampled] = run(distill, tmp_path / "student", 1, *settings)
    file = tmp_path / "student/rollouts/step-000001.jsonl"
    rows = read_rows(file)
    assert sampled["mismatch/max_abs"] == 0
    assert sampled["mismatch/tokens"] < sum(len(row["response_ids"]) for row in rows)

    reading = ("distill.source=data", f"data.train={file}", f"rollout.prompts_per_step={len(rows)}")
    [read] = run(distill, tmp_path / "data", 1, *settings, *reading, "data.max_prompt_tokens=999")
    assert read["train/kl"] == pytest.approx(sampled["train/kl"], rel=1e-5)
    assert read["train/kl"] > 0


@pytest.mark.parametrize("key", ["kl_coef", "distill_coef"])
def test_without_reward_signal_each_term_of_grpo_pulls_towards_the_reference(
    teacher, tmp_path, key
):
    settings = (f"reference.path={teacher}", "reward.function=exact", f"algorithm.{key}=1")
    settings += ("rollout.group_size=32", "rollout.max_new_tokens=2", "data.eval=task:next-digit")
    rows = run(train, tmp_path, 4, *settings, "eval.max_prompts=2")[-4:]
    assert {row["reward/zero_variance_groups"] for row in rows} == {1}
    assert rows[-1]["train/kl"] < 0.9 * rows[0]["train/kl"]
    assert {"eval/next-digit/kl", "eval/next-digit/avg@1"} <= rows[-1].keys()


def test_a_stored_kl_run_resumes_and_says_that_its_reference_is_now_bf16(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(stored := ROOT / "tests/released/format-1-qwen3.5")
    folder = shutil.copytree(stored / "run", tmp_path / "run")
    train(load_config(folder / "config.yaml", ["run.steps=3", "reward.function=exact"]))
    assert read_rows(folder / "metrics.jsonl")[-1]["train/kl"] > 0
    assert "reference.recipe was 'nvfp4' and is now 'bf16'" in "".join(capsys.readouterr())


def swap_two_tokens(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def shorten_positions(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 16}))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (
            swap_two_tokens,
            r": Its tokenizer is not the policy's: the policy's token \d+, 'a', is id",
        ),
        (shorten_positions, " has 16 positions, but a sequence may have 35"),
        (shutil.rmtree, " is not a folder"),
    ],
)
def test_an_unsuitable_reference_is_refused_by_name_before_a_weight_is_read(
    teacher, tmp_path, monkeypatch, change, problem
):
    change(teacher := shutil.copytree(teacher, tmp_path / "teacher"))
    monkeypatch.setattr(origin, "model_digest", lambda _: pytest.fail("Weights were read."))
    with pytest.raises(UserError, match=rf"reference\.path={teacher}{problem}"):
        run(distill, tmp_path / "run", 1, f"reference.path={teacher}")
    assert not (tmp_path / "run").exists()


def test_a_student_that_equals_its_reference_is_refused(tmp_path):
    with pytest.raises(UserError, match="the same model in bf16"):
        run(distill, tmp_path, 1, "precision.recipe=bf16")


def test_a_loss_that_takes_the_references_logprobs_needs_a_reference(tmp_path):
    loss = reward_file(tmp_path, "def score(logprobs, reference_logprobs): ...")
    with pytest.raises(UserError, match="takes reference_logprobs, but the run has no reference"):
        run(train, tmp_path / "run", 1, f"algorithm.loss={loss}")
