"""Decide where each parameter's BF16 values are kept. Loading and planning both use this."""

from enum import Enum, auto

from megatron_fp4.config.schema import Config
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.lora import adapters_for
from megatron_fp4.families.parameters import Parameter, frozen_names


class Residence(Enum):
    """Where a parameter's BF16 values are kept. An NVFP4 copy is always on the GPU.

    For a weight with a LoRA adapter, these are its merged values. Its base is always on the host.
    """

    TRAINED = auto()  # On the GPU, with a gradient and optimizer state.
    FROZEN = auto()  # On the GPU, with neither.
    HOST = auto()  # In host memory, since only checkpoints need them.
    DROPPED = auto()  # Nowhere: the kernels read the NVFP4 copy, and no checkpoint holds them.

    @property
    def is_on_card(self) -> bool:
        return self in (Residence.TRAINED, Residence.FROZEN)


def residences(architecture: Architecture, config: Config, trainable: bool) -> dict[str, Residence]:
    """Return each parameter's residence by name. A model that is not `trainable` is all frozen.

    Under LoRA only the adapters' factors are trained, and the result lists those too.
    """
    table = architecture.parameters
    adapters = adapters_for(architecture, config) if trainable else {}
    trains_whole = trainable and not adapters
    frozen = frozen_names(table.values(), config.learner.freeze) if trains_whole else table.keys()

    def residence(parameter: Parameter) -> Residence:
        if parameter.name not in frozen:
            return Residence.TRAINED
        if not architecture.is_packed(parameter, config.precision):
            return Residence.FROZEN
        # With `precision.backward=original`, input gradients are computed from the BF16 weights.
        if trainable and config.precision.backward == "original":
            return Residence.FROZEN
        return Residence.HOST if trains_whole else Residence.DROPPED

    factors = {factor.name: Residence.TRAINED for pair in adapters.values() for factor in pair}
    return {name: residence(parameter) for name, parameter in table.items()} | factors
