# DAPO on Qwen3-30B-A3B, on one node of 8 B300s.
# This config has not been run at this size. The planner predicts that it fits:
#   megatron-fp4 plan examples/qwen3-30b-a3b-8xb300.yaml --gpu b300 --nodes 1
model:
  path: Qwen/Qwen3-30B-A3B
precision:
  recipe: nvfp4
parallel:
  ep: 8
data:
  train: hf:BytedTsinghua-SIA/DAPO-Math-17k
  max_prompt_tokens: 2048
reward:
  function: math
  overlong_tokens: 4096
  overlong_penalty: 0.5  # DAPO's 1.0 is for rewards of -1 and 1. Ours are 0 and 1.
rollout:
  prompts_per_step: 64
  group_size: 16
  max_new_tokens: 20480
  drafter: learned  # Speculative decoding, which changes no token.
algorithm:
  clip_low: 0.2
  clip_high: 0.28
  average: token
  resample_rounds: 2
learner:
  micro_batch_tokens: 22528  # The longest prompt plus the longest response.
  recompute: auto
optim:
  lr: 1.0e-6
  weight_decay: 0.1
  warmup_steps: 20
run:
  dir: runs/qwen3-30b-a3b-8xb300
  steps: 500
  save_every: 10
