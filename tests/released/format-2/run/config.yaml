model:
  path: /models/tiny-nvfp4
  tokenizer: null
  hf_overrides: {}
  family: null
  layers: 2
  hidden_size: 128
  heads: 4
  kv_heads: 2
  head_dim: 32
  experts: 8
  top_k: 2
  expert_width: 64
  vocab_size: null
  tie_embeddings: false
  init_std: 0.02
  embedding_std: 1.0
precision:
  recipe: nvfp4
  bf16_first_layers: 0
  bf16_last_layers: 0
  backward: dequantized
  kv_cache: bf16
parallel:
  tp: 1
  ep: 1
  pp: 1
data:
  train:
  - task:next-digit
  eval: []
  prompt_key: null
  answer_key: null
  response_key: null
  system_prompt: null
  chat_template_args: {}
  raw_prompts: false
  continue_final_message: false
  max_prompt_tokens: 32
  max_row_bytes: 1048576
  shuffle: true
  skip_bad_rows: false
  restart: false
reward:
  function: rewards.py:checksum
  weights: []
  kwargs: {}
  timeout_s: 10.0
  on_error: lowest
  workers: 1
  concurrency: 128
  accuracy_part: null
  overlong_tokens: 0
  overlong_penalty: 1.0
rollout:
  max_new_tokens: 3
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  prompts_per_step: 2
  group_size: 4
  stop: []
  ignore_eos: false
  max_requests: 256
  max_batch_tokens: 8192
  kv_cache_gb: null
  prefix_cache: true
  cuda_graphs: true
  ep: null
  draft_tokens: 3
  drafter: ngram
  drafter_tokens: 131072
  episode: null
  tools: []
  environment: null
  max_turns: 32
  max_tool_tokens: 2048
  tool_timeout_s: 120.0
  episode_timeout_s: 600.0
algorithm:
  advantage: grpo
  loss: grpo
  kwargs: {}
  clip_low: 0.2
  clip_high: 0.28
  dual_clip: null
  scale_by_std: true
  average: token
  minibatches: 1
  kl_coef: 0.0
  kl_max: null
  distill_coef: 0.0
  mask_truncated: false
  resample_rounds: 0
  resample_on: null
  tis_cap: null
reference:
  path: null
  recipe: bf16
distill:
  source: student
  reverse_weight: 0.0
lora:
  rank: 3
  alpha: 5.0
  targets:
  - '*'
  base: null
learner:
  micro_batch_tokens: 8192
  recompute: auto
  freeze: []
optim:
  lr: 0.01
  weight_decay: 0.0
  beta1: 0.9
  beta2: 0.99
  eps: 1.0e-08
  clip_grad: 1.0
  warmup_steps: 0
  schedule: constant
  min_lr: 0.0
  offload: false
eval:
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  every: 0
  at_start: true
  samples: 1
  max_prompts: null
run:
  dir: run
  steps: 2
  epochs: null
  seed: 0
  save_every: 50
  keep_checkpoints: 2
  rollouts_every: 0
  rollback: null
  on_mismatch: stop
  wandb_project: null
tasks: {}
