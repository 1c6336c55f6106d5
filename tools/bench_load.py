"""Time loading an NVFP4 model that has the tensors of Qwen3-30B-A3B, at a small width.

`python tools/bench_load.py` writes such a model from random weights, and loads it for sampling and
then for training. At this width the time goes to the number of tensors, and not to their bytes.
"""

import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from megatron_fp4 import load_config
from megatron_fp4.compat.megatron_import import import_megatron

SHAPE = (
    "model.layers=48 model.experts=128 model.top_k=8 model.hidden_size=64 model.head_dim=16 "
    "model.expert_width=32"
)
# This gives four shards, which is what the real model's 18 GB take at 5 GB each.
SHARD_BYTES = 6 << 20


def write_model(folder: Path) -> None:
    """Write the tensors that `export` would, with an `input_scale` of 1 and no calibration."""
    from megatron_fp4.export.gather import gather_weights
    from megatron_fp4.weights.hf import files
    from megatron_fp4.weights.hf.writer import hf_tensors
    from megatron_fp4.weights.load import load_policy
    from megatron_fp4.weights.source import find_model

    config = load_config(None, SHAPE.split())
    source = find_model(config.model)
    source.describe_in(folder)
    weights = gather_weights(load_policy(source, config, trainable=False))
    tensors = (item for p, whole in weights for item in hf_tensors(p, p.modelopt_form, whole, 1.0))
    with patch.object(files, "SHARD_BYTES", SHARD_BYTES):
        files.write_safetensors(folder, tensors)


def main() -> None:
    import_megatron()
    from megatron_fp4.parallel import world
    from megatron_fp4.weights.hf.files import SafetensorsFolder
    from megatron_fp4.weights.load import load_policy
    from megatron_fp4.weights.source import find_model

    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        stored = SafetensorsFolder(Path(folder)).files
        print(f"{len(stored):,} tensors in {len(set(stored.values()))} shards")
        config = load_config(None, [f"model.path={folder}"])
        for purpose, trainable in (("sampling", False), ("training", True)):
            start, cpu_start = time.perf_counter(), time.process_time()
            load_policy(find_model(config.model), config, trainable=trainable)
            seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
            print(f"loading for {purpose}: {seconds:.1f} s, {cpu_seconds:.1f} CPU seconds")
    world.leave()


if __name__ == "__main__":
    main()
