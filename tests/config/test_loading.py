import re
import traceback

import pytest

from megatron_fp4 import Config, UserError, load_config
from megatron_fp4.config.loading import config_keys, dump_config
from tests.support.runs import ROOT
from tools.config_reference import reference_tables

FILE_ENDINGS = (".py", ".json", ".jsonl", ".yaml", ".safetensors", ".lock")


def test_overrides_win_over_the_file_and_are_read_by_their_keys_type(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("optim:\n  lr: 1e-5\nrun.steps: 3\nrollout:\n")
    overrides = [
        "run.steps=7",
        "data.system_prompt=Answer: yes = 1",
        "learner.freeze=[*.router.*, embedding.*]",
        "data.chat_template_args.enable_thinking=false",
    ]
    config = load_config(path, overrides)
    assert (config.optim.lr, config.run.steps) == (1e-5, 7)
    assert config.data.system_prompt == "Answer: yes = 1"
    assert config.learner.freeze == ["*.router.*", "embedding.*"]
    assert config.data.chat_template_args == {"enable_thinking": False}


def test_an_exponent_is_a_number_in_a_free_form_map_but_text_under_a_text_key(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("reward.kwargs: {tolerance: 1e-3, commit: '12e3'}\nrun.dir: 1e-5")
    config = load_config(path, ["reward.kwargs.scale=2E1"])
    assert config.reward.kwargs == {"tolerance": 0.001, "commit": "12e3", "scale": 20}
    assert config.run.dir.name == "1e-5"
    path.write_text(dump_config(config))
    assert load_config(path) == config


def test_eval_max_new_tokens_defaults_to_the_rollouts_limit():
    long = "rollout.max_new_tokens=9000"
    assert load_config(None, [long]).eval.max_new_tokens == 9000
    assert load_config(None, ["eval.max_new_tokens=7", long]).eval.max_new_tokens == 7


@pytest.mark.parametrize(("recipe", "backward"), [("nvfp4-w4a16", "fp8"), ("bf16", "dequantized")])
def test_an_inherited_fp8_backward_is_dropped_only_under_bf16(tmp_path, recipe, backward):
    (tmp_path / "config.yaml").write_text("precision:\n  backward: fp8\n")
    config = load_config(None, [f"model.path={tmp_path}", f"precision.recipe={recipe}"])
    assert (config.precision.recipe, config.precision.backward) == (recipe, backward)


def test_a_dumped_config_loads_back_equal(tmp_path):
    config = load_config(None, ["optim.lr=3e-7", "data.train=[a.jsonl, b.csv]"])
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "saved.yaml") == config != Config()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lr=1", "Did you mean optim.lr"),
        ("precision.recipe=te-nvfp4", "needs Transformer Engine"),
        ("optim.lr=nan", "finite"),
        ("optim.lr", "section.key=value"),
        ("precision.recipe=fp8", "'nvfp4', 'nvfp4-w4a16'"),
    ],
)
def test_the_error_for_a_wrong_key_or_value_suggests_the_fix(override, message):
    with pytest.raises(UserError, match=message):
        load_config(None, [override])


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        ('reward:\n  kwargs: {api_key: "SECRET}', []),
        ("reward:\n  kwargs:\n    password: !SECRET", []),
        ("reward:\n  kwargs:\n    password: *SECRET", []),
        ("reward:\n  kwargs: SECRET", []),
        ("reward:\n  api_key: SECRET", []),
        ("", ["reward.kwargs={api_key:", "SECRET}"]),
        ("", ["reward.kwargs={api_key: SECRET"]),
        ("", ["reward.kwargs.api_key=", "SECRET"]),
        ("", ["reward.kwargs.api_key", "SECRET"]),
        ("", ["reward.workers.api_key=SECRET"]),
    ],
)
def test_the_error_for_a_broken_config_quotes_no_secret(tmp_path, text, overrides):
    (tmp_path / "a.yaml").write_text(text.replace("SECRET", tmp_path.name[::-1]))
    overrides = [override.replace("SECRET", tmp_path.name[::-1]) for override in overrides]
    with pytest.raises(UserError) as raised:
        load_config(tmp_path / "a.yaml", overrides)
    assert tmp_path.name[::-1] not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_the_examples_are_valid_training_configs(path):
    config = load_config(path)
    if "distill" not in path.stem:
        config.check_trainable()
    assert config.run.dir != Config().run.dir


def test_the_manual_lists_every_key_with_its_default_and_meaning():
    assert reference_tables() in (ROOT / "docs/configuration.md").read_text()


def test_every_key_that_the_manual_mentions_exists():
    pattern = rf"`((?:{'|'.join(Config.model_fields)})\.[a-z_0-9]+)[`=]"
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    # In this page's tables, only the last column holds our keys.
    text = re.sub(r"(?m)^\|.*\|(?=[^|]*\|$)", "", (ROOT / "docs/migrating.md").read_text())
    text += "".join(page.read_text() for page in pages if page.name != "migrating.md")
    mentioned = {key for key in re.findall(pattern, text) if not key.endswith(FILE_ENDINGS)}
    assert len(mentioned) > 50
    assert mentioned - set(config_keys()) == set()
