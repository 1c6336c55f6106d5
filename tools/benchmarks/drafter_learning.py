"""How soon the learned drafter guesses a text model, which `sft` first pretrains here.

The text is torch's Python source, with a tokenizer that is trained on it. GRPO steps then sample
continuations at temperature 1, with a reward that means nothing, until they have 15 million tokens.
Every decode step makes all its drafts, whatever the cost model would choose.
"""

import json
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import TokenizersBackend

from megatron_fp4 import load_config
from megatron_fp4.sampler.drafters.budget import DraftBudget
from megatron_fp4.training.algorithms.grpo import GRPO
from megatron_fp4.training.algorithms.sft import sft
from megatron_fp4.training.trainer import open_run
from tools.benchmarks.measure import Row

_MODEL = (
    *("model.family=llama", "model.layers=16", "model.hidden_size=512", "model.expert_width=1536"),
    *("model.heads=8", "model.kv_heads=4", "model.head_dim=64", "model.embedding_std=0.02"),
)
_PROMPT_TOKENS = 32


class Workload(NamedTuple):
    """The sizes of the benchmark. A window is a prompt and its continuation."""

    files: int = 100_000
    vocab_size: int = 8192
    window: int = 256
    pretraining_steps: int = 1200
    pretraining_rows: int = 96
    prompts_per_step: int = 256
    tokens: int = 15_000_000


def run(arguments: Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield from pretrain_and_draft(Path(folder), Workload(), arguments.overrides)


def pretrain_and_draft(folder: Path, sizes: Workload, overrides: Sequence[str]) -> Iterator[Row]:
    """Yield the figures of GRPO's steps 1, 2, 4, 8 and so on, and those of its last step."""
    shared = (f"data.train={_write_text(folder, sizes)}", "learner.micro_batch_tokens=32768")
    pretraining = (
        *(f"model.tokenizer={folder}/tokenizer", "precision.recipe=bf16", f"run.dir={folder}/sft"),
        *("optim.lr=1.5e-3", "optim.schedule=linear", "run.save_every=0"),
        f"optim.warmup_steps={sizes.pretraining_steps // 20}",
        f"run.steps={sizes.pretraining_steps}",
        f"rollout.prompts_per_step={sizes.pretraining_rows}",
    )
    sft(load_config(None, [*_MODEL, *shared, *pretraining, *overrides]))

    group_size, new_tokens = 4, sizes.window - _PROMPT_TOKENS
    step_tokens = sizes.prompts_per_step * group_size * new_tokens
    steps = sizes.tokens // step_tokens + 1
    sampling = (
        *(f"model.path={folder}/sft", "precision.recipe=nvfp4", f"run.dir={folder}/grpo"),
        *("rollout.drafter=learned", "rollout.ignore_eos=true", "rollout.max_requests=1024"),
        f"reward.function={Path(__file__).with_name('reward.py')}:checksum",
        f"rollout.drafter_tokens={2 * step_tokens}",
        f"rollout.prompts_per_step={sizes.prompts_per_step}",
        f"rollout.group_size={group_size}",
        f"rollout.max_new_tokens={new_tokens}",
        f"run.steps={steps}",
    )
    config = load_config(None, [*shared, *sampling, *overrides])
    always = mock.patch.object(DraftBudget, "choose", lambda budget, _: budget.max_drafts)
    with always, open_run(config, GRPO) as run:
        grpo = GRPO(run)
        for step in range(1, steps + 1):
            metrics = grpo.step(step).metrics
            if step.bit_count() == 1 or step == steps:
                yield {
                    "tokens before": f"{(step - 1) * step_tokens:,}",
                    "tokens a step": metrics["rollout/tokens_per_step"],
                    "first guess right": metrics["drafter/acceptance"],
                    "the n-grams'": metrics["drafter/ngram_acceptance"],
                    "entropy": metrics["train/entropy"],
                    "mismatch": metrics["mismatch/max_abs"],
                }


def _write_text(folder: Path, sizes: Workload) -> Path:
    """Write a tokenizer to `folder`, and a file of rows that are windows of the text."""
    paths = sorted(Path(torch.__file__).parent.rglob("*.py"))[: sizes.files]
    texts = [path.read_text(encoding="utf-8", errors="ignore") for path in paths]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        texts[::8], sizes.vocab_size, show_progress=False, special_tokens=["<eos>"]
    )
    tokenizer.save(file := str(folder / "tokenizer.json"))
    TokenizersBackend(tokenizer_file=file, eos_token="<eos>").save_pretrained(folder / "tokenizer")
    ids = np.array([id_ for text in tokenizer.encode_batch(texts) for id_ in text.ids])
    windows = ids[: len(ids) - len(ids) % sizes.window].reshape(-1, sizes.window).tolist()
    rows = ({"prompt_ids": w[:_PROMPT_TOKENS], "response_ids": w[_PROMPT_TOKENS:]} for w in windows)
    (path := folder / "text.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
