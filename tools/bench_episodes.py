"""Time four-turn episodes through `chat.reply` and the endpoint, and with slow or faulty tools.

python tools/bench_episodes.py [--episodes 256] [--cases endpoint,wait,faults] [key=value ...]
"""

import argparse
import os
import time
from dataclasses import replace
from operator import sub
from pathlib import Path
from statistics import median
from typing import NamedTuple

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


class Timing(NamedTuple):
    seconds: float
    rollouts: list[Rollout]


def cpu_seconds() -> tuple[float, float]:
    """Return the CPU time that this process has used, and that of its workers."""
    workers = psutil.Process().children(recursive=True)
    return time.process_time(), sum(sum(worker.cpu_times()[:2]) for worker in workers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="config overrides")
    parser.add_argument("--episodes", type=int, default=256)
    parser.add_argument("--wait", type=float, default=2.0, help="the slow call's seconds")
    parser.add_argument("--turn-tokens", type=int, default=4)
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
    requests = [
        Request(source.tokenizer.encode(QUESTION), seed) for seed in range(arguments.episodes)
    ]

    def run(label: str, through: str = "chat.reply", wait: float = 0.0, fault: str = "") -> Timing:
        """Time one rollout. Only its first episode has the `fault`."""
        assert runner is not None
        row = {"through": through, "wait": wait, "turn_tokens": arguments.turn_tokens}
        messages = [{"role": "user", "content": QUESTION}]
        prompt = Prompt(0, requests[0].prompt_ids, QUESTION, None, None, "", {}, messages=messages)
        faults = [fault] + [""] * (len(requests) - 1)
        prompts = [replace(prompt, row=row | {"fault": own}) for own in faults]
        episodes = runner.play(prompts, requests, config.rollout)
        start, cpu_before = time.perf_counter(), cpu_seconds()
        rollouts = sampler.generate(requests, episodes=episodes)
        seconds = time.perf_counter() - start
        trainer, workers = map(sub, cpu_seconds(), cpu_before)
        cpu = "" if fault else f" (CPU: trainer {trainer:.1f} s, workers {workers:.1f} s)"
        grades = [episodes.response(n).grade for n in range(len(requests))]
        errors = [grade.error for grade in grades if grade.error]
        print(f"{label:>18}: {seconds:5.2f} s{cpu} at load {os.getloadavg()[0]:.1f}; {errors=}")
        return Timing(seconds, rollouts)

    def time_endpoint() -> None:
        """The ways take turns, so that a change in the machine's load affects them alike."""
        first = [run("warm-up", client).rollouts for client in CLIENTS]
        ways = ("chat.reply", *CLIENTS)
        rounds = [{way: run(way, way) for way in ways} for _ in range(arguments.repeats)]
        for client in CLIENTS:
            ratios = [timings[client].seconds / timings["chat.reply"].seconds for timings in rounds]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"{client}: {median(ratios):.2f}× the time of chat.reply ({spread})")
        if any(timings[client].rollouts != first[0] for timings in rounds for client in CLIENTS):
            raise SystemExit("The client or the timing has changed a rollout of the endpoint.")
        if [r.sampled_tokens for r in first[0]] != [r.sampled_tokens for r in expected]:
            raise SystemExit("The endpoint and chat.reply have not sampled equally many tokens.")

    cases = arguments.cases.split(",")
    with open_episodes(config, source) as (runner, _):
        expected = run("warm-up").rollouts
        if "endpoint" in cases:
            time_endpoint()
        waits = [0.0, arguments.wait] * arguments.repeats if "wait" in cases else []
        results = [run(f"{wait:g} s wait", wait=wait).rollouts for wait in waits]
        faults = ("hang", "crash") if "faults" in cases else ()
        faulty = [run(f"one {fault}", fault=fault).rollouts for fault in faults]
    if any(r != expected for r in results) or any(r[1:] != expected[1:] for r in faulty):
        raise SystemExit("A wait or another episode's fault has changed a rollout.")
    print("The rollouts were the same every time, except for a faulty episode.")


if __name__ == "__main__":
    main()
