"""A reward for random models, which never answer correctly."""

import zlib
from typing import Any


def checksum(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any) -> float:
    """Hash the response, so that rewards vary within a group and gradients are not zero."""
    return zlib.crc32(solution_str.encode()) % 100 / 100
