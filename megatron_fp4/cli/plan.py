"""The `plan` command."""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from megatron_fp4.cli.arguments import Settings, app, read_settings
from megatron_fp4.config.learner import LearnerConfig
from megatron_fp4.config.schema import Config, warn_if_past_positions
from megatron_fp4.config.training import AlgorithmConfig
from megatron_fp4.errors import UserError
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.plan.advice import SUGGESTED_RANK, advice
from megatron_fp4.plan.card import CARD_GIB
from megatron_fp4.plan.memory import Cluster, MemoryPlan, plan_memory
from megatron_fp4.plan.recompute import describe_levels
from megatron_fp4.plan.search import MAX_NODES, fits_with_lora, nodes_that_fit, search
from megatron_fp4.plan.sizes import GIB

_HOST_GIB_PER_GPU = 224
_LAYOUTS_SHOWN = 5


@app.command()
def plan(
    settings: Settings = None,
    gpu: Annotated[str, typer.Option(help=f"The GPU model: {', '.join(CARD_GIB)}.")] = "h100",
    nodes: Annotated[int, typer.Option(min=1, help="Nodes in the job.")] = 1,
    gpus_per_node: Annotated[int, typer.Option(min=1, help="Ranks on each node.")] = 8,
    host_gib: Annotated[
        int | None,
        typer.Option(
            min=1, help=f"Host memory of a node. Default: {_HOST_GIB_PER_GPU} for each GPU."
        ),
    ] = None,
    searching: Annotated[
        bool, typer.Option("--search", help="Rank the layouts and memory options that fit.")
    ] = False,
    distills: Annotated[
        bool, typer.Option("--distill", help="Plan for `distill`, and not for `train`.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, with sizes in bytes.")
    ] = False,
) -> None:
    """Check a layout and predict each rank's memory, with no GPU. Exits 2 if it does not fit."""
    config = read_settings(settings)
    if gpu.lower() not in CARD_GIB:
        raise UserError(f"--gpu {gpu} is not known. Use one of {', '.join(CARD_GIB)}.")
    from megatron_fp4.weights.reference import find_reference
    from megatron_fp4.weights.source import find_model, with_hub_precision

    config = with_hub_precision(config).upper_bound
    if distills:  # It reads no key of this section.
        config = config.model_copy(update={"algorithm": AlgorithmConfig()})
    model = find_model(config.model)
    architecture, reference = model.architecture, None
    if distills or config.uses_reference:
        reference = (find_reference(config, model) or model).architecture
    prompt_tokens = config.data.max_prompt_tokens
    warn_if_past_positions("rollout", config.rollout, prompt_tokens, architecture.max_positions)
    host_bytes = (host_gib or _HOST_GIB_PER_GPU * gpus_per_node) * GIB
    cluster = Cluster(nodes, gpus_per_node, CARD_GIB[gpu.lower()] * GIB, host_bytes)
    report = _search if searching else _check
    report(architecture, reference, config, cluster, f"{cluster.ranks} × {gpu.upper()}", as_json)


def _check(
    architecture: Architecture,
    reference: Architecture | None,
    config: Config,
    cluster: Cluster,
    cards: str,
    as_json: bool,
) -> None:
    result = plan_memory(architecture, config, cluster, reference)
    if as_json:
        print(json.dumps(_as_dict(result, config), indent=2))
    else:
        layout = config.parallel
        replicas = cluster.ranks // (layout.tp * layout.pp)
        print(f"{cards}: TP {layout.tp}, EP {layout.ep}, PP {layout.pp}, DP {replicas}")
        _show(result)
        if result.fits:
            cut = _describe_cut(result, config)
            print(f"It fits, but only as {cut}." if cut else "It fits.")
    if not result.fits:
        raise UserError(
            f"{_explain_shortage(result, config)} --search lists the settings that fit."
        )


