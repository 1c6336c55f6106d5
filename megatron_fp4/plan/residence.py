"""Decide where each parameter's BF16 values are kept. Loading and planning both use this."""

from enum import Enum, auto

from megatron_fp4.config.schema import Config
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.parameters import Parameter, frozen_names


class Residence(Enum):
    """Where a parameter's BF16 values are kept. An NVFP4 copy is always on the GPU."""

    TRAINED = auto()  # On the GPU, with a gradient and optimizer state.
    FROZEN = auto()  # On the GPU, with neither.
    HOST = auto()  # In host memory, since only checkpoints need them.
    DROPPED = auto()  # Nowhere: the model only runs forwards, which read the NVFP4 copy.

    @property
    def is_on_card(self) -> bool:
        return self in (Residence.TRAINED, Residence.FROZEN)


def residences(architecture: Architecture, config: Config, trainable: bool) -> dict[str, Residence]:
    """Return each parameter's residence by name. A model that is not `trainable` is all frozen."""
    table = architecture.parameters
    frozen = frozen_names(table.values(), config.learner.freeze) if trainable else table.keys()

    def residence(parameter: Parameter) -> Residence:
        if parameter.name not in frozen:
            return Residence.TRAINED
        if not architecture.is_packed(parameter, config.precision):
            return Residence.FROZEN
        if not trainable:
            return Residence.DROPPED
        # With `precision.backward=original`, input gradients are computed from the BF16 weights.
        return Residence.FROZEN if config.precision.backward == "original" else Residence.HOST

    return {name: residence(parameter) for name, parameter in table.items()}
