"""Is it worth training in NVFP4? Seven arms of the SmolLM2 example, from one or more seeds.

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
from typing import TYPE_CHECKING, Any

import torch
from learning_intervals import Outcomes, describe
from torch import Tensor

from megatron_fp4 import Config, UserError, load_config
from megatron_fp4.compat.megatron_import import import_megatron
from megatron_fp4.data import PromptSet
from megatron_fp4.weights.source import ModelSource, find_model
from megatron_fp4_kernels.formats.nvfp4 import split_nibbles

if TYPE_CHECKING:
    from megatron_fp4.model.policy import Policy

EXAMPLE = Path(__file__).parents[1] / "examples/smollm2-next-word.yaml"
REWARD = EXAMPLE.with_name("first_word_reward.py")
# The recipe that each arm is measured under, and the run whose weights it has.
ARMS = {
    "`nvfp4`": ("nvfp4", "nvfp4"),
    "`nvfp4`, pulled towards BF16": ("nvfp4", "pulled"),
    "`nvfp4`, with LoRA": ("nvfp4", "lora"),
    "`nvfp4`, with the FP8 backward": ("nvfp4", "fp8"),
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
    """Make each seed's six runs, each in the folder `NAME-SEED`. Return whether all worked."""
    own_settings = {
        "bf16": ["precision.recipe=bf16"],
        "nvfp4": [],
        "pulled": [f"algorithm.kl_coef={options.kl_coef}"],
        "fp8": ["precision.backward=fp8"],
        "lora": [f"lora.rank={options.lora_rank}", f"optim.lr={options.lora_lr}"],
    }

    def run(name: str, seed: int) -> bool:
        shared = [str(EXAMPLE), *options.overrides, f"run.seed={seed}", "data.eval=[]"]
        worked = train("train", options.folder / f"{name}-{seed}", shared + own_settings[name])
        if worked and name == "bf16":
            own = [f"model.path={options.folder}/bf16-{seed}", "precision.recipe=nvfp4"]
            own += ["rollout.group_size=1", "rollout.prompts_per_step=32"]
            own += [f"optim.lr={options.distill_lr}"]
            return train("distill", options.folder / f"distilled-{seed}", shared + own)
        return worked

    jobs = [(name, seed) for seed in range(options.seeds) for name in own_settings]
    with ThreadPoolExecutor(_RUNS_AT_ONCE) as pool:
        return all(list(pool.map(run, *zip(*jobs, strict=True))))


@torch.no_grad()
def measure(policy: "Policy", source: ModelSource, config: Config) -> Outcomes:
    """Return, for each held-out prompt, whether the answer is the likeliest next word.

    One forward gives both outcomes: among all tokens, which is the greedy response of one token,
    and among the prompt's `choices`.
    """
    from megatron_fp4.learner.packing import pack
    from megatron_fp4.model.forward_context import ForwardContext
    from megatron_fp4.rollouts.record import Rollout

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


def codes_of(policy: "Policy") -> Tensor:
    """Return the E2M1 code of each packed weight."""
    packed = (module.packed for _, module in policy.named_weights())
    return torch.cat([split_nibbles(p.load().codes).flatten() for p in packed if p is not None])


def describe_training(run: Path, changed_codes: float) -> str:
    steps = [row for row in _read_rows(run / "metrics.jsonl") if "mismatch/max_abs" in row]
    minutes = sum(row["time/step"] for row in steps) / 60
    mismatch = max(row["mismatch/max_abs"] for row in steps)
    return (
        f"`{run.name}`: {len(steps)} steps in {minutes:.0f} minutes; largest mismatch {mismatch}; "
        f"{changed_codes:.1%} of its NVFP4 codes differ from the starting model's."
    )


def _read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def report_on(folder: Path, overrides: list[str], seeds: range) -> str:
    """Measure every arm before and after training, and describe the results."""
    from megatron_fp4.weights.load import load_policy

    def load(recipe: str, *model: str) -> tuple["Policy", ModelSource, Config]:
        config = load_config(EXAMPLE, [*overrides, *model, f"precision.recipe={recipe}"])
        source = find_model(config.model)
        return load_policy(source, config, trainable=False).eval(), source, config

    before = {recipe: measure(*load(recipe)) for recipe in ("nvfp4", "bf16")}
    starting_codes = codes_of(load("nvfp4")[0])
    arms, runs = {}, []
    for name, (recipe, prefix) in ARMS.items():
        by_seed = []
        for run in (folder / f"{prefix}-{seed}" for seed in seeds):
            policy, source, config = load(recipe, f"model.path={run}")
            by_seed.append(measure(policy, source, config))
            if recipe == "nvfp4":
                changed = (codes_of(policy) != starting_codes).float().mean().item()
                runs.append(describe_training(run, changed))
        arms[name] = (before[recipe], Outcomes(*zip(*by_seed, strict=True)))
    (folder / "outcomes.json").write_text(json.dumps(arms) + "\n")
    return "\n".join([describe(arms), "", *runs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every arm")
    parser.add_argument("--seeds", type=int, default=1, help="runs of each arm")
    parser.add_argument("--kl-coef", type=float, default=0.1, help="of the pull towards BF16")
    parser.add_argument("--lora-rank", type=int, default=16)
    parser.add_argument("--lora-lr", type=float, default=7e-4)
    parser.add_argument("--distill-lr", type=float, default=2e-5)
    options = parser.parse_intermixed_args()
    folder = options.folder
    load_config(EXAMPLE, options.overrides)  # A wrong key is refused before anything starts.
    folder.mkdir(parents=True, exist_ok=True)
    if not train_all(options):
        sys.exit("A run failed. The same command tries it again.")

    import_megatron()
    from megatron_fp4.parallel import world

    report = report_on(folder, options.overrides, range(options.seeds))
    world.leave()
    (folder / "report.md").write_text(report + "\n")
    print(report)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
