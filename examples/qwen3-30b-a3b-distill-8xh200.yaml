# Qwen3-30B-A3B in NVFP4 learns from its own BF16 weights, on one node of 8 H200s:
#   torchrun --nproc-per-node 8 -m megatron_fp4 distill examples/qwen3-30b-a3b-distill-8xh200.yaml
#   torchrun --nproc-per-node 8 -m megatron_fp4 export --format nvfp4 --output qwen3-nvfp4 \
#       examples/qwen3-30b-a3b-distill-8xh200.yaml model.path=runs/qwen3-30b-a3b-distill
# This config has not been run at this size, and its learning rate is not tuned. The planner
# predicts that it fits:
#   megatron-fp4 plan examples/qwen3-30b-a3b-distill-8xh200.yaml --distill --gpu h200
model:
  path: Qwen/Qwen3-30B-A3B
precision:
  recipe: nvfp4
parallel:
  ep: 8
data:
  train: hf:BytedTsinghua-SIA/DAPO-Math-17k  # Only the prompts are used. Give it your own.
  max_prompt_tokens: 2048
rollout:
  prompts_per_step: 128
  group_size: 1
  max_new_tokens: 16384
learner:
  micro_batch_tokens: 18432  # The longest prompt plus the longest response.
  recompute: auto
optim:
  lr: 1.0e-5
  warmup_steps: 10
run:
  dir: runs/qwen3-30b-a3b-distill
  steps: 200
  save_every: 20
