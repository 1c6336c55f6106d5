"""Import Megatron without the warnings that do not concern our users."""

import logging
import warnings


def import_megatron() -> None:
    """Import Megatron, and silence its warnings and its logs below ERROR.

    Megatron warns that Transformer Engine and apex are missing, which our layers do not need. It
    also announces deprecations for releases after the pinned one, and its inference engine logs
    every suspend and resume.
    """
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import megatron.core.inference.engines
        import megatron.core.models.gpt
        import megatron.core.optimizer  # noqa: F401
    warnings.filterwarnings("ignore", module=r"megatron\.core")
    warnings.filterwarnings("ignore", ".*falls back to the global process groups")
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
    # The oldest supported torch lacks the new names of these collectives.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated")
    for name in ["megatron", *logging.root.manager.loggerDict]:
        if name.partition(".")[0] == "megatron":
            logging.getLogger(name).setLevel(logging.ERROR)
