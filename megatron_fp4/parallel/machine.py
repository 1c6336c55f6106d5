"""Check and configure this rank's machine, before the process groups start.

An environment variable that the user has set always overrides a default here.
"""

import os
import socket
import stat
import tempfile
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from megatron_fp4.errors import UserError

_TIMEOUT = "MEGATRON_FP4_TIMEOUT_MINUTES"
# The default is long because a rank may wait in a collective for a whole rollout, save or download.
_DEFAULT_TIMEOUT_MINUTES = 360
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


def timeout() -> timedelta:
    """Return how long a rank waits for the others in a collective before it fails."""
    minutes = os.environ.get(_TIMEOUT) or str(_DEFAULT_TIMEOUT_MINUTES)
    if not minutes.isdecimal() or not 0 < int(minutes) < 10**6:
        raise UserError(f"{_TIMEOUT}={minutes} must be a whole number from 1 to 999999.")
    return timedelta(minutes=int(minutes))


def refuse_unwanted_cpu() -> None:
    """Refuse to run on the CPU if the job was meant for a GPU. Call this when torch sees none."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    granted = os.environ.get("SLURM_GPUS_ON_NODE", "0")
    if granted not in ("", "0"):
        evidence = f"Slurm granted GPUs (SLURM_GPUS_ON_NODE={granted})"
    elif has_nvidia_card():
        evidence = "This machine has an NVIDIA card"
    else:
        return
    raise UserError(
        f"{evidence}, but torch {torch.__version__}, built for CUDA {torch.version.cuda}, sees "
        f"none: {_why_no_gpu()}\n"
        "Install a torch that is built for the CUDA version that nvidia-smi shows, or update the "
        "driver. A container must be started with its GPUs. To run on the CPU on purpose, set "
        "CUDA_VISIBLE_DEVICES to nothing."
    )


def has_nvidia_card(root: Path = Path("/")) -> bool:
    """Look for a GPU on the PCI bus, which needs no driver, and in /dev, for sandboxes."""
    return any(root.glob("dev/nvidia[0-9]*")) or any(
        vendor.read_text().strip() == _NVIDIA
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in root.glob("sys/bus/pci/devices/*/vendor")
    )


def _why_no_gpu() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # A CPU-only build fails an assertion.
        return str(error).strip()
    return "torch.cuda.device_count() is 0."


def set_gpu_defaults() -> None:
    """Set Triton's and NCCL's variables. Call this before any compile, and before NCCL starts."""
    # Triton's default cache is in the home folder. That is often on a network file system, where
    # ranks that compile at the same time fail.
    if not {"TRITON_CACHE_DIR", "TRITON_HOME"} & os.environ.keys():
        os.environ["TRITON_CACHE_DIR"] = str(_private_folder("megatron-fp4-triton"))
    # The kernels were measured with FP fusion on. Triton 3.10 is to turn it off by default.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    # NCCL registers the buffers of a collective in a CUDA graph, which fails for remappable memory.
    allocator = (os.environ.get(f"PYTORCH{part}_ALLOC_CONF", "") for part in ("", "_CUDA"))
    if "expandable_segments:True" in ",".join(allocator).replace(" ", ""):
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")


def _private_folder(name: str) -> Path:
    """Return a temporary folder that only this user can write to, since code is loaded from it."""
    folder = Path(tempfile.gettempdir(), f"{name}-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise UserError(f"Another user can write to {folder}. Set TRITON_CACHE_DIR to your own.")
    return folder


def choose_gloo_interface(store: dist.Store, is_last_rank: bool) -> str:
    """Make gloo listen on an interface that the other nodes can reach, and return its name.

    By default gloo uses the address of the host name, which may be loopback. This uses the route to
    the master instead. On the master's own node that route may be loopback too, and then the route
    to the last rank's node is used.
    """
    address = _local_address_towards(os.environ["MASTER_ADDR"])
    if is_last_rank:
        store.set("address", address)
    if ip_address(address).is_loopback:
        address = _local_address_towards(store.get("address").decode())
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return os.environ.get("GLOO_SOCKET_IFNAME", "the host name's interface")


def _local_address_towards(host: str) -> str:
    """Return the local address of the route to `host`. Connecting a UDP socket sends nothing."""
    family, kind, _, _, target = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return probe.getsockname()[0]
