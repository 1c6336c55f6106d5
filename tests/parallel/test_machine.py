import os
import tempfile
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from megatron_fp4 import UserError
from megatron_fp4.config.model import ParallelConfig
from megatron_fp4.parallel import machine, world

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040)."


@pytest.fixture
def variables(monkeypatch, tmp_path):
    """Give `machine` an empty environment and a fresh temporary folder."""
    monkeypatch.setattr(machine, "os", SimpleNamespace(environ={}, getuid=os.getuid))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return machine.os.environ


@pytest.mark.parametrize(
    ("settings", "has_card", "evidence"),
    [
        ({"SLURM_GPUS_ON_NODE": "8"}, False, "SLURM_GPUS_ON_NODE=8"),
        ({}, True, "has an NVIDIA card"),
        ({"CUDA_VISIBLE_DEVICES": "9"}, True, "has an NVIDIA card"),
        ({"CUDA_VISIBLE_DEVICES": "", "SLURM_GPUS_ON_NODE": "8"}, True, None),
        ({"SLURM_GPUS_ON_NODE": "0"}, False, None),
    ],
)
def test_a_gpu_job_that_sees_no_gpu_is_refused_with_the_reason_from_torch(
    monkeypatch, variables, settings, has_card, evidence
):
    def init():
        raise RuntimeError(OLD_DRIVER)

    variables |= settings
    monkeypatch.setattr(machine, "has_nvidia_card", lambda: has_card)
    monkeypatch.setattr(torch.cuda, "init", init)
    if evidence is None:
        machine.refuse_unwanted_cpu()
        return
    with pytest.raises(UserError, match=evidence) as refusal:
        machine.refuse_unwanted_cpu()
    assert OLD_DRIVER in str(refusal.value)
    assert "update the driver" in str(refusal.value)


@pytest.mark.parametrize(
    ("files", "is_found"),
    [
        ({"dev/nvidia3": ""}, True),
        ({"dev/nvidiactl": ""}, False),
        ({"vendor": "0x10de\n", "class": "0x030200\n"}, True),
        ({"vendor": "0x10de\n", "class": "0x060400\n"}, False),  # A bridge.
        ({"vendor": "0x1a03\n", "class": "0x030000\n"}, False),  # A server's console.
    ],
)
def test_a_card_is_found_by_its_device_file_or_on_the_bus(tmp_path, files, is_found):
    for name, text in files.items():
        path = tmp_path / (name if "/" in name else f"sys/bus/pci/devices/0000:01:00.0/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert machine.has_nvidia_card(tmp_path) == is_found


def test_tritons_cache_is_a_private_local_folder(variables, tmp_path):
    machine.set_gpu_defaults()
    cache = Path(variables.pop("TRITON_CACHE_DIR"))
    assert (cache.parent, cache.stat().st_mode & 0o777) == (tmp_path, 0o700)
    cache.chmod(0o777)
    with pytest.raises(UserError, match="Another user can write"):
        machine.set_gpu_defaults()


@pytest.mark.parametrize(
    ("settings", "name", "expected"),
    [
        ({"TRITON_CACHE_DIR": "mine"}, "TRITON_CACHE_DIR", "mine"),
        ({"TRITON_HOME": "mine"}, "TRITON_CACHE_DIR", None),
        ({}, "TRITON_DEFAULT_FP_FUSION", "1"),
        ({"TRITON_DEFAULT_FP_FUSION": "0"}, "TRITON_DEFAULT_FP_FUSION", "0"),
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:True"}, "NCCL_GRAPH_REGISTER", "0"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "a:1, expandable_segments: True"}, "NCCL_GRAPH_REGISTER", "0"),
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:False"}, "NCCL_GRAPH_REGISTER", None),
        (
            {"PYTORCH_ALLOC_CONF": "expandable_segments:True", "NCCL_GRAPH_REGISTER": "1"},
            "NCCL_GRAPH_REGISTER",
            "1",
        ),
    ],
)
def test_gpu_defaults_do_not_override_the_users_variables(variables, settings, name, expected):
    variables |= settings
    machine.set_gpu_defaults()
    assert variables.get(name) == expected


@pytest.mark.parametrize(("chosen", "expected"), [(None, "ib0"), ("eth7", "eth7")])
def test_gloo_avoids_loopback_when_the_master_name_resolves_to_it(
    monkeypatch, variables, chosen, expected
):
    """The routes are made up, and no socket is opened."""
    store = dist.HashStore()
    nodes = [
        ("192.0.2.2", {"first": "192.0.2.2"}),
        ("192.0.2.1", {"first": "127.0.0.1", "192.0.2.2": "192.0.2.1"}),
    ]
    for index, (own, routes) in enumerate(nodes):
        addresses = {"lo": "127.0.0.1", "docker0": "198.51.100.1", "ib0": own}
        interfaces = {name: [SimpleNamespace(address=value)] for name, value in addresses.items()}
        monkeypatch.setattr(machine.psutil, "net_if_addrs", interfaces.copy)
        monkeypatch.setattr(machine, "_local_address_towards", routes.__getitem__)
        variables.clear()
        variables |= {"MASTER_ADDR": "first"} | ({"GLOO_SOCKET_IFNAME": chosen} if chosen else {})
        machine.choose_gloo_interface(store, is_last_rank=index == 0)
        assert variables["GLOO_SOCKET_IFNAME"] == expected


@pytest.mark.parametrize(("setting", "minutes"), [("", 360), ("900", 900)])
def test_every_process_group_gets_the_long_timeout(monkeypatch, setting, minutes):
    timeouts, new_group = [], dist.new_group

    def record(*arguments, **options):
        timeouts.append(options.get("timeout"))
        return new_group(*arguments, **options)

    world.leave()
    monkeypatch.setenv("MEGATRON_FP4_TIMEOUT_MINUTES", setting)
    monkeypatch.setattr(dist, "new_group", record)
    world.start(ParallelConfig())
    world.new_host_group()
    assert set(timeouts) == {timedelta(minutes=minutes)}
    assert dist.group.WORLD._get_backend(world.device()).options._timeout == timeouts[0]


@pytest.mark.parametrize("setting", ["2h", "0", "-5", "9" * 30])
def test_an_invalid_timeout_is_refused(variables, setting):
    variables["MEGATRON_FP4_TIMEOUT_MINUTES"] = setting
    with pytest.raises(UserError, match="whole number"):
        machine.timeout()
