"""Split one of our parameters into the Hugging Face tensors that it was built from."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_fp4.families.parameters import HFParts, Parameter
from megatron_fp4.weights.hf.nvfp4 import nvfp4_tensors
from megatron_fp4_kernels.formats.nvfp4 import Quantized


def hf_tensors(
    parameter: Parameter, form: HFParts, whole: Tensor | Quantized, input_scale: float | None
) -> Iterator[tuple[str, Tensor]]:
    """Yield the named tensors that store `whole` in `form`, without the vocabulary's padding."""
    if isinstance(whole, Quantized):
        yield from nvfp4_tensors(whole, list(form.shapes), input_scale)
        return
    pieces: dict[str, list[Tensor]] = {name: [] for name in form.shapes}
    for span in sorted(form.spans(range(parameter.size)), key=lambda span: span.rows.start):
        pieces[span.tensor].append(whole.flatten()[span.elements])
    for name, shape in form.shapes.items():
        yield name, torch.cat(pieces[name]).view(shape)
