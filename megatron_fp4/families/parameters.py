"""One row of the parameter table, and its mapping to and from Hugging Face tensors."""

import math
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from megatron_fp4.errors import UserError

Shape = tuple[int, ...]


class Kind(Enum):
    """A parameter's role in the model."""

    EMBEDDING = auto()
    HEAD = auto()
    NORM = auto()
    CENTERED_NORM = auto()  # A norm that multiplies by `1 + weight`.
    ROUTER = auto()
    PROJECTION = auto()
    BIAS = auto()


class Sharding(Enum):
    """Which ranks shard a parameter. They always split its first axis."""

    REPLICATED = auto()
    TENSOR = auto()
    VOCABULARY = auto()  # Sharded by TP, after padding with zero rows.
    EXPERT = auto()


class TensorSlice(NamedTuple):
    """The `rows` of the Hugging Face `tensor` that hold `elements` of our flattened parameter."""

    tensor: str
    rows: slice
    elements: slice


@dataclass(frozen=True)
class HFParts:
    """The Hugging Face tensors that make up one parameter, and how they are interleaved.

    shapes: each tensor's shape, by name.
    groups: each tensor is cut into this many equal blocks of rows. The parameter is the first block
        of every tensor, then the second of every tensor, and so on. One group is a concatenation.
    sections: for a tensor that is itself a concatenation, such as a fused QKV, the row count of
        each section. Each section is cut as if it were a separate tensor.
    """

    shapes: dict[str, Shape]
    groups: int = 1
    sections: tuple[int, ...] = ()

    def spans(self, elements: range) -> Iterator[TensorSlice]:
        """Yield the slices that hold the parameter's `elements`. Load and export both use this."""
        start = 0
        for group in range(self.groups):
            for tensor, offset, height, row in self._sections():
                block_rows = height // self.groups
                first, end = (
                    max(start, elements.start),
                    min(start + block_rows * row, elements.stop),
                )
                if first < end:
                    top = offset + group * block_rows + (first - start) // row
                    yield TensorSlice(
                        tensor, slice(top, top + (end - first) // row), slice(first, end)
                    )
                start += block_rows * row

    def _sections(self) -> Iterator[tuple[str, int, int, int]]:
        """Yield each section's tensor name, first row, row count, and elements in a row."""
        for tensor, (height, *rest) in self.shapes.items():
            for index, section in enumerate(self.sections or (height,)):
                yield tensor, sum(self.sections[:index]), section, math.prod(rest)

    def moved(self, old: str, new: str) -> "HFParts":
        """Return a copy whose tensor names start with `new` where they started with `old`."""
        names = (new + n.removeprefix(old) if n.startswith(old) else n for n in self.shapes)
        return replace(self, shapes=dict(zip(names, self.shapes.values(), strict=True)))

    @property
    def are_matrices(self) -> bool:
        return all(len(shape) == 2 for shape in self.shapes.values())


@dataclass(frozen=True)
class Parameter:
    """One parameter of the whole, unsharded model.

    name: its module path, which is also its key in checkpoints and in `learner.freeze`.
    shape: its shape, without the vocabulary's padding.
    forms: the ways in which Hugging Face folders store it. Published checkpoints use the first.
    layer: the index of its layer, or None outside the layers.
    quantized: whether its layer's recipe applies to it.
    trainable: false for a parameter that is never trained, whatever `learner.freeze` says.
    adaptable: false for a projection that never gets a LoRA adapter.
    keeps_fp32: whether it is held in FP32, and not in `dtype`, if the model stores it in FP32.
    """

    name: str
    shape: Shape
    kind: Kind
    forms: tuple[HFParts, ...]
    sharding: Sharding = Sharding.REPLICATED
    layer: int | None = None
    quantized: bool = False
    trainable: bool = True
    adaptable: bool = True
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    keeps_fp32: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def row_size(self) -> int:
        """The number of elements at one index of the first axis."""
        return math.prod(self.shape[1:])

    @property
    def published_form(self) -> HFParts:
        return self.forms[0]

    @property
    def modelopt_form(self) -> HFParts:
        """The form of a ModelOpt export, which stores each expert apart, even in BF16 layers."""
        return next((form for form in self.forms if form.are_matrices), self.published_form)

    def form_among(self, stored: Container[str]) -> HFParts:
        """Return the form that a folder uses, given the names of its `stored` tensors."""
        present = (form for form in self.forms if any(name in stored for name in form.shapes))
        return next(present, self.published_form)


def stored_whole(shape: Shape, *hf_names: str) -> tuple[HFParts, ...]:
    """Return the forms of a parameter that is stored as one tensor, under any of `hf_names`."""
    return tuple(HFParts({name: shape}) for name in hf_names)


def one_tensor(name: str, shape: Shape, kind: Kind, *hf_names: str) -> Parameter:
    """Describe a replicated parameter that Hugging Face stores as one tensor."""
    return Parameter(name, shape, kind, stored_whole(shape, *hf_names))


def frozen_names(parameters: Collection[Parameter], patterns: Iterable[str]) -> set[str]:
    """Return the names of the parameters that are not trainable or that match `patterns`."""
    layers = {parameter.name: parameter.layer for parameter in parameters}
    frozen = {parameter.name for parameter in parameters if not parameter.trainable}
    for pattern in patterns:
        matches = [name for name in layers if fnmatchcase(name, pattern)]
        if not matches:
            examples = ", ".join(name for name, layer in layers.items() if layer in (None, 0))
            raise UserError(
                f"The learner.freeze pattern {pattern!r} matches no parameter. "
                f"Use shell-style patterns for names such as: {examples}."
            )
        frozen.update(matches)
    if len(frozen) == len(layers):
        raise UserError("learner.freeze matches every parameter. Leave some to train.")
    return frozen
