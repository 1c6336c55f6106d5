"""Check the learned drafter at a layout: `torchrun -m tests.support.drafter FOLDER CASE...`."""

import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

from megatron_fp4.families.drafter import DrafterShape
from megatron_fp4.learner.drafter_loss import Text, unroll
from megatron_fp4.learner.packing import pack
from megatron_fp4.model.drafter import DraftModel
from megatron_fp4.model.forward_context import ForwardContext
from megatron_fp4.model.hooks import observed, wrapped
from megatron_fp4.model.taps import gather_taps
from megatron_fp4.parallel import world
from megatron_fp4.sampler import Sampler
from megatron_fp4.sampler.capacity import Capacity
from megatron_fp4.sampler.drafters.budget import DraftBudget
from megatron_fp4.training.algorithms.grpo import train
from megatron_fp4_kernels.vocabulary.sampling import sample
from tests.support.episodes import CONVERSING
from tests.support.models import admit_everything, policy_for
from tests.support.numbers import GPU
from tests.support.runs import random_requests, read_rows, tiny_config

DRAFT_METRICS = ("drafter/", "rollout/tokens_per_step")
QWEN3_5 = (
    "model.family=qwen3_5_moe_text",
    "model.hf_overrides={layer_types: [linear_attention, full_attention], linear_num_key_heads: 2, "
    "linear_num_value_heads: 4, linear_key_head_dim: 16, linear_value_head_dim: 16}",
)
# Each case's layout and model, and what else its training run has.
CASES = {
    "tp-ep-episodes": (
        ("parallel.tp=2", "parallel.ep=2", "rollout.ep=2", "learner.recompute=true"),
        (*CONVERSING, "rollout.max_new_tokens=20", "rollout.group_size=2"),
    ),
    "pp-qwen3.5-resumed": (("parallel.pp=2", *QWEN3_5), ()),
    # One replica has no prompt, and only serves its experts.
    "dp-ep": (("parallel.ep=2", "rollout.ep=2"), ("rollout.prompts_per_step=1",)),
}


def always_drafting():
    """A tiny model's steps are so cheap that the cost model might never choose drafts."""
    return mock.patch.object(DraftBudget, "choose", lambda budget, _: budget.max_drafts)


def chain_logits(model, rollouts, depth=3):
    """Return the micro-batch, its taps, and the logits of the trainer's chains: [depth] tensors."""
    policy, members = model.policy, list(range(len(rollouts)))
    tp, shares = policy.pg_collection.tp.size(), policy.architecture.shares_prefixes
    batch = pack(rollouts, members, tp, shares_prefixes=shares)
    context = ForwardContext(
        positions=batch.positions,
        sequences=batch.sequences,
        moe=policy.moe_context(),
        taps=dict.fromkeys(model.shape.taps),
    )
    text = Text(batch.tokens, batch.positions, batch.rows, batch.sequences)
    with torch.no_grad():
        policy.hidden_states(batch.tokens, context)
        taps = gather_taps(policy, context.taps, model.shape.taps, len(batch.tokens))
        outputs = unroll(model, text, taps, text.anchors, depth)
    return text, taps, [model.logits(x)[:, : len(model.token_ids)] for x in outputs]


