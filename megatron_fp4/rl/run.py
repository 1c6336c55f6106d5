"""What GRPO and supervised training share: the model, the data, the run folder and the steps."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from megatron_fp4.config import Config
from megatron_fp4.config_file import RUN_CONFIG, dump_config
from megatron_fp4.data import PromptSet, PromptStream
from megatron_fp4.errors import UserError
from megatron_fp4.learner.learner import Learner
from megatron_fp4.models.load import load_policy
from megatron_fp4.models.source import ModelSource, find_model
from megatron_fp4.parallel import world
from megatron_fp4.rl.evaluation import evaluate, open_eval_sets
from megatron_fp4.rl.groups import GroupSampler
from megatron_fp4.rl.rewards import Grader
from megatron_fp4.rl.run_log import RunLog, StepReport
from megatron_fp4.sampler import Sampler
from megatron_fp4.terminal import progress, say


@dataclass
class Run:
    """`origin` is the model that the run started from."""

    config: Config
    origin: ModelSource
    learner: Learner
    sample: GroupSampler
    prompts: PromptStream
    eval_sets: dict[str, PromptSet]
    log: RunLog

    def steps(self) -> Iterator[int]:
        last = self.config.run.steps
        with progress("training", last) as show:
            for step in range(1, last + 1):
                yield step
                show(step / last)

    def finish_step(self, step: int, report: StepReport) -> None:
        """Evaluate if it is time, and log."""
        if self._is_due(step, self.config.eval.every):
            report.metrics.update(evaluate(self.eval_sets, self.sample, self.config))
        report.metrics["data/epoch"] = self.prompts.epoch
        self.log.write(step, report)

    def _is_due(self, step: int, every: int) -> bool:
        return step == self.config.run.steps or (every > 0 and step % every == 0)


@contextmanager
def open_run(config: Config, *, need_answers: bool = True) -> Iterator[Run]:
    """Everything that can be a user's mistake is checked before the weights are read."""
    origin = find_model(config.model)
    if origin.tokenizer.vocab_size > origin.architecture.vocab_size:
        raise UserError(
            f"The tokenizer has {origin.tokenizer.vocab_size} tokens, but the model only "
            f"{origin.architecture.vocab_size}. Set model.tokenizer to the model's own."
        )
    rows = PromptSet(
        config.data.train,
        config.data,
        origin.tokenizer,
        need_answers=need_answers,
        vocab_size=origin.architecture.vocab_size,
    )
    say(rows.summary().describe())
    eval_sets = open_eval_sets(config, origin.tokenizer)
    with ExitStack() as stack:
        grader = stack.enter_context(Grader(config.reward))
        policy = load_policy(origin, config, trainable=True)
        learner = Learner(policy, config)
        longest = config.data.max_prompt_tokens + config.rollout.max_new_tokens
        sampler = Sampler(policy, config.rollout, origin.eos_ids, longest)
        if world.rank() == 0:
            config.run.dir.mkdir(parents=True, exist_ok=True)
            (config.run.dir / RUN_CONFIG).write_text(dump_config(config))
        log = stack.enter_context(RunLog(config.run.dir))
        prompts = PromptStream(rows, config.data, config.run.seed)
        sample = GroupSampler(sampler, grader, origin.tokenizer)
        yield Run(config, origin, learner, sample, prompts, eval_sets, log)
