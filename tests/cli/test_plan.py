import json
import re

import pytest

from megatron_fp4 import load_config
from tests.support.runs import ROOT, run_cli
from tests.support.shapes import QWEN3_30B_A3B, QWEN3_235B_A22B
from tools.benchmarks.measure import QWEN3_5_35B_A3B


def plan(example, *arguments, **options):
    shape = QWEN3_235B_A22B if example == "64xh100" else QWEN3_30B_A3B
    (config,) = ROOT.glob(f"examples/qwen3-*b-{example}.yaml")
    return run_cli("plan", config, *shape, *arguments, **options)


@pytest.mark.parametrize(
    ("gpu", "cards", "trained"),
    [
        ("h100", 16, 30.5e9),
        ("h200", 8, 30.5e9),
        ("b300", 8, 30.5e9),
        ("h100", 8, 30.5e9),
        ("h100", 1, 0.24e9),
        ("h100", 64, 235e9),
    ],
)
def test_each_example_fits_the_hardware_in_its_name(gpu, cards, trained):
    nodes = max(cards // 8, 1)
    cluster = ("--gpu", gpu, "--nodes", nodes, "--gpus-per-node", cards // nodes)
    result = json.loads(plan(f"{cards}x{gpu}", *cluster, "--json").stdout)
    assert result["fits"]
    # Each trained parameter has 12 bytes of optimizer state somewhere. TP replicates a few.
    state = "master weights and Adam"
    held = result["stages"][0]["update"][state] * cards + result["host"][state] * nodes
    assert held == pytest.approx(12 * trained, rel=0.05 if cards == 64 else 0.02)


def test_the_distillation_example_fits_with_its_reference_on_the_host():
    config = ROOT / "examples/qwen3-30b-a3b-distill-8xh200.yaml"
    arguments = ("--distill", "--gpu", "h200", "--json")
    result = json.loads(run_cli("plan", config, *QWEN3_30B_A3B, *arguments).stdout)
    assert result["fits"]
    assert result["stages"][0]["update"]["KL reference"] == 2 * 2048 * 152064  # Its head.
    # Each of 8 ranks has 1.54e9 weights outside the experts, and its share of the hidden states.
    weights, states = 29.0e9 + 8 * 1.54e9, 128 * 18432 * 2048
    assert result["host"]["KL reference"] == pytest.approx(2 * (weights + states), rel=0.01)


@pytest.mark.parametrize(("example", "nodes"), [("8xh200", 1), ("64xh100", 8)])
def test_a_search_finds_settings_for_long_responses_that_plan_accepts(example, nodes):
    job = ("--nodes", nodes, "optim.offload=false", "learner.recompute=false")
    assert plan(example, *job, check=False).returncode == 2
    found = re.findall(r"(?m)^\d\. (.*)", plan(example, *job, "--search").stdout)
    for overrides in (found[0], found[-1]):
        output = plan(example, *job, *overrides.split()).stdout
        assert "22,528 tokens" in output and "It fits." in output


def test_a_search_that_finds_nothing_exits_2_and_names_a_node_count_that_fits():
    result = plan("64xh100", "--search", check=False)
    assert result.returncode == 2
    nodes = int(re.search(r"One fits on (\d+) nodes", result.stderr)[1])
    assert json.loads(plan("64xh100", "--search", "--nodes", nodes, "--json").stdout)[0]["fits"]


def test_the_qwen3_5_example_fits_with_its_published_size():
    example = ROOT / "examples/qwen3.5-35b-a3b-8xh200.yaml"
    shape = ("model.path=null", *QWEN3_5_35B_A3B)
    result = json.loads(run_cli("plan", example, *shape, "--gpu", "h200", "--json").stdout)
    assert result["fits"]
    state = result["stages"][0]["update"]["master weights and Adam"]
    assert 8 * state == pytest.approx(12 * 35e9, rel=0.02)


def test_the_host_plan_counts_optimizer_state_rollback_and_frozen_experts():
    # The optimizer state alone takes 341 GiB of the host when it is offloaded.
    result = plan("8xh100", "--host-gib", 340, check=False)
    assert result.returncode == 2 and "The host needs" in result.stderr
    found = plan("8xh100", "rollout.drafter=ngram", "--host-gib", 340, "--search")
    assert "optim.offload=true" not in found.stdout
    # A save copies one tensor at a time, and the largest is an FP32 state of the embedding.
    saving = json.loads(plan("8xh100", "--json").stdout)["host"]["saving"]
    assert saving == pytest.approx(8 * 4 * 151_936 * 2048, rel=0.01)
    backed_up = json.loads(plan("8xh100", "run.rollback=true", "--json").stdout)["host"]
    assert backed_up["saving"] == pytest.approx(12 * 30.5e9 + 2 * (29e9 + 8 * 1.54e9), rel=0.01)
    settings = ("lora.rank=0", "learner.freeze=[*.mlp.gate_up.*, *.mlp.down.*]")
    frozen = json.loads(plan("1xh100", *settings, "--gpus-per-node", 1, "--json").stdout)
    assert frozen["host"]["frozen experts"] == 2 * 48 * 128 * 3 * 2048 * 768
    assert frozen["stages"][0]["update"]["BF16 weights"] == pytest.approx(2 * 1.54e9, rel=0.01)


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.stem)
def test_each_example_stays_on_policy_and_has_dapos_relative_length_penalty(path):
    config = load_config(path)
    assert config.algorithm.minibatches == 1
    # DAPO's penalty reaches 1 with rewards of ±1. Our rewards are 0 and 1, so ours reaches half.
    assert not config.reward.overlong_tokens or config.reward.overlong_penalty == 1 / 2


def test_lora_fits_one_card_with_its_base_on_the_host_once_and_the_search_suggests_it():
    one_card = ("1xh100", "--gpus-per-node", 1)
    result = json.loads(plan(*one_card, "--json").stdout)
    experts, attention = 48 * 128 * 3 * 2048 * 768, 48 * 2048 * (5120 + 4096)
    assert result["host"]["LoRA base"] == 2 * (experts + attention)
    assert result["host"]["frozen experts"] == 0
    with_kl = json.loads(plan(*one_card, "algorithm.kl_coef=0.1", "--gpu=h200", "--json").stdout)
    assert with_kl["host"]["KL reference"] < 0.1 * result["host"]["LoRA base"]
    whole = plan(*one_card, "lora.rank=0", "--search", check=False)
    assert "one fits here with lora.rank=16" in whole.stderr


def test_a_config_that_does_not_fit_shows_its_parts_and_exits_2():
    result = plan("8xh200", "--gpu", "h100", "parallel.pp=2", "parallel.ep=4", check=False)
    assert result.returncode == 2
    assert "stage 1" in result.stdout
    assert "FP32 gradients" in result.stdout
    assert result.stderr.startswith("error: The update needs")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("parallel.ep=3",), "Valid sizes: 1, 2, 4, 8, 16, 32, 64, 128."),
        (("--gpus-per-node", "4"), "Valid sizes: 1, 2, 4."),
        (("--gpu", "a100"), "h100, h200, b200, b300"),
        (("--gpu", "h200", "rollout.kv_cache_gb=1"), "cannot hold one sequence of 22,528 tokens"),
    ],
)
def test_an_impossible_job_is_refused_with_the_fix(arguments, message):
    result = plan("8xh200", *arguments, check=False)
    assert result.returncode == 2
    assert message in result.stderr


