"""The errors that the command line reports without a traceback."""

from megatron_fp4.redaction import hide_secrets


class UserError(Exception):
    """A mistake in the user's config, files or environment. The message gives cause and fix."""

    def __init__(self, message: str) -> None:
        super().__init__(hide_secrets(message))


class MismatchError(Exception):
    """The sampler's and the learner's log-probs differ under a recipe that promises equal bits."""
