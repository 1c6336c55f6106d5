# An OpenAI Agents SDK agent on GSM8K, on one GPU. It needs `pip install openai-agents`.
model:
  path: ibm-granite/granite-3.1-1b-a400m-instruct
precision:
  recipe: nvfp4
data:
  train: hf:openai/gsm8k:main:train
  max_prompt_tokens: 768
reward:
  function: math
rollout:
  episode: examples/sdk_agent.py:play
  prompts_per_step: 32
  group_size: 8
  max_new_tokens: 768
optim:
  lr: 2.0e-6
  warmup_steps: 10
run:
  dir: runs/granite-gsm8k-sdk-agent
  steps: 200
