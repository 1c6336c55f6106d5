"""The `speculators` format. The slow tests need that package, and are skipped without it."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_fp4 import UserError, train
from megatron_fp4.families import drafter as shapes
from megatron_fp4.plan.drafter import drafter_shape
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.weights.drafter import load_drafter
from megatron_fp4.weights.source import find_model
from tests.support.drafter import chain_logits, training_state
from tests.support.exports import export
from tests.support.models import policy_for
from tests.support.runs import random_requests, tiny_config

MODEL = ("model.family=llama", "model.layers=4", "model.vocab_size=300", "precision.recipe=bf16")
IDS = random_requests([30], vocabulary=300)[0].prompt_ids


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A run whose drafter has 200 of the 300 tokens, and its export."""
    run, output = tmp_path_factory.mktemp("run"), tmp_path_factory.mktemp("export")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shapes, "_VOCABULARY", 200)
        train(tiny_config(*MODEL, "rollout.drafter=learned", "run.steps=1", f"run.dir={run}"))
    export(run, "hf", output)
    return run, output


def load(model, setting):
    config = tiny_config(f"model.path={model}", "precision.recipe=bf16")
    return load_drafter(policy_for(config), str(setting), find_model(config.model))


def test_an_exported_drafter_loads_with_its_weights_and_trains_on_with_its_own_head(
    exported, tmp_path
):
    run, output = exported
    loaded = load(output, output / "drafter")
    assert torch.equal(loaded.flat.cpu(), training_state(run, 1)["master"].bfloat16())
    counts = training_state(run, 1)["token_counts"]
    assert counts[loaded.token_ids.cpu()].sum() == counts.sum() > 0
    assert loaded.token_ids.max() >= 200

    settings = (f"model.path={output}", f"rollout.drafter={output}/drafter", f"run.dir={tmp_path}")
    train(tiny_config(*settings, "run.steps=1"))
    # With the same setting, as in a resume, the checkpoint's drafter comes before the folder's.
    trained = load(tmp_path, output / "drafter")
    assert torch.equal(trained.head, loaded.head) and not torch.equal(trained.flat, loaded.flat)
    assert torch.equal(load(tmp_path, run / "checkpoints/step-000001/drafter").flat, loaded.flat)
    with pytest.raises(UserError, match=r"rollout.drafter=lerned is not a folder\. Give ngram"):
        load(tmp_path, "lerned")


def test_a_drafter_on_the_hub_is_planned_without_its_weights_and_loads_as_its_folder_does(
    exported, publish
):
    _, output = exported
    cache, from_folder = publish(output / "drafter"), load(output, output / "drafter")
    assert drafter_shape("owner/drafter", from_folder.policy.architecture) == from_folder.shape
    assert not list(cache.glob("*.safetensors"))
    from_hub = load(output, "owner/drafter")
    assert torch.equal(from_hub.flat, from_folder.flat)
    assert torch.equal(from_hub.head, from_folder.head)


@pytest.mark.parametrize(
    ("outer", "layer", "message"),
    [
        ({"speculators_model_type": "dflash"}, {}, "speculators_model_type='dflash'"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, {}, "layers are 0 to 3"),
        ({"embed_requires_grad": True}, {}, "embed_requires_grad=True"),
        ({"norm_before_fc": True}, {}, "has no input_norm.weight"),
        ({}, {"hidden_size": 128}, "hidden_size=128, but the policy has 64"),
        ({}, {"vocab_size": 32000}, "vocab_size=32000, but the policy has 300"),
        ({}, {"num_hidden_layers": 2}, "num_hidden_layers=2"),
        ({}, {"model_type": "gemma2"}, "model_type='gemma2'"),
        ({}, {"layer_types": ["sliding_attention"]}, "sliding_attention"),
        ({}, {"intermediate_size": 64}, r"gate_proj.weight of shape \[192, 64\]"),
    ],
)
def test_a_drafter_of_another_shape_is_refused_by_name(exported, tmp_path, outer, layer, message):
    _, output = exported
    config = json.loads((output / "drafter" / "config.json").read_text()) | outer
    config["transformer_layer_config"] |= layer
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(load_file(output / "drafter" / "model.safetensors"), tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=message):
        load(output, tmp_path)


def assert_same_logits(ours, theirs, verifier):
    """Compare the taps with transformers' hidden states, and both drafters' three guesses."""
    import transformers

    text, taps, logits = chain_logits(ours, [Rollout(IDS[:1], IDS[1:])])
    ids, expected = torch.tensor([IDS]), []
    policy = transformers.AutoModelForCausalLM.from_pretrained(verifier, dtype=torch.float32)
    theirs.float().lm_head.register_forward_hook(lambda _, __, out: expected.append(out[0]))
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        states = policy(ids[:, :-1], output_hidden_states=True).hidden_states
        for tap, layer in zip(taps, theirs.target_layer_ids, strict=True):
            assert _largest_error(tap.cpu(), states[layer][0]) < 0.03
        theirs(torch.cat(taps, 1)[None].float().cpu(), ids[:, 1:], ids[:, 1:] * 0, ttt_steps=3)
    assert torch.equal(ours.token_ids.cpu(), theirs.d2t + torch.arange(len(theirs.d2t)))
    for depth, (own, other) in enumerate(zip(logits, expected, strict=True)):
        rows = text.has_target(text.anchors, depth + 1)
        assert _largest_error(own.cpu()[rows], other[text.anchors][rows]) < 0.02


def _largest_error(ours, theirs):
    """Return the worst row's relative error. Ours are rounded to BF16 between operators."""
    return ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max()


@pytest.mark.slow
def test_speculators_loads_an_export_and_gives_its_logits(exported):
    speculators = pytest.importorskip("speculators")
    run, output = exported
    config = speculators.SpeculatorModelConfig.from_pretrained(output / "drafter")
    config.transformer_layer_config._attn_implementation = "eager"
    theirs = speculators.SpeculatorModel.from_pretrained(str(output / "drafter"), config=config)
    assert_same_logits(load(run, "learned"), theirs, output)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Llama", {"norm_before_residual": True}),
        ("Qwen3", {"norm_before_residual": False, "norm_before_fc": True, "norm_output": True}),
    ],
)
def test_a_drafter_that_speculators_saved_gives_its_logits(exported, tmp_path, family, options):
    speculators = pytest.importorskip("speculators")
    import transformers

    _, output = exported
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    layer = getattr(transformers, f"{family}Config")(
        vocab_size=300, hidden_size=64, intermediate_size=80, num_hidden_layers=1, **heads
    )
    is_kept = torch.arange(300) % 3 > 0
    theirs = speculators.Eagle3DraftModel.from_training_args(
        layer,
        t2d=is_kept,
        d2t=is_kept.nonzero()[:, 0] - torch.arange(200),
        draft_vocab_size=200,
        target_layer_ids=[0, 2, 3],
        ttt_steps=3,
        verifier_name_or_path=str(output),
        draft_attn_impl="eager",
        **options,
    )
    for weight in (weight for weight in theirs.parameters() if weight.requires_grad):
        weight.data = (torch.randn_like(weight) * 0.1 + (weight.dim() == 1)).bfloat16().float()
    theirs.save_pretrained(tmp_path)
    assert_same_logits(load(output, tmp_path), theirs, output)