def _search(
    architecture: Architecture,
    reference: Architecture | None,
    config: Config,
    cluster: Cluster,
    cards: str,
    as_json: bool,
) -> None:
    candidates = search(architecture, config, cluster, reference)
    if as_json:
        rows = [{"overrides": c.overrides, **_as_dict(c.plan, config)} for c in candidates]
        print(json.dumps(rows, indent=2))
    elif candidates:
        shown = candidates[:_LAYOUTS_SHOWN]
        print(f"{cards}: the best {len(shown)} of {len(candidates)} layouts that fit")
        for place, candidate in enumerate(shown, 1):
            result = candidate.plan
            print(f"\n{place}. {' '.join(candidate.overrides)}")
            print(
                f"   update {_gib(result.update_bytes)} GiB, host {_gib(result.host_bytes)} GiB, "
                f"rollout.ep {result.rollout_ep}, "
                f"{candidate.full_sequences} full-length sequences at a time"
            )
        if cut := _describe_cut(shown[0].plan, config):
            print(f"\nThey fit only as {cut}.")
    if not candidates:
        nodes = nodes_that_fit(architecture, config, cluster, reference)
        remedy = f"One fits on {nodes} nodes" if nodes else f"None fits on {MAX_NODES} nodes either"
        if not config.lora.rank and fits_with_lora(architecture, config, cluster, reference):
            remedy += f", and one fits here with lora.rank={SUGGESTED_RANK}"
        raise UserError(
            f"No layout fits {cards}. {remedy}. To use less memory, freeze weights with "
            "learner.freeze, or lower rollout.max_new_tokens or learner.micro_batch_tokens."
        )


def _as_dict(result: MemoryPlan, config: Config) -> dict[str, Any]:
    totals = ("fits", "update_bytes", "rollout_bytes", "host_bytes")
    values = {name: getattr(result, name) for name in totals} | asdict(result)
    return values | {"response_tokens": _response_tokens(result, config)}


def _show(result: MemoryPlan) -> None:
    console = Console(highlight=False)
    for index, stage in enumerate(result.stages):
        title = "GiB on each rank" + (f" of stage {index}" if len(result.stages) > 1 else "")
        phases = (stage.update, stage.rollout)
        table = Table(title, box=box.SIMPLE)
        table.add_column("Update", justify="right")
        table.add_column("Rollout", justify="right")
        for part in sorted(stage.update | stage.rollout, key=lambda part: part == "temporaries"):
            if any(sizes := [phase.get(part, 0) for phase in phases]):
                table.add_row(part, *map(_gib, sizes))
        table.add_row("total", *(_gib(sum(phase.values())) for phase in phases), style="bold")
        table.add_row("limit", _gib(result.update_limit), _gib(result.rollout_limit))
        console.print(table)
        print(f"The largest micro-batch recomputes {describe_levels(stage.recompute)}.")
    parts = ", ".join(f"{part} {_gib(size)}" for part, size in result.host.items() if size)
    print(f"A host needs {_gib(result.host_bytes)} of {_gib(result.host_limit)} GiB: {parts}.")
    print(
        f"At rollout.ep={result.rollout_ep}, a replica decodes up to {result.requests} responses "
        f"at a time.\nThe KV cache holds {result.cached_sequences} "
        f"sequence{'s' * (result.cached_sequences != 1)} of the full length, "
        f"{result.sequence_tokens:,} tokens."
    )


def _response_tokens(result: MemoryPlan, config: Config) -> int:
    """Return the room for a response after the longest prompt, within the model's positions."""
    return max(result.sequence_tokens - config.data.max_prompt_tokens, 1)


def _describe_cut(result: MemoryPlan, config: Config) -> str | None:
    """Describe the job that was planned, if the model's positions make it shorter than asked."""
    room, asked = _response_tokens(result, config), config.rollout.max_new_tokens
    if room >= asked:
        return None
    return (
        f"a shorter job: with the model's {result.sequence_tokens:,} positions, a response to the "
        f"longest prompt is cut at {room:,} token{'s' * (room != 1)}, and not at {asked:,}"
    )


def _explain_shortage(result: MemoryPlan, config: Config) -> str:
    if config.learner.recompute == "auto":  # It has tried recomputing everything already.
        config = config.model_copy(update={"learner": LearnerConfig(recompute=True)})
    for phase, (needed, limit) in result.excesses.items():
        unit = "node" if phase == "host" else "rank"
        is_reference = phase == "update" and result.peaks_in_reference
        return (
            f"The {phase} needs {_gib(needed)} GiB per {unit}, but the limit is {_gib(limit)} GiB. "
            f"{advice('reference' if is_reference else phase, config)}"
        )
    return (
        f"The KV cache cannot hold one sequence of {result.sequence_tokens:,} tokens. "
        "Raise rollout.kv_cache_gb or parallel.tp, or lower rollout.max_new_tokens."
    )


def _gib(size: int | None) -> str:
    return "" if not size else f"{size / GIB:.2f}"
