import re

import pytest
import torch

from megatron_fp4.families.registry import FAMILIES, architecture_of
from megatron_fp4.weights.hf.reader import HFWeights
from megatron_fp4.weights.shards import shards_of
from tests.support import hf_models
from tests.support.hf_models import load, read_json, read_tensors, save_hf_model
from tests.support.runs import ROOT


def test_nothing_outside_families_names_a_model_type():
    pattern = re.compile(rf"\b({'|'.join(FAMILIES)}|model_type)\b")
    sources = [*(ROOT / "megatron_fp4").rglob("*.py"), *(ROOT / "kernels").rglob("*.py")]
    folders = {path.parent.name for path in sources if pattern.search(path.read_text())}
    assert folders == {"families"}


@pytest.mark.parametrize("family", hf_models.FAMILIES)
def test_the_parameter_table_matches_the_policy_and_the_published_tensors(family, tmp_path):
    policy, _ = load(save_hf_model(tmp_path, family, vocab_size=256), trainable=True)
    table = policy.architecture.parameters.values()
    assert {p.name: (p.shape, getattr(torch, p.dtype)) for p in table} == {
        name: (weight.shape, weight.dtype) for name, weight in policy.named_parameters()
    }
    assert {name: shape for p in table for name, shape in p.published_form.shapes.items()} == {
        name: tensor.shape for name, tensor in read_tensors(tmp_path).items()
    }
    assert not any(shard.is_copy for shard in shards_of(policy))


@pytest.mark.parametrize("rows", [slice(0, 256), slice(32, 96), slice(96, 160), slice(224, 256)])
def test_fused_qkv_rows_are_interleaved_by_kv_head(rows, tmp_path):
    tensors = read_tensors(save_hf_model(tmp_path, "qwen"))
    q, k, v = (tensors[f"model.layers.1.self_attn.{part}_proj.weight"] for part in "qkv")
    expected = torch.cat([q[:64], k[:32], v[:32], q[64:], k[32:], v[32:]])
    architecture = architecture_of(read_json(tmp_path / "config.json"))
    qkv = architecture.parameters["decoder.layers.1.self_attention.linear_qkv.weight"]
    assert torch.equal(HFWeights(tmp_path, architecture).read(qkv, rows), expected[rows])
