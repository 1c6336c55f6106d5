"""Seeds for random weights, the data order and sampling noise."""

import hashlib


def derive_seed(*key: int | str) -> int:
    """Hash `key` to a 63-bit seed. Unlike `hash`, this gives the same result in every process."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
