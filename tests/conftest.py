import os
import shutil
from fnmatch import fnmatch

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    # Triton reads this as kernels are defined, so it must precede their import.
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.support.interpreter import patch_interpreter

    patch_interpreter()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)


@pytest.fixture
def publish(monkeypatch, tmp_path):
    """Return a function that puts a folder on a mock hub, under any name, and returns its cache."""

    def publish(folder):
        cache = tmp_path / "cache"

        def snapshot_download(name, allow_patterns):
            cache.mkdir(exist_ok=True)
            for file in folder.iterdir():
                if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                    shutil.copy(file, cache)
            return str(cache)

        monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
        return cache

    return publish
