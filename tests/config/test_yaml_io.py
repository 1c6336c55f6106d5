import pytest

from megatron_fp4 import UserError, load_config


def doubling(first, later):
    """Forty anchors, each of which holds the one before it twice."""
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
    "aliases": (doubling("[x, x]", "[*, *]"), "line .*more than 20,000 values"),
    "merges": (doubling("{x: 1}", "{<<: [*, *]}"), "line .*more than 20,000 values"),
    "long aliases": (doubling("x" * 100_000, "[*, *]"), "line .*1,048,576 characters"),
    # Its last bracket is missing, which a parser that read to the end would complain of.
    "long list": ("data.train: [" + "x," * 400_000, "line 1: .*more than 20,000 values"),
    "cycle": ("data: &a {train: [*a]}", "line 1: .*nested more than 32"),
    "deep": ("data: " + "[" * 5000 + "]" * 5000, "line 1: .*nested more than 32"),
    "deep key": ("a." * 5000 + "a: 1", "not valid YAML"),
    "large": ("#" * 2_000_000, "larger than 1,048,576 bytes"),
    "date": ("data.chat_template_args.day: 2025-13-01", "not valid YAML"),
    "tag": ("run.steps: !!python/name:os.getcwd ''", "not valid YAML"),
}


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "a.yaml").write_text(text, encoding)
        return load_config(tmp_path / "a.yaml")

    return load


@pytest.mark.parametrize("case", REFUSED)
def test_what_yaml_would_lose_misread_or_choke_on_is_refused(case, load):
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
def test_overrides_have_the_same_limits(override, message):
    with pytest.raises(UserError, match=message):
        load_config(None, [override])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_mean_what_they_say(load, encoding):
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
