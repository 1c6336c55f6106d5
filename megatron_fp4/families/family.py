"""The record that each family's file defines."""

from collections.abc import Callable
from dataclasses import dataclass, field

from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.hf_config import HFConfig


@dataclass(frozen=True)
class Family:
    """The models of one `model_type`, which transformers loads as `hf_class`.

    read: turns a `config.json` into an `Architecture`. It refuses unsupported options by name.
    defaults: transformers' values for keys that a `config.json` may leave out.
    experts_key: the config key for the number of experts, or None in a dense family.
    width_key: the config key for an expert's intermediate size, or a dense MLP's.
    mtp_keys: the config keys that count multi-token prediction layers. An export sets them to 0.
    sglang_drops_prefix: whether SGLang names the layers `layers.N`, without `model.`.
    """

    name: str
    model_type: str
    hf_class: str
    read: Callable[[HFConfig], Architecture]
    defaults: HFConfig = field(default_factory=dict)
    experts_key: str | None = None
    width_key: str = "intermediate_size"
    mtp_keys: tuple[str, ...] = ()
    sglang_drops_prefix: bool = False
