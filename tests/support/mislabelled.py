"""A hub model whose byte-level tokenizer names a SentencePiece class, and so loses spaces."""

import json

from megatron_fp4.chat import load_tokenizer

# transformers corrects the tokenizer of a model with this name.
NAME = "deepseek-ai/DeepSeek-R1-Distill-Llama-8B"


def publish_mislabelled_tokenizer(cache, monkeypatch):
    """Put it on a mock hub, and return its folder in the `cache` and its name."""
    folder = cache / f"models--{NAME.replace('/', '--')}" / "snapshots" / ("0" * 40)
    load_tokenizer("bytes").save(folder)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    settings = {"tokenizer_class": "LlamaTokenizerFast", "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: folder)
    return folder, NAME
