"""A counting game on the real `openenv` package: its server, and an environment that plays it.

`python -m tests.support.openenv_game DESCRIPTOR SESSIONS` serves on a socket that it inherits.
"""

import os
import socket
import sys

import uvicorn
from openenv.core import GenericEnvClient
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Move(Action):
    step: int


class Total(Observation):
    total: int = 0


class CountingServer(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    resets = 0
    sessions = set()  # noqa: RUF012

    def reset(self, seed=None, episode_id=None, **kwargs):
        CountingServer.resets += 1
        self.sessions.add(self)
        self.total = 0
        return Total()

    def step(self, action, timeout_s=None, **kwargs):
        self.total += action.step
        return Total(total=self.total, reward=self.total)

    @property
    def state(self):
        return State()

    def close(self):
        self.sessions.discard(self)


class CountingGame:
    """As in TRL's examples, it keeps one client and has no `close`."""

    def __init__(self):
        self.client = GenericEnvClient(base_url=os.environ["GAME_URL"]).sync()
        self.client.connect()

    def reset(self, **row):
        self.client.reset()

    def count(self, step: int) -> int:
        """Count on.

        Args:
            step: By how much.
        """
        return self.client.step({"step": step}).observation["total"]

    def get_reward(self):
        return self.client.step({"step": 1}).reward


class ClosingGame(CountingGame):
    def close(self):
        self.client.close()


if __name__ == "__main__":
    descriptor, sessions = map(int, sys.argv[1:])
    app = create_fastapi_app(CountingServer, Move, Total, max_concurrent_envs=sessions)
    app.get("/counts")(lambda: [CountingServer.resets, len(CountingServer.sessions)])
    config = uvicorn.Config(app, log_level="warning")
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])
