import pytest
import torch

from megatron_fp4 import UserError
from megatron_fp4.config.model import ModelConfig, PrecisionConfig
from megatron_fp4.diagnostics.align.aligner import Aligner, first_step
from megatron_fp4.diagnostics.doctor.command import examine
from megatron_fp4.diagnostics.doctor.expert_share import expert_share
from megatron_fp4.diagnostics.doctor.quantization import quantization_report
from megatron_fp4.weights.source import find_model
from tests.support.models import policy_for
from tests.support.runs import tiny_config, write_rows


def answers(*settings, run=None):
    sections = examine(tiny_config(*settings), run).split("\n\n")
    return [" ".join(section.partition("\n")[2].split()) for section in sections]


def test_doctor_reports_nvfp4_as_aligned(tmp_path):
    sensitive, _, aligned, native = answers(f"run.dir={tmp_path}")
    assert "-0.22 to +0.25 nats" in sensitive
    assert aligned.startswith("Yes.")
    has_fp4_cores = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 10
    assert native.startswith("Yes." if has_fp4_cores else "No.")


def test_doctor_reports_naive_nvfp4_as_not_aligned():
    sensitive, _, aligned, *_ = answers("precision.recipe=naive-nvfp4", "algorithm.tis_cap=2")
    assert sensitive.startswith("Partly.")
    assert aligned.startswith("No.")


def test_the_time_split_gives_amdahls_bounds_and_ignores_the_first_step(tmp_path):
    times = {"time/rollout": 7.5, "time/reward": 0.25, "time/update": 2, "time/switch": 0.25}
    write_rows(tmp_path / "metrics.jsonl", [times | {"time/step": step} for step in (99, 10, 10)])
    split = answers(run=tmp_path)[4]
    assert (
        "learner twice as fast would make a step 1.11× as fast; the upper bound is 1.25×" in split
    )
    assert "1.60× as fast; the upper bound is 4.00×" in split
    with pytest.raises(UserError, match="no timed GRPO step"):
        answers(run=tmp_path / "missing")


def test_the_experts_share_follows_qwen3_30b_a3bs_parameter_counts():
    sizes = {"layers": 48, "hidden_size": 2048, "heads": 32, "kv_heads": 4, "head_dim": 128}
    sizes |= {"experts": 128, "top_k": 8, "expert_width": 768, "vocab_size": 151936}
    model = find_model(ModelConfig(**sizes)).architecture
    share = expert_share(model, PrecisionConfig(), batch=4096, context=0)
    # Of 30.5B parameters 29.0B are experts, and 3.35B are active. The 0.31B embedding is not read.
    assert share.compute == pytest.approx(29.0 / 16 / (3.35 - 0.31), abs=0.005)
    assert share.bf16_bytes == pytest.approx(29.0 / (30.5 - 0.31), abs=0.005)
    assert share.bytes_saved == pytest.approx(share.bf16_bytes * (1 - 4.5 / 16))


def test_an_fp8_cache_raises_the_experts_share_of_a_decode_steps_bytes():
    model = find_model(ModelConfig(head_dim=128)).architecture
    shares = [
        expert_share(model, PrecisionConfig(kv_cache=k), 64, 1 << 20) for k in ("bf16", "fp8")
    ]
    # The cache is nearly all of these bytes. A head takes 256 of them in BF16, and 132 in FP8.
    assert shares[1].bf16_bytes / shares[0].bf16_bytes == pytest.approx(256 / 132, rel=1e-3)


def test_the_quantisation_report_matches_nvfp4s_known_error_and_a_sampled_kl():
    settings = ("rollout.group_size=32", "rollout.max_new_tokens=12")
    report = quantization_report(tiny_config(*settings))
    for errors in report.errors:
        # NVFP4 leaves a normal distribution a relative error of 9.5%.
        assert errors.pop("gate_up weight") == pytest.approx(0.095, abs=0.003)
        assert all(0.07 < error < 0.11 for error in errors.values())

    bf16, nvfp4 = tiny_config(*settings, "precision.recipe=bf16"), tiny_config(*settings)
    with first_step(bf16, find_model(bf16.model)) as (requests, _):
        rollouts = Aligner(policy_for(bf16), bf16, ()).sample(requests)
    estimate = Aligner(policy_for(nvfp4), nvfp4, ()).compare(rollouts).gap.kl
    assert report.kl == pytest.approx(estimate, rel=0.3)


def test_the_kl_falls_as_more_layers_stay_in_bf16():
    kl = [quantization_report(tiny_config(f"precision.bf16_first_layers={n}")).kl for n in range(3)]
    assert kl[0] > kl[1] > kl[2] == 0