def sampled_guesses(*settings):
    """Sample from a cramped cache, and return the drafter, the rollouts and every step's guesses.

    The guesses are [request, position of the latest token, 3], with -1 where no step began, and
    come with their logits. The vocabulary is so small that many chains are right, and the drafter
    lacks two of its tokens.
    """
    sizes = ("model.vocab_size=10", "rollout.max_new_tokens=40", "rollout.max_batch_tokens=48")
    config = tiny_config(*sizes, "rollout.temperature=2", *settings)
    policy = policy_for(config)
    shape = DrafterShape.new(policy.architecture)
    model = DraftModel(replace(shape, vocab_size=8), policy)
    model.initialize()
    model.follow_policy(torch.tensor([0, 1, 3, 4, 5, 7, 8, 9]))
    # A new drafter attends mostly to the latest position, which would hide a wrong earlier key.
    qkv, generator = model.weights["qkv"].detach(), torch.Generator().manual_seed(0)
    qkv.copy_(torch.randn(qkv.shape, generator=generator) * 0.13)
    prompts = random_requests([150, 40], copies=2, vocabulary=10)
    requests = [replace(request, seed=seed) for seed, request in enumerate(prompts)]
    found = torch.full((len(requests) + 1, 200, 3), -1, device=world.device())

    logits = torch.zeros(*found.shape, 8, device=world.device())

    def record(guess, state, slots, ngrams, temperature):
        chain = []
        with observed(model, "logits", lambda output, _: chain.append(output[:, :8])):
            drafts, guesses = guess(state, slots, torch.full_like(ngrams, -1), temperature)
        rows = state.seeds.masked_fill(state.written >= state.budgets, len(requests))
        found[rows, state.positions, : len(chain)] = drafts
        logits[rows, state.positions, : len(chain)] = torch.stack(chain, 1)
        return drafts, guesses

    roomy = Sampler(policy, config.rollout, (), draft_model=model)
    with roomy.running(Capacity(1, 1), config.rollout):
        page_gib = max(world.gather(roomy.runner.cache.page_bytes)) / 2**30
    cramped = config.rollout.model_copy(update={"kv_cache_gb": 8.5 * page_gib})
    sampler = Sampler(policy, cramped, (), draft_model=model)
    admit_everything(sampler)
    with sampler.running(Capacity(len(requests), 190), config.rollout):
        pass
    with always_drafting(), wrapped(sampler.runner._learned, "guess", record):
        rollouts = sampler.generate(requests)
    assert (sampler.counts.graph_replays > 0) == GPU
    assert sampler.counts.decoded_tokens > 1.3 * sampler.counts.decode_steps
    return model, sampler.counts, rollouts, (found.cpu(), logits.cpu())


def assert_guesses_follow_the_trainer(model, rollouts, found):
    """Compare each guess whose earlier ones were right with the trainer's logits plus the noise."""
    compared, ids = [0, 0, 0], model.token_ids
    for seed, rollout in enumerate(rollouts):
        text, _, expected = chain_logits(model, [rollout])
        latest = torch.from_numpy(text.anchors + 1)
        tokens = torch.tensor([*rollout.prompt_ids, *rollout.response_ids, -2, -2])
        counts = torch.ones_like(latest, dtype=torch.bool)
        for depth in range(3):
            guess, logits = (table[seed, latest, depth] for table in found)
            counts &= (guess >= 0) & torch.from_numpy(text.has_target(text.anchors, depth + 1))
            # The two sides attend with different kernels, and round to BF16 between operators.
            torch.testing.assert_close(
                logits[counts], expected[depth].cpu()[counts], atol=0.1, rtol=0
            )
            whole = torch.full((len(logits), 10), -torch.inf).index_copy(1, ids.cpu(), logits)
            inputs = (whole, torch.full_like(latest, seed), latest + depth + 1)
            noisy = sample(*(x.to(ids.device) for x in inputs), 0.5, 10).cpu()
            assert torch.equal(guess[counts], noisy[counts])
            compared[depth] += int(counts.sum())
            counts &= guess == tokens[latest + depth + 1]
    assert min(compared) > 5


def results_of(run_dir):
    """Return what a run's results are: its metrics but the drafts', and its rollouts."""
    skipped = ("time/", "speed/", "memory/", "network/", *DRAFT_METRICS)
    rows = read_rows(run_dir / "metrics.jsonl")
    metrics = [{key: x for key, x in row.items() if not key.startswith(skipped)} for row in rows]
    files = sorted((run_dir / "rollouts").iterdir())
    assert files and all(row["train/grad_norm"] > 0 for row in metrics)
    return metrics, [read_rows(file) for file in files]


def train_both(folder, *settings, resumes):
    """Train two steps without drafts, and two with the learned drafter."""
    common = (*settings, "run.rollouts_every=1")
    train(tiny_config(*common, f"run.dir={folder}/plain", "run.steps=2", "rollout.draft_tokens=0"))
    learned = (*common, f"run.dir={folder}/learned", "rollout.drafter=learned")
    with always_drafting():
        for steps in (1, 2) if resumes else (2,):
            train(tiny_config(*learned, f"run.steps={steps}"))


def training_state(run_dir, step):
    folder = run_dir / "checkpoints" / f"step-{step:06d}" / "drafter"
    return load_file(folder / "training_state.safetensors")


if __name__ == "__main__":
    for name in sys.argv[2:]:
        layout, run = CASES[name]
        folder = Path(sys.argv[1]) / name
        train_both(folder, *layout, *run, resumes="resumed" in name)
        if not name.startswith("dp"):
            _, _, rollouts, found = sampled_guesses(*layout)
            torch.save((rollouts, found), folder / f"guesses-{world.rank()}.pt")
