"""Is it worth training in NVFP4? Five arms of the SmolLM2 example, from one or more seeds.

    python tools/learning_pretrained.py runs/smollm2 --seeds 3

It trains two runs at a time, on one core each, and then measures the held-out set. Running the
command again resumes it.
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from learning_intervals import Outcomes, describe

from megatron_fp4 import Config, UserError, load_config
from megatron_fp4.compat.megatron_import import import_megatron
from megatron_fp4.data import PromptSet

EXAMPLE = Path(__file__).parents[1] / "examples/smollm2-next-word.yaml"
REWARD = EXAMPLE.with_name("first_word_reward.py")
# The recipe that each arm is measured under, and the run whose weights it has.
ARMS = {
    "`nvfp4`": ("nvfp4", "nvfp4"),
    "`nvfp4`, pulled towards BF16": ("nvfp4", "pulled"),
    "`bf16`": ("bf16", "bf16"),
    "`bf16`, quantised afterwards": ("nvfp4", "bf16"),
    "`bf16`, quantised and distilled": ("nvfp4", "distilled"),
}
_PROMPTS_PER_BATCH = 64
_RUNS_AT_ONCE = 2


def train(command: str, folder: Path, settings: list[str]) -> bool:
    """Run `command` in a subprocess on one core, logging beside `folder`. Return if it worked."""
    words = [sys.executable, "-m", "megatron_fp4", command, *settings, f"run.dir={folder}"]
    log = folder.with_name(f"{folder.name}.log")
    with log.open("a") as output:
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        code = subprocess.call(words, stdout=output, stderr=output, env=environment)
    print(f"{folder.name}: " + (f"failed, see {log}" if code else "done"), flush=True)
    return code == 0


def train_all(options: argparse.Namespace) -> bool:
    """Make each seed's four runs, each in the folder `NAME-SEED`. Return whether all worked."""

    def run(name: str, seed: int) -> bool:
        shared = [str(EXAMPLE), *options.overrides, f"run.seed={seed}", "data.eval=[]"]
        own = [f"precision.recipe={'bf16' if name == 'bf16' else 'nvfp4'}"]
        own += [f"algorithm.kl_coef={options.kl_coef}"] if name == "pulled" else []
        worked = train("train", options.folder / f"{name}-{seed}", shared + own)
        if worked and name == "bf16":
            own = [f"model.path={options.folder}/bf16-{seed}", "precision.recipe=nvfp4"]
            own += [f"run.steps={options.distill_steps}", f"optim.lr={options.distill_lr}"]
            return train("distill", options.folder / f"distilled-{seed}", shared + own)
        return worked

    jobs = [(name, seed) for seed in range(options.seeds) for name in ("bf16", "nvfp4", "pulled")]
    with ThreadPoolExecutor(_RUNS_AT_ONCE) as pool:
        return all(list(pool.map(run, *zip(*jobs, strict=True))))


@torch.no_grad()
def measure(config: Config) -> Outcomes:
    """Return, for each held-out prompt, whether the answer is the likeliest next word.

    One forward gives both outcomes: among all tokens, which is the greedy response of one token,
    and among the prompt's `choices`.
    """
    from megatron_fp4.learner.packing import pack
    from megatron_fp4.model.forward_context import ForwardContext
    from megatron_fp4.rollouts.record import Rollout
    from megatron_fp4.weights.load import load_policy
    from megatron_fp4.weights.source import find_model

    source = find_model(config.model)
    policy = load_policy(source, config, trainable=False).eval()
    rows = PromptSet(config.data.eval, config.data, source.tokenizer)
    count = min(len(rows), config.eval.max_prompts or len(rows))
    is_correct = runpy.run_path(str(REWARD))["compute_score"]
    free, forced = [False] * count, [False] * count
    for first in range(0, count, _PROMPTS_PER_BATCH):
        prompts = [rows[index] for index in range(first, min(first + _PROMPTS_PER_BATCH, count))]
        batch = pack([Rollout(prompt.ids, [0]) for prompt in prompts], [*range(len(prompts))], 1)
        context = ForwardContext(
            positions=batch.positions, sequences=batch.sequences, moe=policy.moe_context()
        )
        logits = policy.logits(policy.hidden_states(batch.tokens, context), batch.rows)
        for member, row in zip(batch.members, logits, strict=True):
            answer, choices = prompts[member].ground_truth, prompts[member].extra_info["choices"]
            greedy = source.tokenizer.decode([int(row[: source.architecture.vocab_size].argmax())])
            free[first + member] = is_correct("", greedy, answer, {})
            ids = [source.tokenizer.encode(f" {choice}") for choice in choices]
            if any(len(tokens) != 1 for tokens in ids):
                raise UserError(f"Each of {choices} must be one token. Use SmolLM2's tokenizer.")
            best = choices[int(row[[token for (token,) in ids]].argmax())]
            forced[first + member] = best == answer
    return Outcomes(free, forced)


def describe_training(run: Path) -> str:
    steps = [row for row in _read_rows(run / "metrics.jsonl") if "mismatch/max_abs" in row]
    minutes = sum(row["time/step"] for row in steps) / 60
    mismatch = max(row["mismatch/max_abs"] for row in steps)
    return (
        f"`{run.name}`: {len(steps)} steps in {minutes:.0f} minutes; largest mismatch {mismatch}."
    )


def _read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every arm")
    parser.add_argument("--seeds", type=int, default=1, help="runs of each arm")
    parser.add_argument("--kl-coef", type=float, default=0.1, help="of the pull towards BF16")
    parser.add_argument("--distill-steps", type=int, default=20)
    parser.add_argument("--distill-lr", type=float, default=1e-5)
    options = parser.parse_intermixed_args()
    folder, seeds = options.folder, range(options.seeds)
    load_config(EXAMPLE, options.overrides)  # A wrong key is refused before anything starts.
    folder.mkdir(parents=True, exist_ok=True)
    if not train_all(options):
        sys.exit("A run failed. The same command tries it again.")

    def outcomes(recipe: str, *model: str) -> Outcomes:
        settings = [*options.overrides, *model, f"precision.recipe={recipe}"]
        return measure(load_config(EXAMPLE, settings))

    def trained(recipe: str, run: str) -> Outcomes:
        by_seed = [outcomes(recipe, f"model.path={folder}/{run}-{seed}") for seed in seeds]
        return Outcomes(*zip(*by_seed, strict=True))

    import_megatron()
    from megatron_fp4.parallel import world

    before = {recipe: outcomes(recipe) for recipe in ("nvfp4", "bf16")}
    arms = {name: (before[recipe], trained(recipe, run)) for name, (recipe, run) in ARMS.items()}
    world.leave()
    (folder / "outcomes.json").write_text(json.dumps(arms) + "\n")
    runs = dict.fromkeys(folder / f"{run}-{seed}" for _, run in ARMS.values() for seed in seeds)
    report = "\n".join([describe(arms), "", *map(describe_training, runs)])
    (folder / "report.md").write_text(report + "\n")
    print(report)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
