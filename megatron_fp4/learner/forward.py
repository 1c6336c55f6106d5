"""Score given tokens with the learner's forward, and differentiate a loss of those scores."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_fp4.errors import UserError
from megatron_fp4.learner.loss import Loss
from megatron_fp4.learner.packing import MicroBatch
from megatron_fp4.learner.reference import Reference, ReferencePass
from megatron_fp4.learner.schedule import Schedule
from megatron_fp4.model.head import HeadOutput, Objective
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4.rollouts.record import Floats, Rollout
from megatron_fp4.workers.importing import describe_exception


@dataclass(frozen=True)
class Scores:
    """The results of a forward over some rollouts.

    logprobs: an array for each rollout, with a value for each response token. It is 0 where the
        response mask is false.
    tokens: the number of sampled tokens, on all ranks together.
    entropy_sum: the sum of the entropies at those tokens.
    sums: the statistics that the loss function reported, summed over all ranks.
    kl: if the forward had a reference model, the sum of the divergences at the sampled tokens of
        each rollout.
    """

    logprobs: list[Floats]
    tokens: int
    entropy_sum: float
    sums: dict[str, float]
    kl: list[float] = field(default_factory=list)

    def __add__(self, other: "Scores") -> "Scores":
        """Return the scores of both lists of rollouts, one after the other."""
        names = self.sums | other.sums
        return Scores(
            self.logprobs + other.logprobs,
            self.tokens + other.tokens,
            self.entropy_sum + other.entropy_sum,
            {name: self.sums.get(name, 0.0) + other.sums.get(name, 0.0) for name in names},
            self.kl + other.kl,
        )


class _MicroBatchResult(NamedTuple):
    """The head's outputs, detached, and the loss's statistics.

    error: why the loss function failed. It is raised later, so that all ranks raise it together.
    """

    members: list[int]
    output: HeadOutput
    sums: dict[str, Tensor]
    error: UserError | None = None


def score(
    policy: Policy, rollouts: Sequence[Rollout], temperature: float, micro_batch_tokens: int
) -> Scores:
    """Compute the log-probs of `rollouts` without gradients.

    Every rank passes the whole list and gets all the scores. Each rollout must have at least one
    sampled token.
    """
    policy.eval()
    with torch.no_grad():
        schedule = Schedule(rollouts, micro_batch_tokens, policy)
        scores = run_schedule(policy, policy, schedule, temperature, None)
    own = {index: row for index, row in enumerate(scores.logprobs) if len(row)}
    return replace(scores, logprobs=world.merge_arrays(own, np.float32))


@torch.no_grad()
def summed_kl(
    policy: Policy,
    reference: Reference,
    rollouts: Sequence[Rollout],
    reverse_weight: float,
    micro_batch_tokens: int,
) -> list[float]:
    """Return each rollout's divergence at temperature 1, summed over its sampled tokens.

    Every rank passes the whole list and gets all the sums.
    """
    policy.eval()
    schedule = Schedule(rollouts, micro_batch_tokens, policy, reference.model)
    with reference.run(schedule, Objective(reverse_weight)) as reference_pass:
        return run_schedule(policy, policy, schedule, 1.0, None, reference_pass).kl


def run_schedule(
    policy: Policy,
    ddp_model: torch.nn.Module,
    schedule: Schedule,
    temperature: float,
    loss: Loss | None,
    reference: ReferencePass | None = None,
) -> Scores:
    """Run the forward of every micro-batch, and its backward too if there is a `loss`.

    `ddp_model` is the policy inside Megatron's DDP wrapper, or the policy itself if there is no
    backward. A rollout's log-probs are returned on the leader of the replica that computed them. On
    all other ranks its array is empty.
    """
    head = partial(_head_and_loss, policy, temperature, loss, reference)
    results = schedule.run(policy, head, ddp_model if loss else None, loss.inputs if loss else None)
    scores = _collect(schedule.rollouts, results if world.is_replica_leader() else [])
    if loss is not None and (count := scores.sums.pop("not_finite", 0)):
        raise UserError(
            f"{loss.label} gave a loss or a gradient that is not finite, in {count:.0f} of the "
            "update's micro-batches. The update was not applied."
        )
    return scores


def _head_and_loss(
    policy: Policy,
    temperature: float,
    loss: Loss | None,
    reference: ReferencePass | None,
    batch: MicroBatch,
    hidden: Tensor,
) -> tuple[Tensor, _MicroBatchResult]:
    """Run the LM head and the loss. Returns a scalar that has the loss's gradient, and results."""
    teacher = reference.next_teacher(batch, temperature) if reference else None
    output = policy.logprobs(hidden, batch.rows, batch.targets, temperature, teacher)
    detached = HeadOutput(*(x.detach() for x in output if x is not None))
    result = _MicroBatchResult(batch.members, detached, {})
    trained = {name: x for name, x in output._asdict().items() if x is not None and x.requires_grad}
    gradients = [torch.zeros_like(x) for x in trained.values()]
    if loss is not None and batch.members:
        try:
            gradients, sums = _differentiate(loss, detached, list(trained), batch)
            result = result._replace(sums=sums)
        except UserError as error:
            result = result._replace(error=error)
    terms = ((x * gradient).sum() for x, gradient in zip(trained.values(), gradients, strict=True))
    return sum(terms, hidden.new_zeros((), dtype=torch.float32)), result


