import pytest

from megatron_fp4.redaction import redact, redacted_keys

SECRET = "Zq7-planted-4711"


@pytest.mark.parametrize(
    "kwargs",
    [
        *(
            {name: SECRET}
            for name in ("api_key", "apiKey", "OPENAI_API_KEY", "judge_key", "key", "hf_token")
        ),
        *({name: SECRET} for name in ("token", "password", "client_secret", "api_key_2")),
        {"api_keys": [SECRET, SECRET]},
        {"auth": ["user", SECRET]},
        {"judges": [{"client": {"access_token": SECRET}}]},
        {"headers": {"Authorization": f"Bearer {SECRET}"}},
        {"extra_headers": {"X-Tenant": SECRET}},
        {"headers": [["X-Api-Key", SECRET]]},
        {"headers": [{"name": "X-Api-Key", "value": SECRET}]},
        {"headers": [f"Authorization: Bearer {SECRET}"]},
        {"url": f"https://user:{SECRET}@judge.example/v1"},
        {"url": f"https://{SECRET}@judge.example"},
        {"url": f"https://judge.example/v1?model=a&api-key={SECRET}#top"},
        {"url": f"https://judge.example/v1?key={SECRET}"},
        {"url": f"https://judge.example/v1?token={SECRET}"},
        {"weights": {f"https://user:{SECRET}@judge.example": 1}},
        {"dsn": f"host=db password={SECRET} port=5432"},
        {"command": ["judge", "--api-key", SECRET]},
        {"body": f'{{"token": "{SECRET}"}}'},
        {"unnamed": f"sk-proj-{SECRET}"},
        {f"api_key:{SECRET}": None},
    ],
    ids=str,
)
def test_a_secret_is_redacted_wherever_it_stands(kwargs):
    redacted = redact({"reward": {"kwargs": kwargs}})
    assert SECRET not in str(redacted)
    assert [key.startswith("reward.kwargs") for key in redacted_keys(redacted)] == [True]
    assert redact(redacted) == redacted


def test_settings_that_only_resemble_secrets_are_kept():
    kwargs = {
        "max_tokens": 512,
        "answer_key": "reward_model.ground_truth",
        "eos_token": "END",
        "tool_call_token": "<tool_call>",
        "stop_tokens": ["a", "b"],
        "cost_per_token": 0.1,
        "use_auth_token": False,
        "api_key": None,
        "api_key_env": "JUDGE_KEY",
        "tokenizer": "owner/DeepSeekR1DistillQwen15BInstruct",
        "author": "Ada",
        "pass_at_k": 8,
        "columns": ["key", "answer"],
        "headers": {"Content-Type": "application/json"},
        "url": "http://judge.example:8000/v1/chat/completions?api-version=2024-02-01",
        "rubric": "Basic arithmetic. Answer key: 42. Use sorted(xs, key=len).",
    }
    assert redact(kwargs) == kwargs


def test_a_url_keeps_everything_but_its_secrets():
    url = f"https://user:{SECRET}@judge.example/v1?key={SECRET}&model=a"
    assert redact(url) == "https://<secret>@judge.example/v1?key=<secret>&model=a"
