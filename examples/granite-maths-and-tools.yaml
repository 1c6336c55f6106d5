# Granite 3.1 1B-A400M on GSM8K, on one GPU: three prompts in four in a single turn, and one with a
# calculator. Each task has its own limits, and is evaluated in its own way.
model:
  path: ibm-granite/granite-3.1-1b-a400m-instruct
precision:
  recipe: nvfp4
data:
  system_prompt: 'Reason step by step, and put your final answer in \boxed{}.'
reward:
  function: math
rollout:
  prompts_per_step: 32
  group_size: 8
tasks:
  maths:
    weight: 3
    data:
      train: hf:openai/gsm8k:main:train
      eval: hf:openai/gsm8k:main:test
      max_prompt_tokens: 512
    rollout:
      max_new_tokens: 512
  calculator:
    weight: 1
    data:
      train: hf:openai/gsm8k:main:train
      eval: hf:openai/gsm8k:main:test
      max_prompt_tokens: 768
    rollout:
      tools: examples/calculator.py:calculator
      max_turns: 8
      max_new_tokens: 768
    eval:
      max_prompts: 256
optim:
  lr: 2.0e-6
  warmup_steps: 10
  schedule: cosine
eval:
  every: 25
  temperature: 0
run:
  dir: runs/granite-maths-and-tools
  epochs: 0.5
