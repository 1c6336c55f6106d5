"""Time four-turn episodes through `chat.reply` and the endpoint, and with slow or faulty tools.

python tools/bench_episodes.py [--cases endpoint,wait,faults] [--size 256x4 ...] [key=value ...]
"""

import argparse
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from operator import sub
from pathlib import Path
from statistics import median
from typing import NamedTuple, Self

import psutil

from megatron_fp4 import load_config
from megatron_fp4.compat.megatron_import import import_megatron
from megatron_fp4.data import Prompt
from megatron_fp4.rollouts.record import Request, Rollout

EPISODE = Path(__file__).resolve().parent / "benchmarks" / "episode.py"
SETTINGS = (
    f"rollout.episode={EPISODE}:play",
    f"rollout.tools={EPISODE}:wait",
    "rollout.ignore_eos=true",
    "model.hidden_size=64",
    "model.head_dim=16",
    "model.experts=4",
    "model.expert_width=32",
    "data.max_prompt_tokens=16",
)
QUESTION = "Go!"
CLIENTS = ("aiohttp", "openai, shared TLS", "openai")
TURNS = 4
# Enough for a tool's output and the chat template's text around it.
CONTEXT_TOKENS = 60


class Size(NamedTuple):
    episodes: int
    turn_tokens: int

    @classmethod
    def parse(cls, text: str) -> Self:
        episodes, turn_tokens = map(int, text.split("x"))
        return cls(episodes, turn_tokens)

    def __str__(self) -> str:
        return f"{self.episodes} episodes with turns of {self.turn_tokens} tokens"


# Short turns show what a call costs, and long ones what is left of that in a real episode.
SIZES = (Size(256, 4), Size(16, 200))


class Timing(NamedTuple):
    seconds: float
    worker_seconds: float
    rollouts: list[Rollout]


def cpu_seconds() -> tuple[float, float]:
    """Return the CPU time that this process has used, and that of its workers."""
    workers = psutil.Process().children(recursive=True)
    return time.process_time(), sum(sum(worker.cpu_times()[:2]) for worker in workers)


def summarise(size: Size, rounds: list[dict[str, Timing]]) -> None:
    """Print each way's time, and what a call of it costs the workers, client and tool included."""
    calls = size.episodes * TURNS
    for way in rounds[0]:
        seconds = median(timings[way].seconds for timings in rounds)
        call_ms = 1000 * median(timings[way].worker_seconds for timings in rounds) / calls
        ratios = [timings[way].seconds / timings["chat.reply"].seconds for timings in rounds]
        print(
            f"{way}: {median(ratios):.2f}× the time of chat.reply "
            f"({min(ratios):.2f} to {max(ratios):.2f}), "
            f"{calls * size.turn_tokens / seconds:,.0f} tokens/s, "
            f"{call_ms:.1f} ms of the workers' CPU time a turn"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="config overrides")
    parser.add_argument(
        "--size",
        type=Size.parse,
        action="append",
        metavar="EPISODESxTOKENS",
        help="episodes, and tokens a turn. If repeated, further sizes time only the openai client",
    )
    parser.add_argument("--wait", type=float, default=2.0, help="the slow call's seconds")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cases", default="endpoint,wait,faults")
    arguments = parser.parse_intermixed_args()
    config = load_config(None, [*SETTINGS, *arguments.overrides])

    import_megatron()
    from megatron_fp4.episodes.runner import open_episodes
    from megatron_fp4.sampler import Sampler
    from megatron_fp4.weights.load import load_policy
    from megatron_fp4.weights.source import find_model

    source = find_model(config.model)
    sampler = Sampler(load_policy(source, config, trainable=False), config.rollout, ())
    prompt_ids = source.tokenizer.encode(QUESTION)

    def run(
        label: str, size: Size, through: str = "chat.reply", wait: float = 0.0, fault: str = ""
    ) -> Timing:
        """Time one rollout. Only its first episode has the `fault`."""
        assert runner is not None
        requests = [Request(prompt_ids, seed) for seed in range(size.episodes)]
        length = TURNS * (size.turn_tokens + CONTEXT_TOKENS)
        settings = config.rollout.model_copy(update={"max_new_tokens": length})
        row = {"through": through, "wait": wait, "turns": TURNS, "turn_tokens": size.turn_tokens}
        messages = [{"role": "user", "content": QUESTION}]
        prompt = Prompt(0, requests[0].prompt_ids, QUESTION, None, None, "", {}, messages=messages)
        faults = [fault] + [""] * (len(requests) - 1)
        prompts = [replace(prompt, row=row | {"fault": own}) for own in faults]
        episodes = runner.play(prompts, requests, settings)
        start, cpu_before = time.perf_counter(), cpu_seconds()
        rollouts = sampler.generate(requests, settings, episodes=episodes)
        seconds = time.perf_counter() - start
        trainer, workers = map(sub, cpu_seconds(), cpu_before)
        cpu = "" if fault else f" (CPU: trainer {trainer:.1f} s, workers {workers:.1f} s)"
        grades = [episodes.response(n).grade for n in range(len(requests))]
        errors = [grade.error for grade in grades if grade.error]
        print(f"{label:>18}: {seconds:5.2f} s{cpu} at load {os.getloadavg()[0]:.1f}; {errors=}")
        if not fault and any(r.sampled_tokens != TURNS * size.turn_tokens for r in rollouts):
            raise SystemExit("An episode has not sampled all of its turns in full.")
        return Timing(seconds, workers, rollouts)

    def time_endpoint(size: Size, clients: Sequence[str]) -> None:
        """The ways take turns, so that a change in the machine's load affects them alike."""
        print(size)
        ways = ("chat.reply", *clients)
        rounds = [{way: run(way, size, way) for way in ways} for _ in range(arguments.repeats)]
        first = rounds[0][clients[0]].rollouts
        if any(timings[client].rollouts != first for timings in rounds for client in clients):
            raise SystemExit("The client or the timing has changed a rollout of the endpoint.")
        summarise(size, rounds)

    cases = arguments.cases.split(",")
    size, *other_sizes = arguments.size or SIZES
    with open_episodes(config, source) as (runner, _):
        expected = run("warm-up", size).rollouts
        waits = [0.0, arguments.wait] * arguments.repeats if "wait" in cases else []
        results = [run(f"{wait:g} s wait", size, wait=wait).rollouts for wait in waits]
        if "endpoint" in cases:
            for client in CLIENTS:  # Each worker starts its server and finishes its imports.
                run("warm-up", Size(config.reward.workers, 1), client)
            time_endpoint(size, CLIENTS)
            for other_size in other_sizes:
                run("warm-up", other_size)  # The sampler may have to grow its cache.
                time_endpoint(other_size, ["openai"])
        faults = ("hang", "crash") if "faults" in cases else ()
        faulty = [run(f"one {fault}", size, fault=fault).rollouts for fault in faults]
    if any(r != expected for r in results) or any(r[1:] != expected[1:] for r in faulty):
        raise SystemExit("A wait or another episode's fault has changed a rollout.")
    print("The rollouts were the same every time, except for a faulty episode.")


if __name__ == "__main__":
    main()
