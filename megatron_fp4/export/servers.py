"""What vLLM and SGLang need in order to load an export, and to compute as training did.

All of it comes from reading the loaders of the versions in `_VERSIONS`. Neither server has run.
"""

import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_fp4.config.recipes import RECIPES
from megatron_fp4.config.schema import Config
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.hf_config import HFConfig
from megatron_fp4.families.mlp import MixtureOfExperts
from megatron_fp4.families.registry import family_of

_VERSIONS = "vLLM 0.36 and SGLang 1.0.1"


class _Options(NamedTuple):
    """The servers' options for one kind of GPU, which `title` names."""

    title: str
    vllm: Sequence[str] = ()
    sglang: Sequence[str] = ()
    sglang_variables: Sequence[str] = ()


_ANY_GPU = _Options("On any GPU")
_HOPPER = _Options("On Hopper, where activations stay in BF16")
_DENSE_W4A4 = _Options("On Blackwell with the calibrated scales, or on Hopper as W4A16")
# On Blackwell, SGLang's default backend would quantise the activations of a W4A16 model.
_MOE_W4A16 = _Options("On Hopper or Blackwell", sglang=["--moe-runner-backend", "marlin"])
# SGLang's `routed` backend takes the routes from the model's own router, whatever its family.
_PER_TOKEN = _Options(
    "On B200 or B300, with an activation scale for each token, as in training",
    vllm=["--quantization-config.moe.activation", "nvfp4_per_token"],
    sglang=["--moe-runner-backend", "flashinfer_trtllm_routed"],
    sglang_variables=["SGLANG_FLASHINFER_NVFP4_PER_TOKEN_ACTIVATION=1"],
)


def matched_by_every_server(excluded: list[str], hf: HFConfig) -> list[str]:
    """Widen ModelOpt's exclusion patterns where a server gives the modules other names.

    Other families keep ModelOpt's own spelling, which is the one that the servers are tested with.
    """
    if not family_of(hf).sglang_drops_prefix:
        return excluded
    return [pattern.replace("model.layers.", "*layers.") for pattern in excluded]


def serving_commands(
    folder: Path, architecture: Architecture, config: Config, *, is_nvfp4: bool
) -> Iterator[str]:
    """Yield the lines that tell the user how to serve the export in `folder`."""
    both = _options_of_both(config)
    mlps = [layer.mlp for layer in architecture.stack]
    has_shared_expert = any(isinstance(mlp, MixtureOfExperts) and mlp.shared for mlp in mlps)
    # SGLang would load GLM's BF16 shared expert into the buffer of the NVFP4 experts.
    unfused = ["--disable-shared-experts-fusion"] if is_nvfp4 and has_shared_expert else []
    yield f"To serve it nearest to training (read in {_VERSIONS}, but never run):"
    for options in _options_by_gpu(architecture, config) if is_nvfp4 else [_ANY_GPU]:
        vllm = ["vllm", "serve", str(folder), *options.vllm, *both]
        sglang = ["sglang", "serve", str(folder), *options.sglang, *unfused, *both]
        yield f"{options.title}:"
        yield f"  {shlex.join(vllm)}"
        yield f"  {shlex.join([*options.sglang_variables, *sglang])}"
    if not is_nvfp4 and RECIPES[config.precision.recipe].fp4_weights:
        yield "These compute in BF16. If the model trained in NVFP4, --format nvfp4 is nearer."


def _options_by_gpu(architecture: Architecture, config: Config) -> list[_Options]:
    if RECIPES[config.precision.recipe].fp4_activations:
        return [_DENSE_W4A4] if architecture.is_dense else [_PER_TOKEN, _HOPPER]
    return [_Options(_MOE_W4A16.title) if architecture.is_dense else _MOE_W4A16]


def _options_of_both(config: Config) -> list[str]:
    options = []
    if config.precision.kv_cache == "fp8":
        # Training's scales are powers of two, so the servers' default scale of 1 rounds to the same
        # values within E4M3's normal range. Any other scale, even one for each token, would not.
        options += ["--kv-cache-dtype", "fp8_e4m3"]
    if arguments := config.data.model_dump(mode="json")["chat_template_args"]:
        options += ["--default-chat-template-kwargs", json.dumps(arguments)]
    return options
