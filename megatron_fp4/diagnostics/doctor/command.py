"""Answer `doctor`'s questions: does this config run correctly here, and what does NVFP4 gain?"""

import math
import textwrap
from pathlib import Path
from statistics import fmean

import torch

from megatron_fp4.config.schema import Config
from megatron_fp4.diagnostics.align.aligner import Aligner, Comparison, first_step
from megatron_fp4.diagnostics.align.gap_statistics import Gap
from megatron_fp4.diagnostics.doctor.expert_share import expert_share
from megatron_fp4.diagnostics.doctor.time_split import describe_time_split, time_split
from megatron_fp4.diagnostics.text import percent
from megatron_fp4.errors import UserError
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.parallel import world
from megatron_fp4.weights.load import load_policy
from megatron_fp4.weights.source import find_model
from megatron_fp4_kernels.runtime.kernel_path import FP4_CAPABILITIES, KernelPath, kernel_path
from megatron_fp4_kernels.runtime.sizes import cdiv

_LINE_WIDTH = 96


def examine(config: Config, run: Path | None = None) -> str:
    """Sample and score one training step's batch, and return the questions with their answers.

    The time by phase comes from the folder `run`, or from `run.dir` if that holds a run.
    """
    seconds = time_split(run or config.run.dir)
    if run and seconds is None:
        raise UserError(f"{run} has no timed GRPO step. Give --run the run.dir of a `train` run.")
    source = find_model(config.model)
    with first_step(config, source) as (requests, play):
        policy = load_policy(source, config, trainable=False)
        aligner = Aligner(policy, config, source.eos_ids, play=play, tokenizer=source.tokenizer)
        measured = aligner.compare(aligner.sample(requests))
    answers = {
        "Is the algorithm sensitive to the gap?": _sensitivity(config, measured.gap),
        "How much of the work is in the experts?": _work(config, source.architecture, measured),
        "Are sampler and learner aligned here?": _alignment(config, measured.gap),
        "Is FP4 native on this card?": _hardware(),
    }
    answers = {question: textwrap.fill(text, _LINE_WIDTH) for question, text in answers.items()}
    if seconds is not None:
        answers[f"Where did the time of {run or config.run.dir} go?"] = describe_time_split(seconds)
    return "\n\n".join(f"{q}\n{textwrap.indent(text, '  ')}" for q, text in answers.items())


def _sensitivity(config: Config, gap: Gap) -> str:
    algorithm = config.algorithm
    if algorithm.tis_cap is not None:
        return (
            "Partly. Truncated importance sampling keeps the gap out of the clipped ratio, but "
            f"weights each token by it, and is biased where that weight passes {algorithm.tis_cap}."
        )
    low = math.log1p(-algorithm.clip_low) if algorithm.clip_low < 1 else -math.inf
    bounds = f"{low:.2f} to {math.log1p(algorithm.clip_high):+.2f} nats"
    effect = {
        "grpo": f"a token whose gap is outside {bounds} can lose its gradient",
        "gspo": f"a response whose mean gap is outside {bounds} can lose its gradient",
        "cispo": f"the gap reweights each token's gradient, by a ratio clipped to {bounds}",
    }.get(algorithm.loss)
    if effect is None:
        return (
            f"That depends on how {algorithm.loss} uses old_logprobs, which are the sampler's. "
            f"Here {percent(gap.past_clip)} of the tokens have a gap outside {bounds}."
        )
    return (
        f"Yes. The {algorithm.loss} loss divides by the sampler's probabilities, so {effect}. "
        f"Here {percent(gap.past_clip)} of the tokens are outside that range."
    )


def _work(config: Config, model: Architecture, measured: Comparison) -> str:
    rollouts = measured.rollouts
    batch = min(cdiv(len(rollouts), world.data_parallel_size()), config.rollout.max_requests)
    context = round(fmean(len(r.prompt_ids) + len(r.response_ids) / 2 for r in rollouts))
    share = expert_share(model, config.precision, batch, context)
    answer = (
        f"The experts do {percent(share.compute)} of the multiplications. In BF16 they are "
        f"{percent(share.bf16_bytes)} of the bytes that a decode step reads for {batch} sequences "
        f"of {context} tokens."
    )
    if share.bytes_saved:
        answer += (
            f" Under {config.precision.recipe} they are {percent(share.recipe_bytes)} of the "
            f"bytes, and the step reads {percent(share.bytes_saved)} fewer bytes."
        )
    return answer


def _alignment(config: Config, gap: Gap) -> str:
    if not gap.differing:
        return f"Yes. All {gap.tokens:,} sampled log-probs equal the learner's, bit for bit."
    advice = "`megatron-fp4 align` finds the first operator that differs."
    if not config.precision.aligned:
        advice = f"{config.precision.recipe} is unaligned by design. Use precision.recipe=nvfp4."
    return (
        f"No. {gap.differing:,} of {gap.tokens:,} log-probs differ, by {gap.mean_abs:.3g} on "
        f"average and by up to {gap.max_abs:.3g}. {advice}"
    )


def _hardware() -> str:
    device = world.device()
    if device.type != "cuda":
        return "No. There is no GPU, so the slow reference operators run on the CPU."
    card = torch.cuda.get_device_name(device)
    if kernel_path(device) is KernelPath.FP4_CORES:
        return f"Yes. The {card} has FP4 tensor cores, and they passed the start-up check."
    reason = f"The {card} has no FP4 tensor cores"
    if torch.cuda.get_device_capability(device) in FP4_CAPABILITIES:
        reason = f"The FP4 kernels failed their start-up check on this {card}"
    return (
        f"No. {reason}, so BF16 tensor cores compute the same products. "
        "FP4 saves memory and bandwidth here, but no arithmetic."
    )
