"""Read and validate a `config.json`, as transformers 4 or 5 writes it."""

from collections.abc import Iterator
from typing import Any

from megatron_fp4.errors import UserError

HFConfig = dict[str, Any]
_OUTER_KEYS = ("tie_word_embeddings",)


def text_model(hf: HFConfig) -> HFConfig:
    """Return the text model's keys. A multimodal config nests them in `text_config`."""
    text = hf.get("text_config")
    if not isinstance(text, dict):
        return hf
    return text | {key: hf[key] for key in _OUTER_KEYS if key in hf}


def with_text_keys(hf: HFConfig, changes: HFConfig) -> HFConfig:
    """Return `hf` with `changes` applied where transformers looks for the text model's keys."""
    if not isinstance(hf.get("text_config"), dict):
        return hf | changes
    outer = {key: value for key, value in changes.items() if key in hf or key in _OUTER_KEYS}
    text: HFConfig = (hf | outer)["text_config"]
    inner = {key: value for key, value in changes.items() if key in text or key not in outer}
    return hf | outer | {"text_config": text | inner}


def require(hf: HFConfig, **supported: Any) -> None:
    """Refuse, by name, an option that is set to anything but its `supported` value."""
    for key, value in supported.items():
        if (hf.get(key) or value) != value:
            raise UserError(f"The model has {key}={hf[key]!r}. Only {value!r} is supported.")


def check_counts(hf: HFConfig, *keys: str | None) -> None:
    """Refuse any of `keys` that is present and is not a positive integer."""
    for key, value in hf.items():
        if key in keys and not (type(value) is int and value > 0):
            raise UserError(f"The model has {key}={value!r}. It must be a whole number above 0.")


def config_warnings(hf: HFConfig) -> Iterator[str]:
    """Yield a warning for each setting that does not have the effect that it seems to have."""
    if dropout := hf.get("attention_dropout"):
        yield (
            f"The model's attention_dropout={dropout} is not applied, because the learner must "
            "compute the policy that was sampled."
        )
    scaling, base = hf.get("rope_scaling"), (hf.get("rope_parameters") or {}).get("rope_theta")
    if scaling and base and "rope_theta" not in hf | scaling:
        yield (
            f"As in transformers, rope_scaling replaces all of rope_parameters, so its "
            f"rope_theta={base} is lost. Give rope_scaling a rope_theta."
        )
