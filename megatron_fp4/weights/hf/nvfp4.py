"""ModelOpt's NVFP4 format: a matrix's `weight` holds its codes, and other tensors its scales."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_fp4.errors import UserError
from megatron_fp4.families.parameters import Shape
from megatron_fp4_kernels.formats.nvfp4 import BLOCK, Quantized


class NVFP4Names(NamedTuple):
    """The names of the tensors that store one matrix."""

    codes: str
    block_scales: str
    global_scale: str
    input_scale: str


def nvfp4_names(weight: str) -> NVFP4Names:
    input_scale = weight.removesuffix("weight") + "input_scale"
    return NVFP4Names(weight, f"{weight}_scale", f"{weight}_scale_2", input_scale)


def nvfp4_layout(weight: str, shape: Shape) -> dict[str, tuple[str, Shape]]:
    """Return the dtype and shape of a matrix's tensors, except `input_scale`, which we ignore."""
    names, (rows, width) = nvfp4_names(weight), shape
    return {
        names.codes: ("U8", (rows, width // 2)),
        names.block_scales: ("F8_E4M3", (rows, width // BLOCK)),
        names.global_scale: ("F32", ()),
    }


def read_nvfp4(read: Callable[[str], Tensor], weights: Sequence[str], per_expert: int) -> Quantized:
    """Read the matrices named `weights`, concatenated along their rows.

    Each run of `per_expert` matrices belongs to one expert, and must share a global scale.
    """
    names = [nvfp4_names(weight) for weight in weights]
    global_scales = [read(name.global_scale) for name in names]
    for index, name in enumerate(names):
        if global_scales[index] != global_scales[index - index % per_expert]:
            raise UserError(
                f"{name.global_scale} differs from its gate's, but gate and up are one matrix "
                "here. Use the BF16 model that this one was quantised from."
            )
    codes = torch.cat([read(name.codes) for name in names])
    scales = torch.cat([read(name.block_scales) for name in names])
    rows = len(codes) // len(names)
    return Quantized(codes, scales, torch.stack(global_scales).repeat_interleave(rows))


def nvfp4_tensors(
    whole: Quantized, weights: Sequence[str], input_scale: float | None
) -> Iterator[tuple[str, Tensor]]:
    """Split `whole` by rows into the matrices named `weights`, and yield each one's tensors."""
    parts = (part.chunk(len(weights)) for part in (whole.codes, whole.scales, whole.global_scale))
    for weight, codes, scales, global_scale in zip(weights, *parts, strict=True):
        names = nvfp4_names(weight)
        yield names.codes, codes
        yield names.block_scales, scales
        yield names.global_scale, global_scale[0]
        if input_scale is not None:
            yield names.input_scale, torch.tensor(input_scale, dtype=torch.float32)
