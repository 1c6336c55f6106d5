"""Episodes: responses of several turns, led by a user's coroutine, tools or environment.

The user's code runs in a worker process, under `program`, with `chat`, `tools`, `environment` and
the OpenAI-compatible `endpoint`. The trainer's side is `runner`, `episode`, `turn_format` and
`transcript`. The two sides exchange `messages` over a `channel`.
"""
