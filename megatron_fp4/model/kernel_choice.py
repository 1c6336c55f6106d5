"""Choose the kernel path, after running its start-up check on this GPU."""

import functools
from collections.abc import Callable

import torch
import triton

from megatron_fp4.errors import UserError
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.delta_net import DeltaNet
from megatron_fp4.parallel import world
from megatron_fp4.terminal import say, warn
from megatron_fp4_kernels.runtime.kernel_path import (
    KernelPath,
    choose_path,
    kernel_path,
    using_path,
)
from megatron_fp4_kernels.runtime.triton_compat import FIRST_SAFE_ON_TCGEN05, races_on
from megatron_fp4_kernels.selfcheck import (
    DeltaNetShape,
    Finding,
    OperatorShape,
    check_experts,
    check_operators,
)


@functools.cache
def choose_kernels(architecture: Architecture) -> KernelPath:
    """Select the kernel path that passes its check on all ranks. Every rank must call this."""
    cards = world.gather(card_name())
    if len(set(cards)) > 1:
        warn(f"The ranks run on {sorted(set(cards))}. Bits are equal only on one kind of device.")

    def faults(path: KernelPath) -> list[str]:
        by_rank = enumerate(world.gather(findings_on(path, architecture)))
        return [f"rank {rank}: {line}" for rank, found in by_rank for line in _faults(found)]

    path = _first_passing_path(faults)
    say(f"Kernels: {path.value}, on {len(cards)} × {cards[0]}")
    return path


@functools.cache
def choose_expert_kernels(hidden: int, width: int) -> KernelPath:
    """Select the kernel path for the drop-in experts, checking only their kernels on this rank."""
    path = _first_passing_path(lambda _: _faults(check_experts(hidden, width, world.device())))
    say(f"NVFP4 experts: {path.value}, on {card_name()}")
    return path


@functools.cache
def findings_on(path: KernelPath, model: Architecture) -> list[Finding]:
    """Run the start-up check of `path` on this rank, at the shapes of `model`."""
    nets = (
        DeltaNetShape(net.key_heads, net.values_per_key, net.head_dim, net.taps)
        for net in model.mixers
        if isinstance(net, DeltaNet)
    )
    shape = OperatorShape(
        model.hidden_size,
        model.expert_width,
        model.kv_heads,
        model.q_heads_per_kv,
        model.head_dim,
        next(nets, None),
    )
    with using_path(path):
        return check_operators(shape, world.device())


def card_name() -> str:
    return torch.cuda.get_device_name() if world.device().type == "cuda" else "CPU"


def check_compiler() -> None:
    """Refuse a Triton version that generates races for this GPU. The check could miss them."""
    device = world.device()
    if device.type == "cuda" and races_on(torch.cuda.get_device_capability(device)):
        needed = ".".join(map(str, FIRST_SAFE_ON_TCGEN05))
        raise UserError(
            f"Triton {triton.__version__} leaves barriers out of its code for the {card_name()}, "
            f"so results could change from launch to launch. Use Triton {needed} or later: a "
            "newer container, or `pip install --upgrade torch`, which brings its own."
        )


def _first_passing_path(faults_of: Callable[[KernelPath], list[str]]) -> KernelPath:
    """Try the native FP4 path, then BF16 tensor cores with a warning, and then raise."""
    check_compiler()
    path = kernel_path(world.device())
    if path is KernelPath.FP4_CORES and (faults := "\n".join(faults_of(path))):
        warn(f"The native FP4 kernels failed their check, so BF16 tensor cores run:\n{faults}")
        choose_path(path := KernelPath.BF16_CORES)
    if path is KernelPath.BF16_CORES and (faults := "\n".join(faults_of(path))):
        raise UserError(
            f"The kernels failed their start-up check on {card_name()}:\n{faults}\n"
            "They need a Hopper or Blackwell card. If this is one, please send us what "
            "`megatron-fp4 doctor` prints."
        )
    return path


def _faults(findings: list[Finding]) -> list[str]:
    return [f"{finding.name} {finding.fault}" for finding in findings if finding.fault]
