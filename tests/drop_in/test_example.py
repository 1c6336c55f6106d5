import pytest

from tests.support.runs import run_ranks


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.gpu), 2])
def test_the_stock_example_learns_and_exchanges_checkpoints_with_bf16_experts(ranks, tmp_path):
    """EP equals the number of ranks. Megatron's `torch.compile` is off, to save time."""
    result = run_ranks(ranks, "tests.support.stock_run", tmp_path, TORCHDYNAMO_DISABLE="1")
    print(result.stdout)
    assert result.stdout.count(": loss ") == ranks + 2
