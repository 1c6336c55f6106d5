import importlib.util

import pytest

from megatron_fp4 import UserError
from tools.benchmarks import stock_megatron


@pytest.mark.skipif(importlib.util.find_spec("transformer_engine") is not None, reason="it is here")
def test_the_baselines_are_refused_without_transformer_engine():
    with pytest.raises(UserError, match="te-nvfp4 needs Transformer Engine"):
        stock_megatron.require_transformer_engine("te-nvfp4")
