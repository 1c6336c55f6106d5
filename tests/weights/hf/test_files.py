import torch
from safetensors.torch import save_file

from megatron_fp4.weights.hf import files
from tests.support.hf_models import load, random_hf_model
from tests.support.numbers import assert_same_tensors


def test_loading_a_model_parses_the_header_of_each_shard_once(tmp_path, monkeypatch):
    random_hf_model("qwen").save_pretrained(tmp_path, max_shard_size="60KB")
    opened, real_open = [], files.safe_open
    monkeypatch.setattr(files, "safe_open", lambda *a: opened.append(a[0]) or real_open(*a))
    load(tmp_path)
    assert len(opened) > 1
    assert sorted(opened) == sorted(tmp_path.glob("*.safetensors"))


def test_tensors_of_every_dtype_and_their_rows_are_read_as_they_were_saved(tmp_path):
    dtypes = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn)
    dtypes += (torch.uint8, torch.int64, torch.bool)
    tensors = {str(dtype): (torch.rand(5, 3, 7) * 99).to(dtype) for dtype in dtypes}
    others = {"scalar": torch.tensor(0.1), "empty": torch.zeros(0, 4)}
    save_file(tensors | others, tmp_path / "model.safetensors", {"format": "pt"})
    folder = files.SafetensorsFolder(tmp_path)
    assert_same_tensors({name: folder.read(name) for name in folder.files}, tensors | others)
    for rows in (slice(1, 3), slice(4, 9)):
        expected = {name: tensor[rows] for name, tensor in tensors.items()}
        assert_same_tensors({name: folder.read(name, rows) for name in tensors}, expected)