def _differentiate(
    loss: Loss, output: HeadOutput, trained: list[str], batch: MicroBatch
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Return the loss's gradients by the `trained` fields of `output`, and its statistics.

    The loss may be the user's code. So it is differentiated on its own, where a failure can be
    told from one of the model's, and cannot leave other ranks waiting in the model's backward.
    """
    leaves = {name: getattr(output, name).detach().requires_grad_() for name in trained}
    value, sums = loss.function(output._replace(**leaves), batch.lengths, **batch.loss_inputs)
    try:
        gradients = torch.autograd.grad(value, list(leaves.values()))
    except Exception as error:
        cause = describe_exception(error)
        raise UserError(f"{loss.label} cannot be differentiated: {cause}.") from error
    is_finite = value.isfinite() & torch.stack(gradients).isfinite().all()
    had_finite_inputs = torch.stack([x for x in output if x is not None]).isfinite().all()
    return list(gradients), sums | {"not_finite": had_finite_inputs & ~is_finite}


def _collect(rollouts: Sequence[Rollout], results: list[_MicroBatchResult]) -> Scores:
    """Split the micro-batches' results by rollout, and sum their statistics over all ranks."""
    logprobs = [np.empty(0, np.float32)] * len(rollouts)
    entropies, kl = list(logprobs), {}
    for result in results:
        values = torch.stack([x for x in result.output if x is not None]).cpu().numpy()
        edges = np.cumsum([rollouts[index].sampled_tokens for index in result.members], dtype=int)
        for index, part in zip(result.members, np.split(values, edges, 1), strict=False):
            mask = rollouts[index].response_mask
            logprobs[index] = np.zeros(len(mask), np.float32)
            logprobs[index][mask], entropies[index] = part[:2]
            if result.output.kl is not None:
                kl[index] = float(np.sum(part[2], dtype=np.float64))

    terms = [(name, float(value)) for result in results for name, value in result.sums.items()]
    entropy = np.concatenate(entropies).sum(dtype=np.float64) if rollouts else 0
    terms.append(("entropy", float(entropy)))
    errors = [result.error for result in results if result.error]
    all_terms, all_kl, all_errors = zip(*world.gather((terms, kl, errors[:1])), strict=True)
    if error := next(chain(errors, *all_errors), None):
        raise error
    sums: dict[str, float] = defaultdict(float)
    for name, value in chain.from_iterable(all_terms):
        sums[name] += value
    tokens = sum(rollout.sampled_tokens for rollout in rollouts)
    by_rollout = [value for _, value in sorted(item for part in all_kl for item in part.items())]
    return Scores(logprobs, tokens, sums.pop("entropy"), dict(sums), by_rollout)
