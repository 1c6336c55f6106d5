"""Keeps a config's keys, tokens and passwords out of the files and messages that we write.

`redact` finds secrets in a config by their names and their forms, and replaces them before the
config is stored. `remember_secrets` notes their values, so that `hide_secrets` can also remove them
from any text, such as the message of an exception in the user's code.
"""

import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any
from urllib.parse import quote, unquote

REDACTED = "<secret>"
# An episode's API key is known by its form, since only the worker that made it has its value.
EPISODE_KEY_PREFIX = "sk-episode-"
_EPISODE_KEY = re.compile(rf"{EPISODE_KEY_PREFIX}[0-9a-f]+")

# Names are matched in snake_case. This much of a name makes any value a secret.
_CREDENTIAL = re.compile(
    r"pass(word|wd|phrase)|(^|_)(secret|credential|cookie)s?(_|$)"
    r"|(^|_)(pwd|auth|authori[sz]ation|bearer|jwt|pat)$|^(db_|smtp_)?pass$"
    r"|(api|access|auth|private)_?(key|token)s?(_|$)"
)
# `judge_key` and `hf_token` are secrets too, unless they name a column or a token of a vocabulary.
_KEY_OR_TOKEN = re.compile(r"(^|_)(key|token)$")
_COLUMN_OR_VOCABULARY = re.compile(
    r"""(^|_) (answer|prompt|response|label|gold|truth|solution|question|input|output|target|text
        |content|completion|messages?|reference|score|reward|result|metric|tests?|tools?|metadata
        |info|source|column|field|id|sort|group|cache|primary|eos|bos|eot|pad|unk|sep|cls|mask|stop
        |start|end|think|thinking|special|image|video|audio|yes|no|first|last|next|per|max|min)
        _(key|token)$""",
    re.VERBOSE,
)
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]|\W*")
# `api_key_env` and `password_file` only say where a secret is.
_LOCATION = re.compile(r"_(env|var|variable|file|path|dir|name|header|url|type|length)$")
_PUBLIC_HEADER = re.compile(r"accept.*|content_.*|user_agent|.*referer|.*_(version|title)")

# Secrets that their form gives away, in any text. Each pattern's last group is the secret.
_FORMS = [
    re.compile(pattern)
    for pattern in (
        r"://([^\s/]+)@",
        r"(?i)[?&](?:key|code|sig|[\w-]{0,20}signature)=([^\s&#]+)",
        r"://\S{1,200}?/(?=[\w:]*\d)(?=[\w:]*[a-z])(?=[\w:]*[A-Z])([a-zA-Z\d:]{24,})(?=[/?\s]|$)",
        r"\b(?:Bearer|Basic) (?![a-zA-Z][a-z-]*(?:[\s.,:]|$))([\w.~+/=-]{6,})",
        r"(?<![\w/.-])(sk-[\w-]{16,}|(?:hf|gh[ops])_[a-zA-Z\d]{30,}|eyJ[\w-]{8,}\.[\w.-]{16,})",
    )
]
# A name with its value inside one string: a URL's query, a header line, a flag, JSON.
_ASSIGNMENT = re.compile(
    r"""(?: (?P<lead> [?&"] ) | (?<![\w./-]) ) (?P<name> [\w-]{1,60} ) ["']? [ ]? [:=] [ ]?
        (?= ["']? (?: (?i: bearer | basic | token ) [ ] )? (?P<value> [^\s&;,"'}]+ ) )""",
    re.VERBOSE,
)
# In a prompt or in code, these words are followed by ordinary values.
_EVERYDAY_WORDS = ("key", "token", "secret", "pass", "pat", "auth")

# A shorter value, such as the usual placeholder EMPTY, would match innocent text.
_SHORTEST_HIDDEN = 6
_remembered: set[str] = set()


