"""Resolve `reference.path`, and check that it speaks the policy's tokens. This imports no torch."""

from megatron_fp4.config.model import ModelConfig
from megatron_fp4.config.schema import Config
from megatron_fp4.errors import UserError
from megatron_fp4.plan.reference import about_reference
from megatron_fp4.weights.source import ModelSource, find_model


def find_reference(
    config: Config, policy: ModelSource, pinned: ModelConfig | None = None
) -> ModelSource | None:
    """Return the model that `reference.path` names, or None if the reference is the starting model.

    A resumed run gives the `pinned` location at which it first found that model.
    """
    if config.reference.path is None:
        return None
    with about_reference(config):
        reference = find_model(pinned or ModelConfig(path=config.reference.path))
        if difference := _token_difference(reference, policy):
            raise UserError(
                f"Its tokenizer is not the policy's: {difference}. A KL compares two models token "
                "by token, so choose a reference with the same tokenizer."
            )
    return reference


def _token_difference(reference: ModelSource, policy: ModelSource) -> str | None:
    """Describe how the models' tokens differ. Chat templates and unused embedding rows may."""
    rows = reference.architecture.vocab_size
    if not (reference.has_tokenizer and policy.has_tokenizer):
        own = policy.architecture.vocab_size
        return None if rows == own else f"it has {rows} token ids, and the policy {own}"
    theirs, ours = reference.tokenizer.vocabulary, policy.tokenizer.vocabulary
    if len(theirs) != len(ours):
        return f"it has {len(theirs)} tokens, and the policy's {len(ours)}"
    for token in sorted(ours, key=ours.__getitem__):
        if theirs.get(token) != ours[token]:
            found = f"id {theirs[token]}" if token in theirs else "missing"
            return f"the policy's token {ours[token]}, {token!r}, is {found} there"
    return f"its model has only {rows} of the {len(ours)} tokens" if rows < len(ours) else None
