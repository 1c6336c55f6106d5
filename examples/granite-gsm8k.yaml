# Granite 3.1 1B-A400M on GSM8K, on one GPU.
model:
  path: ibm-granite/granite-3.1-1b-a400m-instruct
precision:
  recipe: nvfp4
data:
  train: hf:openai/gsm8k:main:train
  system_prompt: 'Reason step by step, and put your final answer in \boxed{}.'
  max_prompt_tokens: 512
  # Add held-out accuracy with: data.eval=hf:openai/gsm8k:main:test
reward:
  function: math
rollout:
  prompts_per_step: 32
  group_size: 8
  max_new_tokens: 512
optim:
  lr: 2.0e-6
  warmup_steps: 10
eval:
  every: 25
  temperature: 0
run:
  dir: runs/granite-gsm8k
  steps: 200
