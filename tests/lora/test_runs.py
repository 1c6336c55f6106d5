"""Whole LoRA runs: their checkpoints, their base, and the commands that read them."""

import json
import shutil

import pytest
import torch

from megatron_fp4 import UserError
from megatron_fp4.export.adapter import export_adapter
from megatron_fp4.run import origin
from megatron_fp4.training.algorithms.distill import distill
from megatron_fp4.training.algorithms.grpo import GRPO, train
from megatron_fp4.training.algorithms.sft import SFT, sft
from megatron_fp4.training.trainer import open_run, run_algorithm
from megatron_fp4.weights.drafter import DRAFTER
from megatron_fp4_kernels.formats.nvfp4 import split_nibbles
from tests.support.exports import export, save_foreign_nvfp4_model
from tests.support.hf_models import edit_tensors, load, logprobs_of, read_json, read_tensors
from tests.support.lora import LORA
from tests.support.models import packed_codes, policy_for
from tests.support.resuming import (
    assert_same_run,
    contents,
    repeatable_metrics,
    saved_tensors,
    write_hf_model,
)
from tests.support.runs import read_rows, run_cli, tiny_config

SMALL = ("model.layers=1", "rollout.max_new_tokens=2", "rollout.prompts_per_step=2")
KL = "algorithm.kl_coef=0.1"


def config_of(folder, steps, *settings):
    return tiny_config(*SMALL, *LORA, f"run.dir={folder}", f"run.steps={steps}", *settings)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    torch.manual_seed(0)
    write_hf_model(folder := tmp_path_factory.mktemp("base") / "model", *SMALL)
    return folder


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train(config_of(folder, 2, f"model.path={base}", KL))
    return folder


def test_a_checkpoint_holds_only_the_factors_and_their_optimizer_state(base, trained):
    checkpoint = trained / "checkpoints/step-000002"
    assert read_json(checkpoint / "manifest.json")["format_version"] == 2
    assert read_json(checkpoint / "lora.json")["base"]["path"] == str(base)
    names = saved_tensors(trained, 2).keys()
    assert len(names) == 4 * 2 * 4
    assert all(".lora." in name for name in names)
    assert not (trained / "reference").exists()


def test_a_resume_is_exact_and_follows_a_base_that_has_moved(base, trained, tmp_path):
    first, run = shutil.copytree(base, tmp_path / "first"), tmp_path / "run"
    train(config_of(run, 1, f"model.path={first}", KL))
    before, second = contents(run), first.rename(tmp_path / "second")
    with pytest.raises(UserError, match=rf"base model {first}, but {first} cannot be read"):
        train(config_of(run, 2, f"model.path={first}", KL))
    assert contents(run) == before
    train(config_of(run, 2, f"model.path={first}", f"lora.base={second}", KL))
    assert_same_run(run, trained, 2)
    assert [row["mismatch/max_abs"] for row in repeatable_metrics(run)] == [0, 0]
    assert logprobs_of(run) == logprobs_of(trained) != logprobs_of(base)

    third = second.rename(tmp_path / "third")
    assert logprobs_of(run, f"lora.base={third}") == logprobs_of(trained)
    train(config_of(run, 3, f"model.path={third}", KL))
    name, weight = next(iter(read_tensors(third).items()))
    edit_tensors(third, {name: weight + 1})
    with pytest.raises(UserError, match=rf"{third} holds other weights.*set lora\.base"):
        load(run)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("lora.rank=0", r"lora\.rank=3, not 0"),
        ("lora.alpha=6", r"lora\.alpha=5, not 6"),
        ("lora.targets=*.mlp.*", r"it has an adapter on .*linear_proj"),
        ("lora.targets=k_proj", "matches no projection"),
    ],
)
def test_a_resume_with_other_adapters_is_refused(base, trained, setting, message, monkeypatch):
    monkeypatch.setattr(origin, "find_base", lambda *_: pytest.fail("Weights were read."))
    with pytest.raises(UserError, match=message):
        train(config_of(trained, 3, f"model.path={base}", setting))


def test_the_kl_reference_is_the_base_and_shares_its_host_copy(base, trained, tmp_path):
    whole = tmp_path / "whole"
    train(config_of(whole, 1, f"model.path={base}", KL, "lora.rank=0"))
    assert repeatable_metrics(whole)[0]["train/kl"] == repeatable_metrics(trained)[0]["train/kl"]
    with open_run(config_of(trained, 2, f"model.path={base}", KL), GRPO) as run:
        bases = {m.lora.base for _, m in run.learner.policy.named_weights() if m.lora}
        assert len(bases) == 4
        assert bases <= {tensor._copy for tensor in run.reference._layers}