def test_the_verdict_says_that_responses_past_the_models_positions_are_cut():
    job = ("--gpu", "h200", "rollout.max_new_tokens=65536")
    cut = "40,960 positions, a response to the longest prompt is cut at 38,912 tokens"
    verdict = plan("8xh200", *job).stdout.splitlines()[-1]
    assert verdict.startswith("It fits, but only as a shorter job") and cut in verdict
    assert cut in plan("8xh200", *job, "--search").stdout
    assert json.loads(plan("8xh200", *job, "--json").stdout)["response_tokens"] == 38912


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/qwen3*")), ids=lambda path: path.stem)
def test_each_qwen3_example_has_room_to_think_or_turns_thinking_off(path):
    config = load_config(path)
    thinks = config.data.chat_template_args.get("enable_thinking", True)
    unpenalised = config.rollout.max_new_tokens - config.reward.overlong_tokens
    assert unpenalised >= (16384 if thinks else 3072)


def test_a_config_json_is_enough_and_torch_is_never_imported(tmp_path):
    shape = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 99}
    heads = {"num_attention_heads": 4, "max_position_embeddings": 128}
    experts = {"model_type": "granitemoe", "num_local_experts": 4, "num_experts_per_tok": 2}
    (tmp_path / "config.json").write_text(json.dumps(shape | heads | experts))
    result = run_cli("plan", f"model.path={tmp_path}", PYTHONPROFILEIMPORTTIME="1")
    assert "It fits" in result.stdout
    imported = set(re.findall(r"\| +(\w+)", result.stderr))
    assert "typer" in imported
    assert not imported & {"torch", "megatron", "transformers"}
