"""The settings under which a reference model runs. Loading and planning both use this."""

from collections.abc import Iterator
from contextlib import contextmanager

from megatron_fp4.config.schema import Config
from megatron_fp4.errors import UserError
from megatron_fp4.families.architecture import Architecture


class UnsuitableReferenceLayout(UserError):
    """The layout divides the policy, but not the reference."""


def reference_config(reference: Architecture, config: Config, ranks: int) -> Config:
    """Return `config` with the reference's precision, and refuse a layout that does not suit it.

    The reference is sharded as the policy is. A dense one has no experts for EP to divide.
    """
    layout = config.parallel.model_copy(update={"ep": 1} if reference.is_dense else {})
    precision = config.reference.precision(config.precision)
    with about_reference(config):
        reference.check(precision)
    try:
        reference.check_layout(layout, ranks)
    except UserError as error:
        named = f"reference.path={config.reference.path} is sharded as the policy is, but {error}"
        raise UnsuitableReferenceLayout(named) from error
    return config.model_copy(update={"precision": precision, "parallel": layout})


@contextmanager
def about_reference(config: Config) -> Iterator[None]:
    """Reword the block's errors about a model, so that they name `reference.path`."""
    try:
        yield
    except UserError as error:
        if config.reference.path is None:
            raise
        message = str(error).replace("model.path", "reference.path")
        if not message.startswith("reference.path="):
            message = f"reference.path={config.reference.path}: {message}"
        raise UserError(message) from error
