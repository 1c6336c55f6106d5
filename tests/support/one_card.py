"""Run a module as one rank, in a way that lets NCCL ranks share a card."""

import os
import runpy
import sys

if __name__ == "__main__":
    # NCCL refuses two ranks on one device of one host.
    os.environ |= {"NCCL_HOSTID": f"rank{os.environ['RANK']}", "NCCL_IB_DISABLE": "1"}
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