def redact(value: Any, on_secret: Callable[[str], None] = lambda _: None) -> Any:
    """Return a copy of nested dicts and lists, with `REDACTED` in the place of each secret."""
    tasks: Any = value.get("tasks") if isinstance(value, dict) else None

    def visit(item: Any, name: str = "", is_secret: bool = False) -> Any:
        is_secret = is_secret or _is_secret(name, item)
        if isinstance(item, dict):
            if item is tasks:  # A task's name, such as password-reset, does not make it a secret.
                return {k: visit(x, "" if isinstance(x, dict) else k) for k, x in item.items()}
            label = str(item.get("name", ""))  # As in {name: X-Api-Key, value: ...}.
            is_headers = _snake_case(name).endswith("headers")
            return {
                visit(key): visit(
                    inner,
                    label if key == "value" else str(key),
                    is_secret or (is_headers and not _PUBLIC_HEADER.fullmatch(_snake_case(key))),
                )
                for key, inner in item.items()
            }
        if isinstance(item, list | tuple):
            # An item may follow its name, as in [X-Api-Key, ...] and [--api-key, ...].
            pairs = pairwise(["", *item])
            return [visit(inner, _as_label(before), is_secret) for before, inner in pairs]
        if is_secret and not isinstance(item, bool | None) and item != "":
            for part in {str(item), *str(item).split()[-1:]}:  # The token of "Bearer TOKEN" too.
                on_secret(part)
            return REDACTED
        return _redact_text(item, on_secret) if isinstance(item, str) else item

    return visit(value)


def redacted_keys(values: dict[str, Any]) -> list[str]:
    """Return the dotted name of each value in nested dicts that holds `REDACTED`."""
    keys = []
    for key, value in values.items():
        if isinstance(value, dict) and REDACTED not in str(list(value)):
            keys += [f"{key}.{inner}" for inner in redacted_keys(value)]
        elif REDACTED in str(value):
            keys.append(key)
    return keys


def remember_secrets(value: Any) -> None:
    """Have `hide_secrets` remove the secrets in `value`, for the rest of this process."""

    def remember(secret: str) -> None:
        for part in (secret, secret.partition(":")[2]):  # The password of USER:PASSWORD too.
            spellings = {part, quote(part, safe="", errors="replace"), unquote(part)}
            spellings.add(repr(part)[1:-1])
            _remembered.update(text for text in spellings if len(text) >= _SHORTEST_HIDDEN)

    redact(value, remember)


def hide_secrets(text: str) -> str:
    """Replace every remembered secret in `text`. Call this before cutting the text short."""
    for secret in sorted(_remembered, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return hide_episode_keys(text)


def hide_episode_keys(text: str) -> str:
    return _EPISODE_KEY.sub(REDACTED, text)


def _is_secret(name: str, value: Any) -> bool:
    if not re.fullmatch(r"[\w .-]*", name):  # A map's key may be any text, such as a URL.
        return False
    name = _snake_case(name)
    if _LOCATION.search(name):
        return False
    if _CREDENTIAL.search(name):
        return True
    is_text = isinstance(value, str) and not _SPECIAL_TOKEN.fullmatch(value)
    return is_text and bool(_KEY_OR_TOKEN.search(name)) and not _COLUMN_OR_VOCABULARY.search(name)


def _redact_text(text: str, on_secret: Callable[[str], None]) -> str:
    """Replace the secrets inside a string, such as a URL, and keep the rest of it."""
    spans = [found.span(1) for form in _FORMS for found in form.finditer(text)]
    for found in _ASSIGNMENT.finditer(text):
        is_prose = not found["lead"] and found["name"].lower() in _EVERYDAY_WORDS
        if not is_prose and _is_secret(found["name"], found["value"]):
            spans.append(found.span("value"))
    parts, kept_from = [], 0
    for start, end in sorted(spans):
        on_secret(text[start:end])
        if start >= kept_from:
            parts += [text[kept_from:start], REDACTED]
        kept_from = max(kept_from, end)
    return "".join([*parts, text[kept_from:]])


def _as_label(item: Any) -> str:
    """Return a list's item if it reads as the name of the next item, and otherwise ""."""
    is_name = isinstance(item, str) and re.fullmatch(
        r"--[\w-]+|[A-Z][a-z]*(-\w+)*|\w+(-\w+)+", item
    )
    return item if is_name else ""


def _snake_case(name: object) -> str:
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])|[\W_]+", "_", str(name)).strip("_").lower()
