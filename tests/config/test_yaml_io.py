import pytest
import yaml as yaml_1_1
from hypothesis import example, given
from hypothesis import strategies as st

from megatron_fp4 import UserError, load_config
from megatron_fp4.config.yaml_io import dump_yaml, parse_yaml


def alias_bomb(first, later):
    """Return an alias bomb: forty anchors, each of which holds the one before it twice."""
    lines = [f"a0: &a0 {first}"]
    lines += [f"a{i}: &a{i} {later.replace('*', f'*a{i - 1}')}" for i in range(1, 40)]
    return "\n".join(lines)


REFUSED = {
    "two blocks": ("optim:\n  lr: 1\noptim:\n  eps: 1", "line 3: optim is already set on line 1"),
    "two keys": ("optim:\n  lr: 1\n  lr: 2", "line 3: optim.lr is already set on line 2"),
    "two spellings": ("optim.lr: 1\noptim:\n  lr: 2", "line 3: optim.lr is already set"),
    "backspace": ('data:\n  system_prompt: "Use \\boxed{}"', r"line 2: .*\\boxed.*single quotes"),
    "form feed": ('data:\n  system_prompt: "\\frac12"', r"line 2: .*\\frac"),
    "tab": ('data:\n  system_prompt: "2 \\times 3"', r"line 2: .*\\times"),
    "on": ("algorithm:\n  kl_coef: on", "line 2: algorithm.kl_coef='on': .*number"),
    "true": ("run:\n  steps: true", "line 2: run.steps='true': .*integer"),
    "base 60": ("run:\n  steps: 1:30", "line 2: run.steps='1:30'"),
    "unknown": ("run:\n\n  step: 1", "line 3: There is no key run.step"),
    "aliases": (alias_bomb("[x, x]", "[*, *]"), "line .*more than 20,000 values"),
    "merges": (alias_bomb("{x: 1}", "{<<: [*, *]}"), "line .*more than 20,000 values"),
    "long aliases": (alias_bomb("x" * 100_000, "[*, *]"), "line .*1,048,576 characters"),
    # The closing bracket is missing, so a parser that read to the end would give another error.
    "long list": ("data.train: [" + "x," * 400_000, "line 1: .*more than 20,000 values"),
    "cycle": ("data: &a {train: [*a]}", "line 1: .*nested more than 32"),
    "deep": ("data: " + "[" * 5000 + "]" * 5000, "line 1: .*nested more than 32"),
    "deep key": ("a." * 5000 + "a: 1", "not valid YAML"),
    "large": ("#" * 2_000_000, "larger than 1,048,576 bytes"),
    "date": ("data.chat_template_args.day: 2025-13-01", "line 1 is not valid YAML"),
    "syntax": ("run:\n  steps: [1\noptim: 2", "not valid YAML.* at line 2"),
    "boolean": ("reward.kwargs: {a: !!bool x}", "line 1 is not valid YAML"),
    "version": ("%YAML 1.3\n---\nrun.steps: 3", "not valid YAML"),
    "tag": ("run.steps: !!python/name:os.getcwd ''", "not valid YAML"),
}


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "a.yaml").write_text(text, encoding)
        return load_config(tmp_path / "a.yaml")

    return load


@pytest.mark.parametrize("case", REFUSED)
def test_an_ambiguous_oversized_or_invalid_file_is_refused_by_name(case, load):
    text, message = REFUSED[case]
    with pytest.raises(UserError, match=rf"a\.yaml.*{message}"):
        load(text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=" + "[" * 5000, "nested more than 32"),
        ("data.chat_template_args" + ".a" * 5000 + "=1", "more than 32 parts"),
        ("data.chat_template_args={a: 1, a: 2}", "a is already set"),
    ],
    ids=["deep value", "deep key", "two keys"],
)
def test_overrides_have_the_same_limits_as_files(override, message):
    with pytest.raises(UserError, match=message):
        load_config(None, [override])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_are_read_by_their_keys_type_in_every_encoding(load, encoding):
    config = load(
        "rollout: &sampling {max_new_tokens: 010, temperature: .5}\n"
        "eval: {<<: *sampling, temperature: 0}\n"
        "run: {steps: 1.0e+3, dir: 2025-01-01, seed: 0x10}\n"
        "data:\n"
        "  shuffle: &no off\n"
        "  prompt_key: no\n"
        "  answer_key: 1.10\n"
        "  chat_template_args: {enable_thinking: *no}\n"
        '  system_prompt: "é\\nthen \\\\boxed{}"\n',
        encoding,
    )
    assert (config.eval.max_new_tokens, config.eval.temperature) == (10, 0)
    assert (config.run.steps, config.run.seed, str(config.run.dir)) == (1000, 16, "2025-01-01")
    assert (config.data.prompt_key, config.data.answer_key) == ("no", "1.10")
    assert config.data.shuffle is config.data.chat_template_args["enable_thinking"] is False
    assert config.data.system_prompt == "é\nthen \\boxed{}"


def test_free_form_values_keep_yaml_1_1s_booleans_and_gain_1_2s_numbers(load):
    config = load("reward.kwargs: {a: no, b: 'no', c: On, n: y, d: 1e-3, e: -.5, f: 1:30, g: 007}")
    booleans = {"a": False, "b": "no", "c": True, "n": "y"}
    assert config.reward.kwargs == booleans | {"d": 0.001, "e": -0.5, "f": "1:30", "g": "007"}


TRICKY = ["no", "y", "02139", "010", "0o7", "1:30", "2025-01-01", "._", "null", "", "a\n b ", 1e-6]


def test_values_that_a_yaml_1_1_writer_stored_are_read_unchanged():
    """Released runs wrote their configs with PyYAML."""
    assert parse_yaml(yaml_1_1.safe_dump(TRICKY), "stored") == TRICKY


@given(st.lists(st.text("019.-+_eo: \n\\'\x85é") | st.floats(allow_nan=False) | st.integers()))
@example([*TRICKY, "12e3", "-.5", 1e22, True, None])
def test_written_values_are_read_back_unchanged_under_yaml_1_1_and_1_2(values):
    text = dump_yaml({"values": values})
    assert yaml_1_1.safe_load(text) == {"values": values}
    assert parse_yaml(text, "written", check_escapes=False) == {"values": values}
