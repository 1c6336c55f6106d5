"""The errors that the command line reports without a traceback."""


class UserError(Exception):
    """A mistake in the user's config, files or environment. The message names cause and fix."""


class MismatchError(Exception):
    """Sampler and learner disagree under a recipe that promises equal bits."""
