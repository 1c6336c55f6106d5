import json

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from megatron_fp4.chat import Tokenizer, load_tokenizer
from megatron_fp4.config.model import ModelConfig
from megatron_fp4.errors import UserError
from megatron_fp4.weights.source import find_model
from tests.support.chat_templates import PLAIN, UNCLOSED
from tests.support.mislabelled import publish_mislabelled_tokenizer


@pytest.fixture(scope="module")
def byte_tokenizer():
    return load_tokenizer("bytes")


@pytest.mark.parametrize("model_type", [None, "qwen3_moe", "granitemoe", "qwen2", "llama"])
@pytest.mark.parametrize(
    ("name", "text", "ids", "size"),
    [
        ("bytes", " é e\u0301 .\n😀", list(" é e\u0301 .\n😀".encode()), 257),
        ("digits", "407+86=", [4, 0, 7, 10, 8, 6, 11], 13),
    ],
)
def test_a_builtin_tokenizer_is_unchanged_by_saving_and_loading(
    name, text, ids, size, model_type, tmp_path
):
    built = load_tokenizer(name)
    built.save(tmp_path)
    if model_type:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    for tokenizer in [built, load_tokenizer(str(tmp_path))]:
        assert (tokenizer.vocab_size, tokenizer.eos_ids) == (size, (size - 1,))
        assert tokenizer.encode(text) == ids
        assert tokenizer.decode([*ids, size - 1, size, 10**6]) == text


def test_the_digits_tokenizer_refuses_text_outside_its_alphabet():
    with pytest.raises(UserError, match=r"'1 \+ 1'.*model\.tokenizer"):
        load_tokenizer("digits").encode("1 + 1")


def test_decode_keeps_think_tags_even_when_they_are_special(byte_tokenizer, tmp_path):
    byte_tokenizer.save(tmp_path)
    backend = AutoTokenizer.from_pretrained(tmp_path)
    backend.add_tokens(["<think>"], special_tokens=True)
    assert Tokenizer(backend).decode([257, 65, 256]) == "<think>A"


def test_eos_ids_include_the_generation_configs_and_survive_saving(byte_tokenizer, tmp_path):
    byte_tokenizer.save(tmp_path / "a")
    (tmp_path / "a" / "generation_config.json").write_text('{"eos_token_id": [10, 256]}')
    load_tokenizer(str(tmp_path / "a")).save(tmp_path / "b")
    assert load_tokenizer(str(tmp_path / "b")).eos_ids == (256, 10)


@pytest.mark.parametrize(
    ("file", "cause"), [("config.json", "no tokenizer files"), ("tokenizer.json", "Cannot load")]
)
def test_a_folder_without_a_usable_tokenizer_is_refused(file, cause, tmp_path):
    (tmp_path / file).write_text('{"model_type": "qwen3_moe"}')
    with pytest.raises(UserError, match=cause):
        load_tokenizer(str(tmp_path))


def test_the_fingerprint_survives_saving_and_tells_tokenizers_apart(byte_tokenizer, tmp_path):
    byte_tokenizer.save(tmp_path / "templated")
    (tmp_path / "templated" / "chat_template.jinja").write_text(PLAIN)
    tokenizers = [
        byte_tokenizer,
        load_tokenizer(str(tmp_path / "templated")),
        load_tokenizer("digits"),
    ]
    assert len({tokenizer.fingerprint for tokenizer in tokenizers}) == 3
    for index, tokenizer in enumerate(tokenizers):
        tokenizer.save(tmp_path / str(index))
        assert load_tokenizer(str(tmp_path / str(index))).fingerprint == tokenizer.fingerprint


@pytest.mark.parametrize(
    ("template", "closing"),
    [
        (PLAIN, ["<|close|>"]),
        (PLAIN.replace("<|close|>", "</answer><|close|>"), ["<|close|>"]),
        (UNCLOSED, ["<|user|>", "<|tool|>"]),
        (PLAIN.replace("<|close|>", "<|endoftext|>"), []),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", []),
    ],
)
def test_a_base_models_reply_also_ends_at_its_templates_closing_token(
    template, closing, byte_tokenizer, tmp_path
):
    byte_tokenizer.save(tmp_path)
    backend = AutoTokenizer.from_pretrained(tmp_path)
    backend.add_tokens(["</answer>"])
    backend.add_tokens(["<|open|>", "<|close|>", "<|user|>", "<|tool|>"], special_tokens=True)
    backend.chat_template = template
    assert Tokenizer(backend).eos_ids == (256, *backend.convert_tokens_to_ids(closing))


@pytest.fixture
def mislabelled(tmp_path, monkeypatch):
    return publish_mislabelled_tokenizer(tmp_path, monkeypatch)


def test_a_tokenizer_that_transformers_corrects_by_name_keeps_its_ids_when_saved(
    mislabelled, tmp_path
):
    folder, name = mislabelled
    source, text, saved = find_model(ModelConfig(path=name)), "Keep my  spaces.", tmp_path / "saved"
    saved.mkdir()
    source.describe_in(saved)  # Checkpoints and exports get their tokenizer from this.
    for tokenizer in (source.tokenizer, *map(load_tokenizer, (name, str(folder), str(saved)))):
        assert tokenizer.encode(text) == list(text.encode())
    assert AutoTokenizer.from_pretrained(saved).encode(text) == list(text.encode())


def test_a_tokenizer_that_loses_spaces_is_refused(mislabelled, tmp_path):
    copy = mislabelled[0].rename(tmp_path / "copy")
    with pytest.raises(UserError, match=r"loses the spaces.*hub name"):
        load_tokenizer(str(copy))


def sentencepiece_tokenizer(*, byte_fallback):
    pieces = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    backend = Backend(models.BPE(vocabulary, [("▁", "a")], byte_fallback=byte_fallback))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"))


def test_text_that_the_tokenizer_would_silently_drop_is_refused():
    tokenizer = sentencepiece_tokenizer(byte_fallback=False)
    assert tokenizer.decode(tokenizer.encode("a b")) == "a b"
    with pytest.raises(UserError, match="no tokens for the 'é' of 'a é b'"):
        tokenizer.encode("a é b")


def test_the_bytes_of_a_texts_tokens_add_up_to_the_text(byte_tokenizer):
    text = " a b\né😀 a"
    for tokenizer in (byte_tokenizer, sentencepiece_tokenizer(byte_fallback=True)):
        ids = [*tokenizer.encode(text), *tokenizer.eos_ids, 10**6]
        assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()
