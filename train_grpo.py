"""The entry script for torchrun: `torchrun ... train_grpo.py [CONFIG.yaml] [key=value ...]`."""

import sys

from megatron_fp4.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
