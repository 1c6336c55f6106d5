"""Says what a setting of verl or slime is called here, or that it has no counterpart.

The names are those of verl 0.8.0.dev (b178a3c) and slime 0.3.1 (624b824). Each is listed by the
shortest ending that identifies it, and slime's flags are spelled with underscores. A name with
a leading dot must be the whole key.
"""

# What to set here -> verl's and slime's names for it.
_COUNTERPARTS = {
    "model.path": "actor_rollout_ref.model.path hf_checkpoint",
    "model.tokenizer": "tokenizer_path data.tokenizer",
    "model.hf_overrides": "override_config",
    "parallel.tp": "tensor_model_parallel_size",
    "parallel.ep": "expert_model_parallel_size",
    "parallel.pp": "pipeline_model_parallel_size",
    "data.train": "train_files prompt_data",
    "data.eval": "val_files eval_prompt_data",
    "data.prompt_key": "input_key",
    "data.answer_key": "label_key",
    "data.chat_template_args": "apply_chat_template_kwargs",
    "data.raw_prompts, which is its opposite": "apply_chat_template",
    "data.max_prompt_tokens": "max_prompt_length prompt_length rollout_max_prompt_len",
    "data.max_prompt_tokens; longer prompts are always dropped": (
        "filter_overlong_prompts data.truncation"
    ),
    "data.shuffle": "rollout_shuffle",
    "reward.function": "custom_reward_function rm_type custom_rm_path",
    "reward.kwargs": "reward_kwargs",
    "reward.overlong_tokens and reward.overlong_penalty": "overlong_buffer overlong_buffer_cfg",
    "rollout.prompts_per_step": "train_batch_size rollout_batch_size",
    "rollout.group_size": "rollout.n n_samples_per_prompt",
    "rollout.max_new_tokens": "max_response_length response_length rollout_max_response_len",
    "rollout.temperature": "actor_rollout_ref.rollout.temperature rollout_temperature",
    "eval.top_p; training rollouts need 1": "actor_rollout_ref.rollout.top_p rollout_top_p",
    "eval.top_k; training rollouts use none": "actor_rollout_ref.rollout.top_k rollout_top_k",
    "rollout.stop": "rollout_stop",
    "rollout.max_requests": "max_num_seqs",
    "rollout.max_batch_tokens": "max_num_batched_tokens",
    "rollout.prefix_cache": "enable_prefix_caching",
    "rollout.cuda_graphs, which is its opposite": "enforce_eager",
    "rollout.kv_cache_gb, in GiB": "gpu_memory_utilization sglang_mem_fraction_static",
    "rollout.tools or rollout.episode": "multi_turn tool_config_path custom_generate_function_path",
    "rollout.episode": "agent_loop_config_path default_agent_loop",
    "rollout.max_turns": "max_assistant_turns",
    "rollout.max_tool_tokens": "max_tool_response_length",
    "algorithm.loss": "loss_mode loss_type custom_loss_function_path",
    "algorithm.advantage": "adv_estimator advantage_estimator custom_reward_post_process_path",
    "algorithm.clip_low and algorithm.clip_high": "clip_ratio",
    "algorithm.clip_low": "clip_ratio_low eps_clip",
    "algorithm.clip_high": "clip_ratio_high eps_clip_high",
    "algorithm.dual_clip": "clip_ratio_c eps_clip_c",
    "algorithm.average": "loss_agg_mode calculate_per_token_loss",
    "algorithm.scale_by_std": "norm_adv_by_std_in_grpo disable_grpo_std_normalization",
    "algorithm.minibatches, which is the number of updates in a step": (
        "ppo_mini_batch_size global_batch_size num_steps_per_rollout"
    ),
    "algorithm.kl_coef": "kl_loss_coef use_kl_loss",
    "algorithm.kl_coef; the KL is exact, so there is no estimator to choose": "kl_loss_type",
    "algorithm.distill_coef": "use_opd opd_kl_coef distillation_loss_coef use_policy_gradient",
    "reference.path": "ref_load opd_teacher_load teacher_models",
    "the `distill` command, or algorithm.distill_coef in `train`": ".distillation",
    "algorithm.resample_rounds and algorithm.resample_on": (
        "filter_groups dynamic_sampling_filter_path over_sampling_batch_size"
    ),
    "algorithm.tis_cap, which only naive-nvfp4 needs": "rollout_correction use_tis tis_clip",
    "learner.micro_batch_tokens": (
        "ppo_max_token_len_per_gpu ppo_micro_batch_size ppo_micro_batch_size_per_gpu "
        "log_prob_micro_batch_size_per_gpu log_prob_max_token_len_per_gpu use_dynamic_bsz "
        "max_tokens_per_gpu micro_batch_size use_dynamic_batch_size"
    ),
    "learner.recompute": "enable_gradient_checkpointing recompute_granularity",
    "learner.freeze": "freeze_moe_router freeze_params_name_list",
    "lora.rank": "lora_rank",
    "lora.alpha": "lora_alpha",
    "lora.targets": "target_modules",
    "learner.freeze, which takes a weight out of lora.targets": "exclude_modules",
    "optim.warmup_steps": "lr_warmup_steps lr_warmup_steps_ratio",
    "optim.schedule": "lr_decay_style lr_scheduler_type",
    "optim.min_lr, which is a rate": "min_lr_ratio",
    "optim.beta1 and optim.beta2": "betas",
    "optim.offload": "optimizer_offload",
    "eval.samples": "val_kwargs.n n_samples_per_eval_prompt",
    "eval.temperature": "val_kwargs.temperature val_kwargs.do_sample eval_temperature",
    "eval.top_p": "val_kwargs.top_p eval_top_p",
    "eval.top_k": "val_kwargs.top_k eval_top_k",
    "eval.max_new_tokens": "eval_max_response_len",
    "eval.max_prompts": "val_max_samples",
    "eval.every": "test_freq eval_interval",
    "eval.at_start": "val_before_train",
    "eval.at_start, which is its opposite": "skip_eval_before_train",
    "run.steps": "total_training_steps num_rollout",
    "run.epochs": "total_epochs num_epoch",
    "run.wandb_project; TensorBoard and metrics.jsonl are always written": (
        "trainer.logger project_name use_wandb use_tensorboard"
    ),
    "run.dir, whose name is that of the W&B run": "experiment_name",
    "run.dir": "default_local_dir .save .load",
    "run.seed": "rollout_seed",
    "run.save_every": "save_freq save_interval",
    "run.keep_checkpoints": "max_actor_ckpt_to_keep",
    "run.rollouts_every": "rollout_data_dir",
}
# Why a setting is not supported -> its names.
_UNSUPPORTED = {
    "the loss has no entropy bonus": "entropy_coeff entropy_coef",
    "there is no critic": "critic critic_warmup gamma lam lambd value_clip num_critic_only_steps",
    "the KL penalty is a term of the loss, algorithm.kl_coef, and not of the reward": (
        "use_kl_in_reward kl_ctrl kl_penalty"
    ),
    "no reward model is hosted, but reward.function can call one": "reward_model rm_url",
    "each response is trained on once": "ppo_epochs",
    "a decay lasts to the run's end; see optim.schedule": "lr_decay_steps lr_decay_iters",
    "every response is sampled to its end by one set of weights": "partial_rollout",
    "there is no context parallelism": "context_parallel_size",
    "the sampler is built in, and shares the learner's GPUs and weights": (
        "rollout.name rollout.mode hybrid_engine router_replay enable_rollout_routing_replay "
        "colocate rollout_num_gpus use_routing_replay use_rollout_routing_replay"
    ),
    "torchrun or Slurm sets the number of GPUs": (
        "nnodes n_gpus_per_node actor_num_nodes actor_num_gpus_per_node num_gpus_per_node"
    ),
}
_ADVICE = {
    name: form.format(text)
    for form, table in (("Use {}.", _COUNTERPARTS), ("It is not supported: {}.", _UNSUPPORTED))
    for text, names in table.items()
    for name in names.split()
}


def foreign_key_advice(key: str) -> str | None:
    """Return what to do about a key or a flag of verl or slime, or None if it is not a known one.

    The innermost name that matches decides, except that nothing of verl's critic is supported.
    """
    parts = ["", *key.lstrip("+-").replace("-", "_").split(".")]
    if parts[1] == "critic":
        return _ADVICE["critic"]
    spans = ((start, end) for end in range(len(parts), 0, -1) for start in range(end))
    names = (".".join(parts[start:end]) for start, end in spans)
    return next((_ADVICE[name] for name in names if name in _ADVICE), None)
