"""Read a Hugging Face checkpoint tensor by tensor, and of each only this rank's rows."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_fp4.errors import UserError
from megatron_fp4.layers.architecture import Architecture
from megatron_fp4.models.hf_names import Shape, tensor_map

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


class SafetensorsFolder:
    """The tensors of a model folder. A file is mapped only while it is being read."""

    def __init__(self, folder: Path) -> None:
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, Shape] = {}
        self.dtypes: dict[str, str] = {}
        index = folder / "model.safetensors.index.json"
        try:
            names = {"model.safetensors"}
            if index.exists():
                names = set(json.loads(index.read_bytes())["weight_map"].values())
            for file in sorted(names):
                with safe_open(folder / file, "pt") as tensors:
                    for name in tensors.keys():  # noqa: SIM118
                        view = tensors.get_slice(name)
                        self.files[name], self.dtypes[name] = folder / file, view.get_dtype()
                        self.shapes[name] = tuple(view.get_shape())
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise UserError(
                f"Cannot read the safetensors weights in {folder} ({error}). "
                "Download the model again, or save it as safetensors."
            ) from error

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        with safe_open(self.files[name], "pt") as tensors:
            return tensors.get_tensor(name) if rows is None else tensors.get_slice(name)[rows]


class HFWeights:
    def __init__(self, folder: Path, architecture: Architecture, model_type: str) -> None:
        self.tensors, self.architecture = SafetensorsFolder(folder), architecture
        self.map = tensor_map(architecture, model_type, self.tensors.files)
        self._check(folder)

    def read(self, name: str, rows: slice) -> Tensor:
        """Rows `rows` of our weight `name`, as far as it has them."""
        parts = list(self.map[name])
        if name.endswith("linear_qkv.weight"):
            return self._read_qkv(parts, rows)
        if ".mlp.gate_up." in name or ".mlp.down." in name:
            return self._read_experts(parts, rows)
        length = self.tensors.shapes[parts[0]][0]
        if rows.start >= length:
            return torch.empty(0, *self.tensors.shapes[parts[0]][1:])
        return self.tensors.read(parts[0], slice(rows.start, min(rows.stop, length)))

    def _read_experts(self, parts: list[str], experts: slice) -> Tensor:
        if len(self.tensors.shapes[parts[0]]) == 3:
            return self.tensors.read(parts[0], experts)
        each = len(parts) // self.architecture.experts
        ours = parts[experts.start * each : experts.stop * each]
        matrices = torch.cat([self.tensors.read(part) for part in ours])
        return matrices.unflatten(0, (len(ours) // each, -1))

    def _read_qkv(self, parts: list[str], rows: slice) -> Tensor:
        """Ours go KV head by KV head: its queries, its key, its value."""
        shape = self.architecture
        per_head = shape.qkv_rows // shape.kv_heads
        first, end = rows.start // per_head, -(-rows.stop // per_head)
        sizes = (shape.queries * shape.head_dim, shape.head_dim, shape.head_dim)
        heads = [
            self.tensors.read(part, slice(first * size, end * size)).unflatten(0, (-1, size))
            for part, size in zip(parts, sizes, strict=True)
        ]
        skipped = first * per_head
        return torch.cat(heads, 1).flatten(0, 1)[rows.start - skipped : rows.stop - skipped]

    def _check(self, folder: Path) -> None:
        expected = {name: size for parts in self.map.values() for name, size in parts.items()}
        stored = self.tensors.shapes
        # Older files keep RoPE's frequencies, and some keep a copy of a tied embedding.
        spare = ("rotary_emb.inv_freq", *["lm_head.weight"] * self.architecture.tie_embeddings)
        missing = [name for name in expected if name not in stored]
        unused = [name for name in stored if name not in expected and not name.endswith(spare)]
        for problem, names in (("lacks", missing), ("has the unused tensor", unused)):
            if names:
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                raise UserError(
                    f"The model in {folder} {problem} {names[0]}{more}. "
                    "Check that its weights and its config.json belong together."
                )
        for name, size in expected.items():
            if stored[name] != size or self.tensors.dtypes[name] not in _FLOAT_TYPES:
                raise UserError(
                    f"{name} in {folder} is {self.tensors.dtypes[name]} {list(stored[name])}, but "
                    f"its config.json describes floats of shape {list(size)}. Use unquantised "
                    "weights that match it."
                )
