"""Downloads the files of one split of a data set on the Hugging Face Hub.

`datasets` finds the configs, the splits and their files, with `load_dataset_builder`, which is the
first half of `load_dataset`. The second half is not used, because it lacks two things:

- It does not keep values as they are written. It reads the CSV cell `0493` as a number and the
  JSON string "2020-01-01" as a date, which changes gold answers. So the files go to the same
  readers as local ones.
- It downloads every split of a config, and cannot list a split's files offline. So `datasets` is
  given a local skeleton of the repository, and only the chosen files are downloaded.
"""

import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from megatron_fp4.data.formats import SUFFIXES, format_suffix
from megatron_fp4.errors import UserError
from megatron_fp4.parallel.downloads import download_once
from megatron_fp4.terminal import warn

_CARD_FILES = ["README.md", ".huggingface.yaml"]


def download(spec: str) -> tuple[list[Path], str]:
    """Download `owner/name[:config][:split]`, and return its local files and their commit."""
    return download_once(f"hf:{spec}", partial(_download, spec))


def _download(spec: str) -> tuple[list[Path], str]:
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.utils import httpx  # This is httpx2 from huggingface_hub 2 on.

    repo, *selectors = spec.split(":")
    if len(selectors) > 2:
        raise UserError(f"hf:{spec} has too many parts. Write hf:owner/name[:config][:split].")
    try:
        # With no network, these calls answer from the cache.
        snapshot = Path(snapshot_download(repo, repo_type="dataset", allow_patterns=_CARD_FILES))
        with TemporaryDirectory() as scratch:
            skeleton = _build_skeleton(repo, snapshot, Path(scratch).resolve() / "skeleton")
            names = _select_files(repo, skeleton, selectors)
        fetch = partial(hf_hub_download, repo_type="dataset", revision=snapshot.name)
        return [Path(fetch(repo, name)) for name in names], snapshot.name
    except (OSError, ValueError, httpx.HTTPError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot fetch the data set {repo} ({cause}). Check its name and your login. "
            f"For a machine with no network, run `hf download {repo} --repo-type dataset` "
            "on one that shares its cache."
        ) from error


def _build_skeleton(repo: str, snapshot: Path, folder: Path) -> Path:
    """Recreate the repository in `folder`, with its real data set card and empty data files."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    names = {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()}
    try:
        tree = get_cached_repo_tree(repo, repo_type="dataset", revision=snapshot.name)
        names.update(file.path for file in tree)
    except CachedRepoTreeNotFoundError:  # `datasets` and older clients cache no listing.
        warn(f"The hub cannot be reached, so {repo} is taken to be the files in {snapshot}.")
    data_files = [folder / name for name in names if format_suffix(name) in SUFFIXES]
    if not data_files:
        raise UserError(f"{repo} holds no {', '.join(SUFFIXES)} file. Convert it to one of them.")
    for path in data_files:
        # `datasets` would fail to parse an empty dataset_infos.json, and does not need one.
        if path.name != "dataset_infos.json" and path.resolve().is_relative_to(folder):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    for card in names.intersection(_CARD_FILES):
        shutil.copyfile(snapshot / card, folder / card)
    return folder


def _select_files(repo: str, skeleton: Path, selectors: list[str]) -> list[str]:
    """Return the files that `selectors` choose. A lone selector is a config, or else a split."""
    import datasets

    configs = datasets.get_dataset_config_names(str(skeleton))
    # If the card declares no configs, a top-level folder may be given as one, as `data_dir`.
    folders = sorted(path.name for path in skeleton.iterdir() if path.is_dir())
    folders = folders if configs == ["default"] else []
    config, split, *_ = *selectors, "", ""
    is_config = config in configs or (config in folders and config not in _files_by_split(skeleton))
    if len(selectors) == 1 and not is_config:
        config, split = "", config

    if config in folders:
        splits = _files_by_split(skeleton, data_dir=config)
    else:
        default = datasets.get_dataset_default_config_name(str(skeleton))
        name = _choose(configs + folders, config, default, f"config of {repo}", f"hf:{repo}:CONFIG")
        splits = _files_by_split(skeleton, name=name)
    usage = f"hf:{repo}:{config}:SPLIT" if config else f"hf:{repo}:SPLIT"
    chosen = _choose(list(splits), split, "train", f"split of {repo}", usage)
    if not split and chosen != "train":
        warn(f"{repo} has no train split, so its only split, {chosen}, is used.")
    return [str(Path(file).relative_to(skeleton)) for file in splits[chosen]]


def _files_by_split(skeleton: Path, **config: str) -> dict[str, list[str]]:
    import datasets

    cache = str(skeleton.with_name("cache"))
    builder = datasets.load_dataset_builder(str(skeleton), cache_dir=cache, **config)
    return {str(split): files for split, files in sorted(builder.config.data_files.items())}


def _choose(options: list[str], name: str, default: str | None, what: str, usage: str) -> str:
    """Return `name`, the only option or the default, or raise an error that lists the options."""
    if not name and len(options) == 1:
        return options[0]
    if (chosen := name or default) in options:
        return str(chosen)
    problem = f"{name!r} is not a {what}" if name else f"Choose a {what}"
    raise UserError(f"{problem}. Write {usage} with one of: {', '.join(options)}.")
