"""The `data` section: where the prompts come from, and how rows are read."""

from typing import Any

from megatron_fp4.config.section import Count, Section, Strings


class DataConfig(Section):
    train: Strings = ["task:next-digit"]
    """Training prompts: files, globs, `hf:` data sets or a built-in `task:`."""
    eval: Strings = []
    """Held-out data sets, named like `data.train`. Each gets its own metrics."""
    prompt_key: str | None = None
    """The column that holds the prompt, with dots for nesting. Default: detected."""
    answer_key: str | None = None
    """The column that holds the gold answer, with dots for nesting. Default: detected."""
    response_key: str | None = None
    """The column that `sft` trains on, with dots for nesting. Default: detected."""
    system_prompt: str | None = None
    """A system message for prompts that have none."""
    chat_template_args: dict[str, Any] = {}
    """Arguments for the chat template, such as `enable_thinking`."""
    raw_prompts: bool = False
    """Tokenise text prompts as they are, without the chat template."""
    continue_final_message: bool = False
    """If a prompt ends in an assistant message, the response continues that message."""
    max_prompt_tokens: Count = 1024
    """Training prompts that are longer after templating are dropped and counted."""
    max_row_bytes: Count = 1 << 20
    """The size limit of one row of data. A larger row is an error."""
    shuffle: bool = True
    """Shuffle the rows in each epoch, seeded by `run.seed`."""
    skip_bad_rows: bool = False
    """Skip a training row that cannot be templated, tokenised or trained on, with a warning."""
    restart: bool = False
    """If the training data has changed since the checkpoint, resume at its first row."""
