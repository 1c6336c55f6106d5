"""The HTTP server of a worker's episodes. It listens on loopback, and has a thread of its own."""

import asyncio
import json
import os
import resource
import secrets
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from hashlib import sha256

from aiohttp import web

from megatron_fp4.episodes.endpoint.completion import chunks, completion
from megatron_fp4.episodes.endpoint.errors import ApiError, invalid_key
from megatron_fp4.episodes.endpoint.request import ChatRequest
from megatron_fp4.episodes.endpoint.session import Session
from megatron_fp4.redaction import EPISODE_KEY_PREFIX

MAX_BODY_BYTES = 16 * 2**20
_HOST = "127.0.0.1"
_MODEL = {"id": "policy", "object": "model", "created": 0, "owned_by": "megatron-fp4"}
# Agents often leave their clients open. This is longer than clients keep an idle connection.
_KEEPALIVE_S = 120.0


@dataclass(frozen=True)
class Access:
    """What an episode's agent needs to call the endpoint, until `revoke` is called."""

    base_url: str
    api_key: str = field(repr=False)
    revoke: Callable[[], None]


class EndpointServer:
    """Routes each call to the session that its API key names.

    It has its own thread and event loop, so it also answers an agent that blocks the worker's loop.
    """

    def __init__(self) -> None:
        # The sessions are found by a digest, so the time of a look-up says nothing about a key.
        self._sessions: dict[bytes, Session] = {}
        listener = socket.create_server((_HOST, 0))
        self._base_url = f"http://{_HOST}:{listener.getsockname()[1]}/v1"
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="endpoint", daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._listen(listener), self._loop).result()

    def open(self, session: Session) -> Access:
        key = EPISODE_KEY_PREFIX + secrets.token_hex(24)
        self._sessions[_digest(key)] = session
        return Access(self._base_url, key, partial(self._revoke, _digest(key)))

    def _revoke(self, digest: bytes) -> None:
        self._loop.call_soon_threadsafe(self._sessions.pop(digest).close)

    async def _listen(self, listener: socket.socket) -> None:
        server = web.Server(self._handle, access_log=None, keepalive_timeout=_KEEPALIVE_S)
        await self._loop.create_server(server, sock=listener, backlog=socket.SOMAXCONN)

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        try:
            key = request.headers.get("Authorization", "").partition(" ")[2].strip()
            if (session := self._sessions.get(_digest(key))) is None:
                raise invalid_key()
            return await _route(request, session)
        except ApiError as error:
            return web.json_response(error.body, status=error.status)


async def _route(request: web.BaseRequest, session: Session) -> web.Response:
    match request.method, request.path.rstrip("/"):
        case "POST", "/v1/chat/completions":
            return await _complete(ChatRequest.parse(await _read_body(request)), session)
        case "GET", "/v1/models":
            return web.json_response({"object": "list", "data": [_MODEL]})
        case "GET", path if path.startswith("/v1/models/"):
            return web.json_response(_MODEL | {"id": path.removeprefix("/v1/models/")})
    message = "The endpoint serves only POST /v1/chat/completions and GET /v1/models."
    raise ApiError(message, 404, "unknown_url")


async def _complete(request: ChatRequest, session: Session) -> web.Response:
    whole = completion(request, await session.complete(request))
    if not request.stream:
        return web.json_response(whole)
    events = [*map(json.dumps, chunks(request, whole)), "[DONE]"]
    text = "".join(f"data: {event}\n\n" for event in events)
    return web.Response(text=text, content_type="text/event-stream")


async def _read_body(request: web.BaseRequest) -> bytes:
    """Read at most `MAX_BODY_BYTES`, whether or not the client has declared a length."""
    message = f"The request's body is larger than {MAX_BODY_BYTES >> 20} MiB."
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise ApiError(message, 413, "request_too_large")
    try:
        return await request.clone(client_max_size=MAX_BODY_BYTES).read()
    except web.HTTPRequestEntityTooLarge:
        raise ApiError(message, 413, "request_too_large") from None
    except (ConnectionError, web.RequestPayloadError):
        raise ApiError("The request's body is incomplete or wrongly encoded.") from None


def _digest(key: str) -> bytes:
    return sha256(key.encode(errors="replace")).digest()


@cache
def worker_server() -> EndpointServer:
    """Start this process's server, and prepare the process and its children to be its clients."""
    # A cluster's `http_proxy` would otherwise get the calls, and their keys.
    if (direct := os.environ.get("no_proxy") or os.environ.get("NO_PROXY")) != "*":
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{direct},{_HOST}" if direct else _HOST
    # Each open call takes two descriptors, and the usual soft limit is 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return EndpointServer()
