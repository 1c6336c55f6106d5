"""The modules that each own one weight: its parameter, its packed copy and its adapter.

Loading, saving, exporting and requantising all go through `WeightModule`, so none of them needs to
know what kind of weight it handles. The subclasses only say how the ranks divide the weight.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from torch import Tensor, nn

from megatron_fp4.config.recipes import Recipe
from megatron_fp4.model.adapter import Adapter
from megatron_fp4.parallel import world
from megatron_fp4_kernels.formats.nvfp4 import Quantized
from megatron_fp4_kernels.formats.quantize import dequantize
from megatron_fp4_kernels.formats.weights import PackedWeights
from megatron_fp4_kernels.gemm.grouped import Weights, empty_weights
from megatron_fp4_kernels.rowwise.rms_norm import rms_norm


class WeightModule(nn.Module):
    """This rank's shard of one weight. Ranks always divide a weight along its first axis.

    weight: the parameter that the optimizer updates. A packed weight's parameter is empty before
        `fill` and after `release`, and is on the host after `move_to_host`.
    packed: the NVFP4 copy that the forward reads, or None if it reads the parameter.
    lora: the adapter, if the weight has one. The parameter is then frozen, and holds the merged
        values.
    shape: the shard's shape, whether or not the parameter is allocated.
    rows: the rows of the whole weight that the shard holds.
    """

    def __init__(
        self, weight: nn.Parameter, shard_index: int = 0, shape: tuple[int, ...] | None = None
    ) -> None:
        super().__init__()
        self.weight = weight
        self.packed: PackedWeights | None = None
        self.lora: Adapter | None = None
        self.shape = shape or tuple(weight.shape)
        self.rows = slice(shard_index * self.shape[0], (shard_index + 1) * self.shape[0])
        self._has_imported_codes = False

    @property
    def operand(self) -> Weights:
        """The weight in the format that the forward multiplies by."""
        return self.weight if self.packed is None else self.packed

    @property
    def learned(self) -> tuple[Tensor, ...]:
        """The parameters that get this weight's gradient, unless they are frozen."""
        return (self.weight,) if self.lora is None else self.lora.factors

    def project(self, operator: Callable[..., Tensor], x: Tensor, *bias: Tensor | None) -> Tensor:
        """Apply a linear `operator` with this weight, so that its backward reaches `learned`."""
        output = operator(x, self.weight, *bias)
        if self.lora is None or not torch.is_grad_enabled():
            return output
        return self.lora.attach(x, output)

    def imported_codes(self) -> Quantized | None:
        """Return the NVFP4 values that `fill` was given, unless they were requantised since.

        A checkpoint must store them, since quantising the parameter may give other codes.
        """
        return self.packed.load() if self.packed is not None and self._has_imported_codes else None

    def allocate(self) -> None:
        """Give the parameter its memory, if it has none."""
        if not len(self.weight):
            self.weight.data = self.weight.new_empty(self.shape)

    def cast(self, dtype: torch.dtype) -> None:
        """Change the parameter's dtype. This must precede building an optimizer for it."""
        self.weight.data = self.weight.data.to(dtype)

    @torch.no_grad()
    def fill(self, values: Tensor | Quantized) -> None:
        """Load the shard's values into the parameter and the packed copy.

        A tensor may have fewer rows than the shard. The rest is the vocabulary's padding, and is
        zeroed. NVFP4 values are kept exactly, since requantising them could change their codes.
        """
        self.allocate()
        if isinstance(values, Tensor):
            self.weight[: len(values)] = values
            self.weight[len(values) :] = 0
            self._pack()
            return
        parts = (values.codes, values.scales, values.global_scale)
        on_device = Quantized(*(part.to(self.weight.device) for part in parts))
        self.weight.copy_(dequantize(on_device).view(self.shape))
        if self.packed is not None:
            self.packed.store(on_device)
            self._has_imported_codes = True

    def requantize(self) -> None:
        """Make what the forward reads follow the `learned` parameters, in place."""
        if self.lora is None:
            self._pack()
            return
        # The merged BF16 values of packed experts are on the device only during this call.
        is_released = not len(self.weight)
        self.allocate()
        self.lora.merge_into(self.weight)
        self._pack()
        if is_released:
            self.release()

    def _pack(self) -> None:
        if self.packed is not None:
            self.packed.quantize_from(self.weight.detach())
            self._has_imported_codes = False

    def is_finite(self) -> bool:
        """Return whether the shard is free of NaNs and infinities. This waits for the device."""
        tensors = [self.weight.detach()]
        if self.packed is not None and not self.weight.requires_grad:
            # A frozen parameter may have been released. A non-finite value shows in the scales.
            quantized = self.packed.load()
            tensors = [quantized.global_scale, quantized.scales.float()]
        # `aminmax` propagates a NaN, and unlike `isfinite` allocates no tensor of the full size.
        return all(torch.stack(tensor.aminmax()).isfinite().all() for tensor in tensors)

    def release(self) -> None:
        """Free the parameter of a packed weight that this rank neither trains nor saves."""
        self.weight.data = self.weight.new_empty(0, *self.shape[1:])

    def move_to_host(self) -> None:
        """Move to the host the parameter of a frozen packed weight, which checkpoints need."""
        self.weight.data = self.weight.data.cpu()


class Replicated(WeightModule):
    """A weight that every TP rank holds whole and applies to its own tokens or heads."""

    def __init__(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__(_empty_parameter(*shape, dtype=dtype))
        # This flag makes Megatron sum the gradient over the TP ranks.
        self.weight.sequence_parallel = True  # type: ignore[attr-defined]


class RowSharded(WeightModule):
    """A matrix or a bias whose rows, the output features, are divided among the TP ranks."""

    def __init__(self, rows: int, *columns: int, group: dist.ProcessGroup) -> None:
        super().__init__(_empty_parameter(rows // group.size(), *columns), group.rank())
        set_tensor_model_parallel_attributes(self.weight, is_parallel=True, dim=0, stride=1)


class ExpertProjection(WeightModule):
    """One projection of this EP rank's experts, [local experts, N, K], packed if the recipe asks.

    The parameter starts empty, so that loading frozen experts holds one projection at a time in
    BF16 on the device.
    """

    def __init__(self, shape: tuple[int, int, int], recipe: Recipe, ep_rank: int) -> None:
        super().__init__(_empty_parameter(0, *shape[1:]), ep_rank, shape)
        # This flag marks an expert weight for Megatron. It is set at EP 1 too, so that the
        # optimizer's state has the same structure at every layout.
        self.weight.allreduce = False  # type: ignore[attr-defined]
        set_tensor_model_parallel_attributes(self.weight, is_parallel=True, dim=0, stride=1)
        if recipe.fp4_weights:
            self.packed = empty_weights(shape, world.device(), recipe.fp4_activations)

    def forward(self) -> None:
        """Requantise as a module call, whose pre-hook waits for DDP's parameter all-gather."""
        self.requantize()


class RMSNorm(Replicated):
    """The final norm. Megatron's refuses sequence parallelism without Transformer Engine."""

    def __init__(self, hidden_size: int, eps: float, zero_centered: bool, **_: Any) -> None:
        super().__init__(hidden_size)
        self.eps = eps
        self.zero_centered = zero_centered

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, self.zero_centered)[0]


def weight_of(module: WeightModule | None) -> Any:
    """Return the parameter of an optional module, or None if the model lacks that module."""
    return None if module is None else module.weight


def _empty_parameter(*shape: int, dtype: torch.dtype = torch.bfloat16) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device=world.device()))
