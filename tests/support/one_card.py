"""Run a module as one rank, so that NCCL ranks can share one GPU and shut down cleanly."""

import os
import runpy
import sys

from tests.support.gloo import assert_no_worker_is_left

if __name__ == "__main__":
    # NCCL refuses two ranks on one device of one host.
    os.environ |= {"NCCL_HOSTID": f"rank{os.environ['RANK']}", "NCCL_IB_DISABLE": "1"}
    del sys.argv[0]
    # The module must keep no model in a global: Megatron stores an ImportError that pins them.
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    sys.modules["megatron_fp4.parallel.world"].leave()
    assert_no_worker_is_left()
