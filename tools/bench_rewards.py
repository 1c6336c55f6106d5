"""Time examples/judge_reward.py against a slow stand-in judge on loopback.

python tools/bench_rewards.py [--gradings 1024] [--wait 1.0] [reward.key=value ...]
"""

import argparse
import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from megatron_fp4 import load_config
from megatron_fp4.data import Prompt
from megatron_fp4.rewards import Grader, Response
from megatron_fp4.rollouts.record import Rollout

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "judge_reward.py"


@contextmanager
def loopback_judge(verdict: Callable[[dict[str, Any]], str]) -> Iterator[list[str]]:
    """Serve a judge that answers with `verdict(case)`. Yield the settings that select it."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            text = verdict(json.loads(request["messages"][-1]["content"]))
            body = json.dumps({"choices": [{"message": {"content": text}}]}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            """Do not log requests."""

    class Server(ThreadingHTTPServer):
        request_queue_size = 4096

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield [
                f"reward.function={EXAMPLE}:compute_score",
                f"reward.kwargs.url=http://127.0.0.1:{server.server_port}/v1/chat/completions",
                "reward.kwargs.model=judge",
            ]
        finally:
            server.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="config overrides")
    parser.add_argument("--gradings", type=int, default=1024)
    parser.add_argument("--wait", type=float, default=1.0, help="the judge's delay in seconds")
    arguments = parser.parse_intermixed_args()

    def is_even(case: dict[str, Any]) -> str:
        time.sleep(arguments.wait)
        return "INCORRECT" if int(case["response"]) % 2 else "CORRECT"

    prompt = Prompt(0, [1], "Name an even number.", None, None, "benchmark", {})
    with loopback_judge(is_even) as settings:
        config = load_config(None, [*settings, *arguments.overrides]).reward
        with Grader(config) as grader:
            rollout = Rollout(prompt.ids, [])
            responses = [Response(prompt, rollout, str(n)) for n in range(arguments.gradings)]
            start = time.perf_counter()
            calls = [grader.submit([response]) for response in responses]
            grades = [call.result()[0] for call in calls]
            seconds = time.perf_counter() - start
    if wrong := [g for n, g in enumerate(grades) if g.error or g.reward != (n % 2 == 0)]:
        raise SystemExit(f"{len(wrong)} gradings failed or were wrong, such as {wrong[0]}")
    print(
        f"{len(grades)} gradings that each wait {arguments.wait:g} s took {seconds:.1f} s, "
        f"with {config.workers} workers of {config.concurrency} calls each"
    )


if __name__ == "__main__":
    main()
