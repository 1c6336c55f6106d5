import re
from types import SimpleNamespace

from megatron_fp4.config.model import ParallelConfig
from megatron_fp4.parallel import world
from megatron_fp4.sampler.counts import SamplerCounts
from megatron_fp4.tasks import progress
from tests.support.waiting import wait_until


def test_a_long_rollout_prints_its_progress_even_while_this_rank_waits(monkeypatch):
    world.start(ParallelConfig())
    lines = []
    monkeypatch.setattr(progress, "say", lines.append)
    monkeypatch.setattr(progress, "LINE_SECONDS", 0.01)
    sampler = SimpleNamespace(counts=SamplerCounts(finished_requests=1200, sampled_tokens=9000))
    selection = SimpleNamespace(wanted=8, informative_groups=lambda: 5)
    for chosen, done in (
        (None, "1,200 of 2,048 responses finished"),
        (selection, "1,200 responses finished, 5 of 8 informative groups"),
    ):
        with progress.rollout_progress(sampler, 2048, chosen) as on_progress:
            on_progress(1.0)
            wait_until(lambda done=done: any(done in line for line in lines), seconds=60)
    assert any(
        re.fullmatch(r"Sampling for \d+ s: .*, [1-9][\d,]* tokens a second", x) for x in lines
    )
