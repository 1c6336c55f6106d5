import json

import pytest
from transformers import AutoTokenizer

from megatron_fp4.data import Tokenizer, load_tokenizer
from megatron_fp4.errors import UserError


@pytest.mark.parametrize("model_type", [None, "qwen3_moe", "granitemoe"])
@pytest.mark.parametrize(
    ("name", "text", "ids", "size"),
    [
        ("bytes", " é e\u0301 .\n😀", list(" é e\u0301 .\n😀".encode()), 257),
        ("digits", "407+86=", [4, 0, 7, 10, 8, 6, 11], 13),
    ],
)
def test_a_builtin_is_the_same_after_saving(name, text, ids, size, model_type, tmp_path):
    built = load_tokenizer(name)
    built.save(tmp_path)
    if model_type:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    for tokenizer in [built, load_tokenizer(str(tmp_path))]:
        assert (tokenizer.vocab_size, tokenizer.eos_ids) == (size, (size - 1,))
        assert tokenizer.encode(text) == ids
        assert tokenizer.decode([*ids, size - 1, size, 10**6]) == text


def test_digits_refuses_text_outside_its_alphabet():
    with pytest.raises(UserError, match=r"'1 \+ 1'.*model\.tokenizer"):
        load_tokenizer("digits").encode("1 + 1")


def test_decode_keeps_think_tags_even_when_they_are_special(byte_tokenizer, tmp_path):
    byte_tokenizer.save(tmp_path)
    backend = AutoTokenizer.from_pretrained(tmp_path)
    backend.add_tokens(["<think>"], special_tokens=True)
    assert Tokenizer(backend).decode([257, 65, 256]) == "<think>A"


def test_eos_ids_of_the_generation_config_count_and_survive_saving(byte_tokenizer, tmp_path):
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


def test_the_fingerprint_survives_saving_and_tells_tokenizers_apart(
    byte_tokenizer, chat_tokenizer, tmp_path
):
    tokenizers = [byte_tokenizer, chat_tokenizer, load_tokenizer("digits")]
    assert len({tokenizer.fingerprint for tokenizer in tokenizers}) == 3
    for index, tokenizer in enumerate(tokenizers):
        tokenizer.save(tmp_path / str(index))
        assert load_tokenizer(str(tmp_path / str(index))).fingerprint == tokenizer.fingerprint
