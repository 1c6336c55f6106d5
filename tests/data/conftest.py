import json
from functools import cache

import pytest

from megatron_fp4.chat import load_tokenizer
from megatron_fp4.config.data import DataConfig
from megatron_fp4.data import PromptSet

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    "[{{ m.role }}{% if 'name' in m %} {{ m.name }}{% endif %}]{{ m.content }}"
    "{% endfor %}"
    "{% if dated %}{{ strftime_now('%Y-%m-%d') }}{% endif %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
    "{% if enable_thinking %}<think>{% endif %}"
)


@pytest.fixture(scope="session")
def byte_tokenizer():
    return load_tokenizer("bytes")


@pytest.fixture(scope="session")
def with_template(byte_tokenizer, tmp_path_factory):
    """Return a function that gives the byte tokenizer with a chat template."""

    @cache
    def with_template(template):
        folder = tmp_path_factory.mktemp("chat")
        byte_tokenizer.save(folder)
        (folder / "chat_template.jinja").write_text(template)
        return load_tokenizer(str(folder))

    return with_template


@pytest.fixture(scope="session")
def chat_tokenizer(with_template):
    return with_template(TEMPLATE)


@pytest.fixture(scope="session")
def open_set(byte_tokenizer):
    """Return a function that opens a `PromptSet`, with `data.*` settings as keywords."""

    def open_set(*sources, tokenizer=byte_tokenizer, need_answers=True, **settings):
        names, config = [str(source) for source in sources], DataConfig(**settings)
        return PromptSet(names, config, tokenizer, need_answers=need_answers)

    return open_set


@pytest.fixture
def jsonl(tmp_path):
    """Return a function that writes rows to a JSON Lines file and returns its path."""

    def jsonl(*rows, name="rows.jsonl"):
        path = tmp_path / name
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return jsonl
