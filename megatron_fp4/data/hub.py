"""Hub data sets, found among a repository's files by the usual naming conventions."""

import re
from collections import defaultdict
from pathlib import Path, PurePosixPath

from megatron_fp4.data.formats import SUFFIXES, format_suffix
from megatron_fp4.errors import UserError

_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")
_SHARD = re.compile(r"(.+?)-\d{5}-of-\d{5}")
_METADATA = {"dataset_info.json", "dataset_infos.json", "state.json"}


def download(spec: str) -> list[Path]:
    """The local files of `owner/name[:config][:split]`."""
    import httpx
    import huggingface_hub

    repo, *selectors = spec.split(":")
    if len(selectors) > 2:
        raise UserError(f"hf:{spec} has too many parts. Write hf:owner/name[:config][:split].")
    try:
        listing = huggingface_hub.list_repo_files(repo, repo_type="dataset")
        return [
            Path(huggingface_hub.hf_hub_download(repo, name, repo_type="dataset"))
            for name in _select(listing, repo, selectors)
        ]
    except (OSError, ValueError, httpx.HTTPError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot fetch the data set {repo} ({cause}). Check its name and your login. "
            f"Without a network, run `hf download {repo} --repo-type dataset` elsewhere "
            "and name the files."
        ) from error


def _select(listing: list[str], repo: str, selectors: list[str]) -> list[str]:
    configs = _catalogue(listing)
    if not configs:
        raise UserError(f"{repo} holds no {', '.join(SUFFIXES)} file. Convert it to one of them.")
    if len(selectors) == 1 and selectors[0] not in configs:
        selectors = ["", *selectors]
    config, split, *_ = *selectors, "", ""
    splits = _choose(configs, config, "default", f"config of {repo}", f"hf:{repo}:CONFIG")
    example = f"hf:{repo}:{config}:SPLIT" if config else f"hf:{repo}:SPLIT"
    files = _choose(splits, split, "train", f"split of {repo}", example)
    # Some repositories hold the same rows in two formats.
    best = min((format_suffix(name) for name in files), key=SUFFIXES.index)
    return [name for name in files if format_suffix(name) == best]


def _catalogue(listing: list[str]) -> dict[str, dict[str, list[str]]]:
    """File names by config, which is the top folder, and by split."""
    configs: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(listing):
        path = PurePosixPath(name)
        if format_suffix(name) not in SUFFIXES or path.name in _METADATA or name.startswith("."):
            continue
        folders = [f for f in path.parts[:-1] if f != "data" and not _SPLIT_WORD.fullmatch(f)]
        named = _SHARD.match(path.name) or _SPLIT_WORD.search(name.lower())
        configs[folders[0] if folders else "default"][named[1] if named else "train"].append(name)
    return configs


def _choose[T](options: dict[str, T], name: str, default: str, what: str, how: str) -> T:
    if not name and len(options) == 1:
        return next(iter(options.values()))
    if (name or default) in options:
        return options[name or default]
    problem = f"{name!r} is not a {what}" if name else f"Choose a {what}"
    raise UserError(f"{problem}. Write {how} with one of: {', '.join(options)}.")
