# Granite 3.1 1B-A400M on GSM8K with a calculator, on one GPU. `math` grades the last turn.
model:
  path: ibm-granite/granite-3.1-1b-a400m-instruct
precision:
  recipe: nvfp4
data:
  train: hf:openai/gsm8k:main:train
  system_prompt: 'Reason step by step, and put your final answer in \boxed{}.'
  max_prompt_tokens: 768
reward:
  function: math
rollout:
  tools: examples/calculator.py:calculator
  max_turns: 8
  prompts_per_step: 32
  group_size: 8
  max_new_tokens: 768
optim:
  lr: 2.0e-6
  warmup_steps: 10
run:
  dir: runs/granite-gsm8k-calculator
  steps: 200
