# SmolLM2-135M-Instruct in NVFP4 learns from its own BF16 weights, on a CPU:
#   megatron-fp4 distill examples/smollm2-distill.yaml
#   megatron-fp4 export --format nvfp4 --output smollm2-nvfp4 --calibration-rows 8 \
#       examples/smollm2-distill.yaml model.path=runs/smollm2-distill
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
precision:
  recipe: nvfp4
data:
  train: hf:openai/gsm8k:main:train
  max_prompt_tokens: 256
distill:
  source: data # A CPU samples slowly, so this uses GSM8K's written answers.
rollout:
  prompts_per_step: 4
  group_size: 1
  max_new_tokens: 128
learner:
  micro_batch_tokens: 1024
  freeze: [embedding.*]
optim:
  lr: 5.0e-5
  warmup_steps: 3
  schedule: linear
run:
  dir: runs/smollm2-distill
  steps: 60
  save_every: 10
  keep_checkpoints: 1
