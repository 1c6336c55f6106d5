"""Read a Hugging Face checkpoint one tensor at a time, and only the rows that this rank holds."""

from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from megatron_fp4.errors import UserError
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.parameters import HFParts, Parameter, Shape
from megatron_fp4.terminal import say
from megatron_fp4.weights.hf.files import SafetensorsFolder
from megatron_fp4.weights.hf.nvfp4 import nvfp4_layout, nvfp4_names, read_nvfp4
from megatron_fp4_kernels.formats.nvfp4 import Quantized

_FLOATS = "floats"
_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
# Older files store RoPE's frequencies, which we compute. ModelOpt stores static scales and offsets
# for activations and the KV cache, which we do not need: we compute a scale for each token.
_IGNORED_SUFFIXES = (
    "rotary_emb.inv_freq", ".input_scale", ".k_scale", ".v_scale", ".k_bias", ".v_bias"
)  # fmt: skip


class HFWeights:
    """Reads a Hugging Face folder. Opening it checks every tensor's name, dtype and shape."""

    def __init__(self, folder: Path, architecture: Architecture) -> None:
        self.folder = folder
        self.architecture = architecture
        self.tensors = SafetensorsFolder(folder)
        expected = self._expected()
        self._check_names(expected)
        for name, (dtype, shape) in expected.items():
            self._check_tensor(name, dtype, shape)
        self._check_tie()
        self._report_rounding()

    def read(self, parameter: Parameter, rows: slice) -> Tensor | Quantized:
        form = parameter.form_among(self.tensors)
        elements = range(rows.start * parameter.row_size, rows.stop * parameter.row_size)
        spans = list(form.spans(elements))
        if self._is_nvfp4(form):
            per_expert = len(form.shapes) // parameter.shape[0]
            return read_nvfp4(self.tensors.read, [span.tensor for span in spans], per_expert)
        pieces = [self.tensors.read(span.tensor, span.rows).flatten() for span in spans]
        if len(pieces) != 1:  # A rank that holds only vocabulary padding has no piece.
            pieces = [torch.cat(pieces) if pieces else torch.empty(0)]
        return pieces[0].unflatten(0, (len(pieces[0]) // parameter.row_size, *parameter.shape[1:]))

    def _is_nvfp4(self, form: HFParts) -> bool:
        return nvfp4_names(next(iter(form.shapes))).global_scale in self.tensors

    def _expected(self) -> dict[str, tuple[str, Shape]]:
        """Return the dtype and shape of every tensor that the model needs."""
        expected: dict[str, tuple[str, Shape]] = {}
        for parameter in self.architecture.parameters.values():
            form = parameter.form_among(self.tensors)
            is_nvfp4 = self._is_nvfp4(form)
            if is_nvfp4 and not (parameter.quantized and form.are_matrices):
                raise UserError(
                    f"{next(iter(form.shapes))} in {self.folder} is in NVFP4, which is supported "
                    "only for experts stored one by one and for a dense model's MLPs. "
                    "Use the BF16 model that it was quantised from."
                )
            for name, shape in form.shapes.items():
                expected |= nvfp4_layout(name, shape) if is_nvfp4 else {name: (_FLOATS, shape)}
        return expected

    def _check_names(self, expected: Collection[str]) -> None:
        # Some files store a copy of a tied embedding as the LM head.
        known = {*expected, *self.architecture.head.published_form.shapes}
        missing = [name for name in expected if name not in self.tensors]
        mtp = {n for n in self.tensors.files if n.startswith(self.architecture.mtp_prefixes)}
        vision = {n for n in self.tensors.files if n.startswith(self.architecture.vision_prefixes)}
        known |= mtp | vision
        unused = [
            name
            for name in self.tensors.files
            if name not in known and not name.endswith(_IGNORED_SUFFIXES)
        ]
        for problem, names in (("lacks", missing), ("has the unused tensor", unused)):
            if names:
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                raise UserError(
                    f"The model in {self.folder} {problem} {names[0]}{more}. "
                    "Check that its weights and its config.json belong together."
                )
        if mtp:
            tensors = f"{len(mtp):,} tensor{'s' * (len(mtp) > 1)}"
            say(f"Skipped {tensors} of multi-token prediction (MTP). Exports will lack them too.")
        if vision:
            say(f"Skipped the vision tower's {len(vision):,} tensors, and read the text model.")

    def _check_tensor(self, name: str, dtype: str, shape: Shape) -> None:
        found, found_shape = self.tensors.dtypes[name], self.tensors.shapes[name]
        if found_shape != shape or found not in (_FLOAT_TYPES if dtype == _FLOATS else [dtype]):
            raise UserError(
                f"{name} in {self.folder} is {found} {list(found_shape)}, but its config.json "
                f"describes {dtype} of shape {list(shape)}. Use weights that match it."
            )

    def _report_rounding(self) -> None:
        """Say how many tensors are stored with more precision than they are held in."""
        rounded: list[str] = []
        for parameter in self.architecture.parameters.values():
            holds_fp32 = parameter.keeps_fp32 or parameter.dtype == "float32"
            exact = ("U8", "BF16", "F32") if holds_fp32 else ("U8", "BF16")
            names = parameter.form_among(self.tensors).shapes
            rounded += [name for name in names if self.tensors.dtypes[name] not in exact]
        if rounded:
            more = f" and {len(rounded) - 1:,} more" if len(rounded) > 1 else ""
            say(f"Rounded {rounded[0]}{more} from {self.tensors.dtypes[rounded[0]]} to BF16.")

    def _check_tie(self) -> None:
        """Refuse a stored head that differs from the tied embedding, since it would be ignored."""
        (head,) = self.architecture.head.published_form.shapes
        (embedding,) = self.architecture.embedding.form_among(self.tensors).shapes
        if self.architecture.tie_embeddings and head in self.tensors:
            rows = (self.tensors.read(name, slice(0, 1)).bfloat16() for name in (head, embedding))
            if not torch.equal(*rows):
                raise UserError(
                    f"{head} in {self.folder} differs from the embedding that its config.json "
                    "ties it to. Set tie_word_embeddings to false there, or remove the tensor."
                )
