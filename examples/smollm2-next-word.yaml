# SmolLM2-135M-Instruct learns which word follows another in a list, on a CPU:
# "List: fox lamp rice door key. After lamp comes" has the answer "rice".
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
precision:
  recipe: nvfp4
data:
  train: task:next-word
  eval: task:next-word-test
  raw_prompts: true # The chat template would make each prompt four times as long.
  max_prompt_tokens: 16
reward:
  function: examples/first_word_reward.py:compute_score
  workers: 1
rollout:
  prompts_per_step: 8
  group_size: 8
  max_new_tokens: 1 # Every word of the lists is one token.
  temperature: 0.7
learner:
  freeze: [embedding.*]
optim:
  lr: 7.0e-5
  warmup_steps: 2
  schedule: linear
eval:
  temperature: 0
run:
  dir: runs/smollm2-next-word
  steps: 12 # Few enough that the accuracy ends well below 100%.
