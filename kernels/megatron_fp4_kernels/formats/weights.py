"""Expert weights in NVFP4, in the layout that the device's GEMM reads."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from .nvfp4 import BLOCK, Quantized, check_width, global_scale_for
from .quantize import quantize, unpack

# Brings the largest unpacked value, 6 × 448, into E4M3's range.
FP8_DIVISOR = 8


class PackedWeights(ABC):
    """The experts' [N, K] matrices in NVFP4, with a `global_scale` [experts] FP32.

    Every update is in place, so captured CUDA graphs see the new weights.
    """

    def __init__(self, shape: tuple[int, int, int], device: torch.device) -> None:
        check_width(shape[2])
        self.shape = shape
        self.global_scale = torch.ones(shape[0], device=device)

    def quantize_from(self, weights: Tensor) -> None:
        """Quantise `weights` [experts, N, K] BF16 and store the result."""
        flat = weights.flatten(1)
        # On a CPU, `aminmax` along an axis is not vectorised, and is slower than two passes.
        low, high = flat.aminmax(dim=1) if flat.is_cuda else (flat.amin(1), flat.amax(1))
        global_scale = global_scale_for(torch.maximum(-low, high)).repeat_interleave(self.shape[1])
        self.store(quantize(weights.flatten(0, 1), global_scale, keep_unpacked=False))

    def store(self, rows: Quantized) -> None:
        """Copy in `rows` [experts * N, K]. The rows of one expert must share a global scale."""
        self.global_scale.copy_(rows.global_scale[:: self.shape[1]])
        self._store_blocks(rows.codes, rows.scales)

    def load(self) -> Quantized:
        """Return the weights as row-major NVFP4, [experts * N, K]: the inverse of `store`."""
        return Quantized(*self._load_blocks(), self.global_scale.repeat_interleave(self.shape[1]))

    def transposed_fp8(self) -> Tensor:
        """Return the unpacked values divided by FP8_DIVISOR, as [experts, K, N] float8_e4m3fn."""
        values = self.unpack().mT / FP8_DIVISOR
        return values.to(torch.float8_e4m3fn, memory_format=torch.contiguous_format)

    @abstractmethod
    def tensors(self) -> tuple[Tensor, ...]:
        """Return every stored tensor. In each, the experts lie one after another."""

    @abstractmethod
    def unpack(self) -> Tensor:
        """Return code times block scale, [experts, N, K] BF16."""

    @abstractmethod
    def _store_blocks(self, codes: Tensor, scales: Tensor) -> None: ...

    @abstractmethod
    def _load_blocks(self) -> tuple[Tensor, Tensor]: ...


class RowMajorWeights(PackedWeights):
    """The standard row-major NVFP4 layout, which FP4 tensor cores read."""

    def __init__(self, shape: tuple[int, int, int], device: torch.device) -> None:
        super().__init__(shape, device)
        rows, width = shape[0] * shape[1], shape[2]
        self.codes = torch.zeros(rows, width // 2, dtype=torch.uint8, device=device)
        self.scales = torch.zeros(rows, width // BLOCK, dtype=torch.float8_e4m3fn, device=device)

    def tensors(self) -> tuple[Tensor, ...]:
        return self.codes, self.scales, self.global_scale

    def unpack(self) -> Tensor:
        return unpack(self.load()).view(self.shape)

    def _store_blocks(self, codes: Tensor, scales: Tensor) -> None:
        self.codes.copy_(codes)
        self.scales.copy_(scales)

    def _load_blocks(self) -> tuple[Tensor, Tensor]:
        return self.codes, self.scales


class CachedWeights(RowMajorWeights):
    """The reference path's layout, which caches the slow `unpack` until the next update."""

    _unpacked: Tensor | None = None

    def unpack(self) -> Tensor:
        if self._unpacked is None:
            self._unpacked = super().unpack()
        return self._unpacked

    def _store_blocks(self, codes: Tensor, scales: Tensor) -> None:
        super()._store_blocks(codes, scales)
        self._unpacked = None
