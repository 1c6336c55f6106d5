"""Read a checkpoint's weights and optimizer state, at any parallel layout."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_fp4.compat.torch_adam import set_adam_steps
from megatron_fp4.errors import UserError
from megatron_fp4.families.parameters import Parameter
from megatron_fp4.model.policy import Policy
from megatron_fp4.weights.checkpoint.pieces import code_names, optimizer_pieces
from megatron_fp4.weights.checkpoint.tensors import CheckpointTensors
from megatron_fp4_kernels.formats.nvfp4 import Quantized


class CheckpointWeights:
    """Reads a checkpoint's weights. Imported NVFP4 experts that never changed are read as NVFP4."""

    def __init__(self, folder: Path) -> None:
        self.tensors = CheckpointTensors(folder)

    def read(self, parameter: Parameter, rows: slice) -> Tensor | Quantized:
        names = code_names(parameter)
        if names[0] not in self.tensors:
            return self.tensors.read(parameter.name, rows)
        codes, scales, global_scale = (self.tensors.read(n, rows).flatten(0, 1) for n in names)
        return Quantized(codes, scales.view(torch.float8_e4m3fn), global_scale)


def load_optimizer(folder: Path, policy: Policy, optimizer: Any, steps: int) -> None:
    """Load the master weights and Adam's moments in place. Hyperparameters follow the config."""
    tensors = CheckpointTensors(folder)
    for piece in optimizer_pieces(policy, optimizer):
        if piece.name not in tensors:
            raise UserError(
                f"The checkpoint {folder} has no {piece.name}, so that weight was frozen. "
                "Keep learner.freeze as it was, or start a new run.dir with model.path set to "
                "this one."
            )
        rows = slice(piece.first, piece.first + len(piece.data))
        piece.unpadded.copy_(tensors.read(piece.name, rows))
    set_adam_steps(optimizer, steps)
