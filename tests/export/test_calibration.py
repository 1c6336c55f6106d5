"""The text that an NVFP4 export is calibrated on."""

import pytest
import torch

from megatron_fp4 import UserError, load_config, train
from megatron_fp4.export.command import export_model
from tests.support.exports import export
from tests.support.hf_models import edit_tensors, read_tensors, save_hf_model
from tests.support.runs import ROOT, tiny_config, write_rows

AGENTS = ROOT / "tests/support/agents.py"
# RMSNorm turns a one-hot vector of 64 elements into one whose largest element is 8.
SPIKE_SCALE = 8 / (6 * 448)


@pytest.fixture
def qwen(tmp_path):
    return save_hf_model(tmp_path / "model", "qwen")


@pytest.fixture
def prompts(tmp_path):
    return write_rows(tmp_path / "riddles.jsonl", [{"prompt": "why?", "answer": "so"}])


def plant_spikes(model, tokens):
    """Make `tokens` give layer 0's experts an input that is far larger than any other token's."""
    embedding = read_tensors(model)["model.embed_tokens.weight"]
    embedding[tokens, 0] = 1000
    norm = "model.layers.0.post_attention_layernorm.weight"
    edit_tensors(model, {"model.embed_tokens.weight": embedding, norm: torch.ones(64)})


def first_scale(output):
    return read_tensors(output)["model.layers.0.mlp.experts.0.gate_proj.input_scale"].item()


def test_the_scales_cover_tokens_that_only_the_model_writes(qwen, prompts, tmp_path):
    plant_spikes(qwen, slice(128, 256))  # The data is ASCII, but the model samples any byte.
    output = export(qwen, "nvfp4", tmp_path / "export", f"data.train={prompts}")
    assert first_scale(output) == pytest.approx(SPIKE_SCALE, rel=0.01)


def test_the_scales_cover_what_an_episode_adds(qwen, tmp_path):
    plant_spikes(qwen, ord("~"))
    script = "await chat.reply(max_tokens=1)\nchat.add('user', '~')\nawait chat.reply(max_tokens=1)"
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "why?", "script": script}])
    settings = (f"data.train={rows}", "rollout.temperature=0")
    one_turn = export(qwen, "nvfp4", tmp_path / "one turn", *settings)
    episode = (f"rollout.episode={AGENTS}:obey", "rollout.max_new_tokens=64")
    played = export(qwen, "nvfp4", tmp_path / "played", *settings, *episode)
    assert first_scale(played) == pytest.approx(SPIKE_SCALE, rel=0.01)
    assert first_scale(one_turn) < 0.7 * SPIKE_SCALE


def test_an_export_in_which_every_episode_fails_is_refused(qwen, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "why?", "script": "1 / 0"}])
    settings = (f"data.train={rows}", f"rollout.episode={AGENTS}:obey")
    with pytest.raises(UserError, match=r"Every episode failed.*ZeroDivisionError"):
        export(qwen, "nvfp4", tmp_path / "export", *settings)


def test_a_real_model_with_no_data_is_refused_before_its_weights_are_read(qwen, tmp_path):
    (qwen / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"Set data\.train"):
        export_model(tiny_config(f"model.path={qwen}"), "nvfp4", tmp_path / "export", 8)
    assert list(tmp_path.iterdir()) == [qwen]


def test_the_token_limit_bounds_long_responses_and_the_seed_decides_them(
    qwen, prompts, tmp_path, capfd
):
    def scales(name, seed):
        long = ("rollout.max_new_tokens=20480", "rollout.ignore_eos=true", f"run.seed={seed}")
        config = tiny_config(f"model.path={qwen}", f"data.train={prompts}", *long)
        export_model(config, "nvfp4", tmp_path / name, calibration_rows=3, calibration_tokens=5)
        return [t.item() for n, t in read_tensors(tmp_path / name).items() if "input_scale" in n]

    assert scales("first", 1) == scales("again", 1) != scales("other", 2)
    assert "Sampled 15 tokens" in capfd.readouterr().err


def test_a_run_is_calibrated_with_its_own_data_and_response_length(qwen, prompts, tmp_path, capfd):
    settings = (f"model.path={qwen}", f"data.train={prompts}", "rollout.max_new_tokens=1")
    train(tiny_config(*settings, f"run.dir={tmp_path / 'run'}", "run.steps=1"))
    config = load_config(None, [f"model.path={tmp_path / 'run'}"])
    export_model(config, "nvfp4", tmp_path / "export", 3)
    assert "3 responses to riddles\nSampled 3 tokens" in capfd.readouterr().err


def test_a_run_with_episodes_needs_its_config_since_a_checkpoint_never_runs_code(
    qwen, prompts, tmp_path
):
    run, episode = tmp_path / "run", f"rollout.episode={AGENTS}:converse"
    settings = (f"model.path={qwen}", f"data.train={prompts}", episode)
    train(tiny_config(*settings, f"run.dir={run}", "run.steps=1"))
    with pytest.raises(UserError, match=r"step-000001/config\.yaml"):
        export(run, "nvfp4", tmp_path / "export")
    config = load_config(run / "checkpoints/step-000001/config.yaml", [f"model.path={run}"])
    export_model(config, "nvfp4", tmp_path / "export", 2)
    assert first_scale(tmp_path / "export") > 0


def test_a_mix_is_calibrated_on_each_tasks_share_with_its_own_limit(qwen, prompts, tmp_path, capfd):
    riddles = f"tasks.riddles={{weight: 3, data: {{train: {prompts}}}}}"
    settings = (riddles, "tasks.digits.rollout.max_new_tokens=2", "rollout.max_new_tokens=1")
    run = (f"model.path={qwen}", f"run.dir={tmp_path / 'run'}", "run.steps=1")
    train(tiny_config(*settings, *run))
    config = load_config(None, [f"model.path={tmp_path / 'run'}", "rollout.ignore_eos=true"])
    export_model(config, "nvfp4", tmp_path / "export", 4)
    said = "1 responses to next-digit\nCalibrating on 3 responses to riddles\nSampled 2 tokens"
    assert f"{said}\nSampled 3 tokens" in capfd.readouterr().err
