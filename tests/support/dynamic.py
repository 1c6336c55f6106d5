"""A reward for rows that say whether their groups are informative. Workers import this file."""

import asyncio
import random


async def by_row(response_ids, row):
    """Rewards differ only on a row whose `kind` is `mixed`. Each comes after a random delay."""
    await asyncio.sleep(random.SystemRandom().uniform(0, 0.02))
    assert row["kind"] != "broken"
    return sum(response_ids) / 1000 if row["kind"] == "mixed" else 1
