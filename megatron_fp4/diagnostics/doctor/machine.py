"""The part of `doctor` to attach to a bug report: software, GPU and the kernels' self-check."""

import os
import platform
import textwrap
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import torch

from megatron_fp4.config.schema import Config
from megatron_fp4.errors import UserError
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.model.kernel_choice import card_name, check_compiler, findings_on
from megatron_fp4.parallel import world
from megatron_fp4.terminal import printable
from megatron_fp4.weights.source import find_model
from megatron_fp4_kernels.runtime.kernel_path import KernelPath, kernel_path

_PACKAGES = (
    "megatron-fp4", "megatron-core", "torch", "triton", "transformers", "transformer-engine", "apex"
)  # fmt: skip
# The report shows only these environment variables, which are known to hold no secret.
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES", "GLOO_SOCKET_IFNAME", "NCCL_GRAPH_REGISTER", "NCCL_SOCKET_IFNAME",
    "NVIDIA_PYTORCH_VERSION", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF",
    "TRITON_DEFAULT_FP_FUSION", "TRITON_PTXAS_PATH",
)  # fmt: skip
_DRIVER = Path("/proc/driver/nvidia/version")


def machine_report(config: Config) -> str:
    """Return the report. If a run would be refused, the reason becomes its last section."""
    sections = {"Software": list(_software())}
    try:
        model = find_model(config.model).architecture
        model.check_layout(config.parallel, world.size())
        world.start(config.parallel)
        sections["Hardware"] = list(_hardware())
        check_compiler()
        sections |= _checks(model)
    except (UserError, torch.OutOfMemoryError) as error:
        sections["Refused"] = [str(error)]
    text = "\n\n".join(
        f"{title}\n{textwrap.indent('\n'.join(lines), '  ')}" for title, lines in sections.items()
    )
    return printable(text)


def _software() -> Iterator[str]:
    yield f"Python {platform.python_version()} on {platform.platform()}"
    for package in _PACKAGES:
        found = next(iter(metadata.distributions(name=package)), None)
        yield f"{package} {found.version if found else 'is not installed'}"
    yield f"torch is built for CUDA {torch.version.cuda}"
    if _DRIVER.exists():
        yield _DRIVER.read_text().partition("\n")[0]
    yield from (f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ)


def _hardware() -> Iterator[str]:
    yield f"{world.size()} × {card_name()}"
    if world.device().type == "cuda":
        card = torch.cuda.get_device_properties(world.device())
        yield (
            f"sm_{card.major}{card.minor}, {card.multi_processor_count} multiprocessors, "
            f"{card.total_memory / 2**30:.0f} GiB"
        )


def _checks(model: Architecture) -> dict[str, list[str]]:
    """Run the self-check on each kernel path that this GPU supports, and list the results."""
    paths = {
        KernelPath.REFERENCE: [],
        KernelPath.BF16_CORES: [KernelPath.BF16_CORES],
        KernelPath.FP4_CORES: [KernelPath.FP4_CORES, KernelPath.BF16_CORES],
    }[kernel_path(world.device())]
    return {
        f"Start-up check: {path.value}": [
            f"FAILED {name} {fault}" if fault else f"ok     {name}, {error:.1e} from its reference"
            for name, error, fault in findings_on(path, model)
        ]
        for path in paths
    }
