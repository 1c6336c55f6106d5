model:
  path: null
  tokenizer: digits
  layers: 1
  hidden_size: 16
  heads: 2
  kv_heads: 1
  head_dim: 16
  experts: 3
  top_k: 2
  expert_width: 16
  vocab_size: null
  tie_embeddings: false
  init_std: 0.15
  embedding_std: 1.0
precision:
  recipe: nvfp4
  bf16_first_layers: 0
  bf16_last_layers: 0
  backward: dequantized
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
  max_prompt_tokens: 8
  max_row_bytes: 1048576
  shuffle: true
reward:
  function: rewards.py:checksum
  timeout_s: 10.0
  workers: 1
  overlong_tokens: 0
  overlong_penalty: 1.0
rollout:
  max_new_tokens: 3
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  prompts_per_step: 2
  group_size: 4
  ignore_eos: false
  max_requests: 256
  max_batch_tokens: 8192
  kv_cache_gb: null
  prefix_cache: true
  cuda_graphs: true
algorithm:
  loss: grpo
  clip_low: 0.2
  clip_high: 0.28
  scale_by_std: true
  average: token
  minibatches: 1
  kl_coef: 0.0
  mask_truncated: false
  resample_rounds: 0
  tis_cap: null
learner:
  micro_batch_tokens: 8192
  recompute: false
  freeze: []
optim:
  lr: 0.01
  weight_decay: 0.0
  beta1: 0.9
  beta2: 0.99
  eps: 1.0e-08
  clip_grad: 1.0
  warmup_steps: 0
eval:
  max_new_tokens: 3
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  every: 0
  samples: 1
  max_prompts: null
run:
  dir: run
  steps: 2
  seed: 0
  save_every: 50
  keep_checkpoints: 2
  on_mismatch: stop