def test_both_merged_exports_score_the_bits_that_the_run_sampled(base, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    models = [export(run, format, tmp_path / format, rows=2) for format in ("nvfp4", "hf")]
    expected = logprobs_of(run)
    assert [logprobs_of(model) for model in models] == [expected, expected]
    # The policy that goes on training holds the same weights, and samples from them.
    train(config_of(run, 3, f"model.path={base}", KL, "run.rollouts_every=3"))
    sampled, scored = run / "rollouts/step-000003.jsonl", tmp_path / "scored.jsonl"
    run_cli("score", f"model.path={models[0]}", "--input", sampled, "--output", scored)
    assert [r["logprobs"] for r in read_rows(scored)] == [r["logprobs"] for r in read_rows(sampled)]


def test_the_peft_export_needs_adapters_and_not_their_base(base, trained, tmp_path):
    run_cli("export", "--format=peft", f"--output={tmp_path}/adapter", f"model.path={trained}")
    settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["r"]) == (str(base), 3)
    with pytest.raises(UserError, match="has no LoRA adapters"):
        export_adapter(tiny_config(f"model.path={base}"), tmp_path / "other")


def test_a_base_that_is_a_run_is_copied_once_and_moves_with_the_new_run(trained, tmp_path):
    first = shutil.copytree(trained, tmp_path / "first")
    sft(config_of(tmp_path / "unbroken", 2, f"model.path={first}"))
    sft(config_of(tmp_path / "run", 1, f"model.path={first}"))
    assert logprobs_of(tmp_path / "run/reference") == logprobs_of(first)
    shutil.rmtree(first)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    sft(config_of(moved, 2, f"model.path={first}"))
    assert repeatable_metrics(moved) == repeatable_metrics(tmp_path / "unbroken")
    assert logprobs_of(moved) == logprobs_of(tmp_path / "unbroken")


def test_a_random_base_is_drawn_again_from_the_runs_seed_or_refused(tmp_path, monkeypatch):
    sft(config_of(tmp_path, 1, "run.seed=5", "optim.lr=0"))
    assert not (tmp_path / "reference").exists()
    expected = policy_for(tiny_config(*SMALL, "run.seed=5"))
    assert torch.equal(packed_codes(load(tmp_path)[0]), packed_codes(expected))
    monkeypatch.setattr("megatron_fp4.weights.random.derive_seed", lambda *_: 1)
    with pytest.raises(UserError, match="random base model, whose weights this device draws"):
        load(tmp_path)


def test_small_steps_move_the_codes_of_an_nvfp4_base_as_those_of_a_bf16_base(base, tmp_path):
    nvfp4 = export(base, "nvfp4", tmp_path / "nvfp4", "precision.recipe=nvfp4-w4a16")
    shares = []
    for start in (base, nvfp4):
        run, settings = tmp_path / f"{start.name}-run", (f"model.path={start}", "optim.lr=1e-3")
        with open_run(config_of(run, 2, *settings, "precision.recipe=nvfp4"), GRPO) as opened:
            before, grpo = packed_codes(opened.learner.policy), GRPO(opened)
            for step in opened.steps():
                opened.finish_step(step, grpo.step(step))
            after = packed_codes(opened.learner.policy)
        assert torch.equal(packed_codes(load(run)[0]), after)
        shares.append(
            float((split_nibbles(before[None]) != split_nibbles(after[None])).float().mean())
        )
    assert 0.003 < shares[0] < 0.05
    assert shares[1] == pytest.approx(shares[0], rel=0.5)


def test_a_run_whose_updates_were_all_skipped_keeps_its_bases_own_codes(tmp_path, monkeypatch):
    model = save_foreign_nvfp4_model(tmp_path)
    monkeypatch.setattr("megatron_fp4.learner.learner.gradient_norm", lambda _: float("inf"))
    run_algorithm(config_of(tmp_path / "run", 2, f"model.path={model}"), SFT, lambda *_: True)
    assert torch.equal(packed_codes(load(tmp_path / "run")[0]), packed_codes(load(model)[0]))


def test_distill_trains_adapters_and_a_learned_drafter_changes_none_of_its_bits(base, tmp_path):
    settings = (f"model.path={base}", "optim.lr=1e-3", "rollout.max_new_tokens=4")
    distill(config_of(tmp_path / "plain", 2, *settings, "rollout.draft_tokens=0"))
    distill(config_of(tmp_path / "drafted", 2, *settings, "rollout.drafter=learned"))
    assert (tmp_path / "drafted/checkpoints/step-000002" / DRAFTER).is_dir()
    assert logprobs_of(tmp_path / "drafted") == logprobs_of(tmp_path / "plain") != logprobs_of(base)
