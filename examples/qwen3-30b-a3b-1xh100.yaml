# DAPO on Qwen3-30B-A3B, on one H100. LoRA adapters train attention and every expert. The GPU
# holds the experts only in NVFP4, and the host holds the 60 GB of their BF16 base (docs/lora.md).
# This shape has run only with random weights. The planner predicts that it fits:
#   megatron-fp4 plan examples/qwen3-30b-a3b-1xh100.yaml --gpu h100 --gpus-per-node 1
model:
  path: Qwen/Qwen3-30B-A3B
precision:
  recipe: nvfp4
  kv_cache: fp8  # Nearly twice as many responses fit in the KV cache.
data:
  train: hf:BytedTsinghua-SIA/DAPO-Math-17k
  max_prompt_tokens: 1024
  # With thinking on, most responses would be cut off before their answer, and earn 0.
  chat_template_args: {enable_thinking: false}
reward:
  function: math
  overlong_tokens: 1024
  overlong_penalty: 0.5  # DAPO's 1.0 is for rewards of -1 and 1. Ours are 0 and 1.
rollout:
  prompts_per_step: 16
  group_size: 8
  max_new_tokens: 4096
algorithm:
  clip_low: 0.2
  clip_high: 0.28
  average: token
  resample_rounds: 2
lora:
  rank: 16
learner:
  recompute: auto
optim:
  lr: 1.0e-5  # Adapters want about ten times the rate of whole weights.
  warmup_steps: 20
run:
  dir: runs/qwen3-30b-a3b-1xh100
  steps: 500
  save_every: 10
