"""Knows what verl, TRL, slime and prime-rl call Tandem's settings, so that an error can suggest ours.

The names are never accepted in place of ours, because their values and defaults often differ.
"""

from collections.abc import Mapping
from typing import Any

# Each of our settings, and its other names. A name also matches the end of a longer dotted one. The longest wins.
OTHER_NAMES = {
    "run_dir": "output_dir default_local_dir save load",
    "model.path": "model_name_or_path model_name model.name hf_checkpoint actor_rollout_ref.model.path",
    "model.chat_template": "custom_chat_template chat_template_path",
    "model.chat_template_kwargs": "apply_chat_template_kwargs",
    "data.path": "train_files dataset_name train_dataset prompt_data",
    "data.subset": "dataset_config",
    "data.split": "dataset_train_split",
    "data.max_rows": "train_max_samples",
    "data.prompt_key": "input_key",
    "data.tools_key": "tool_key",
    "data.shuffle": "shuffle_dataset rollout_shuffle",
    "data.max_prompt_tokens": "max_prompt_length rollout_max_prompt_len",
    "eval.path": "val_files eval_dataset eval_prompt_data",
    "eval.split": "dataset_test_split",
    "eval.every": "test_freq eval_steps eval_interval eval.interval",
    "eval.n_samples_per_prompt": "val_kwargs.n num_generations_eval n_samples_per_eval_prompt eval.num_generations "
    "eval.rollouts_per_example eval.n",
    "eval.max_new_tokens": "eval_max_response_len eval.max_response_length eval.max_completion_length eval.max_tokens",
    "eval.temperature": "val_kwargs.temperature eval_temperature",
    "eval.max_rows": "val_max_samples",
    "eval.top_k": "val_kwargs.top_k",
    "eval.top_p": "val_kwargs.top_p eval_top_p",
    "rollout.prompts_per_step": "train_batch_size rollout_batch_size",
    "rollout.n_samples_per_prompt": "num_generations rollout.n rollouts_per_example group_size",
    "rollout.max_new_tokens": "max_response_length max_completion_length rollout_max_response_len max_tokens",
    "rollout.max_total_tokens": "rollout_max_context_len seq_len",
    "rollout.temperature": "rollout_temperature actor_rollout_ref.rollout.temperature sampling.temperature",
    "rollout.top_p": "rollout_top_p actor_rollout_ref.rollout.top_p sampling.top_p",
    "rollout.top_k": "rollout_top_k actor_rollout_ref.rollout.top_k sampling.top_k",
    "algorithm.mtp_weight": "mtp_loss_scaling_factor enable_mtp_training",
    "server.speculative_tokens": "num_speculative_tokens",
    "rollout.custom_rm_path": "custom_reward_function custom_reward_function.path reward_funcs",
    "rollout.reward_kwargs": "custom_reward_function.reward_kwargs",
    "rollout.plugin_options": "custom_config_path",
    "rollout.max_staleness": "max_async_level max_off_policy_steps",
    "rollout.max_turns": "max_assistant_turns",
    "algorithm.name": "adv_estimator advantage_estimator",
    "algorithm.normalisation": "loss_agg_mode loss_type calculate_per_token_loss normalization",
    "algorithm.clip_low": "clip_ratio clip_ratio_low epsilon eps_clip",
    "algorithm.clip_high": "clip_ratio_high epsilon_high eps_clip_high",
    "algorithm.kl_weight": "beta kl_coef kl_loss_coef",
    "algorithm.kl_estimator": "kl_loss_type kl_penalty",
    "algorithm.entropy_weight": "entropy_coeff entropy_coef",
    "algorithm.minibatches": "num_steps_per_rollout num_mini_batches",
    "algorithm.passes": "ppo_epochs num_iterations num_ppo_epochs",
    "algorithm.gae_lambda": "lam lambd",
    "algorithm.value_clip": "cliprange_value",
    "algorithm.critic_learning_rate": "critic.optim.lr critic_lr",
    "algorithm.critic_warmup_steps": "critic_warmup num_critic_only_steps",
    "trainer.steps": "max_steps total_training_steps num_rollout",
    "trainer.epochs": "total_epochs num_train_epochs num_epoch",
    "trainer.learning_rate": "lr",
    "trainer.warmup_steps": "lr_warmup_steps lr_warmup_iters",
    "trainer.schedule": "lr_scheduler_type lr_decay_style warmup_style",
    "trainer.final_rate_share": "min_lr_ratio",
    "trainer.adam_epsilon": "adam_eps",
    "trainer.max_grad_norm": "grad_clip clip_grad max_norm",
    "trainer.tokens_per_microbatch": "ppo_max_token_len_per_gpu max_tokens_per_gpu",
    "trainer.remat": "gradient_checkpointing enable_gradient_checkpointing recompute_granularity",
    "trainer.offload_optimizer": "optimizer_offload optimizer_cpu_offload",
    "trainer.save_every": "save_freq save_steps save_interval ckpt.interval",
    "trainer.keep_checkpoints": "save_total_limit max_actor_ckpt_to_keep",
    "trainer.mesh.context": "context_parallel_size ulysses_sequence_parallel_size model.cp",
    "trainer.mesh.expert": "expert_model_parallel_size model.ep",
    "trainer.mesh.pipeline": "pipeline_model_parallel_size",
    "trainer.mesh.tensor": "tensor_model_parallel_size",
    "trainer.hosts.count": "nnodes actor_num_nodes num_train_nodes",
    "lora.rank": "lora_rank lora_r lora.r",
    "lora.alpha": "lora_alpha",
    "lora.targets": "target_modules lora_target_modules",
    "server.tensor_parallel_size": "rollout.tensor_model_parallel_size vllm_tensor_parallel_size "
    "rollout_num_gpus_per_engine inference.parallel.tp",
    "server.gpu_memory_utilization": "rollout.gpu_memory_utilization vllm_gpu_memory_utilization "
    "sglang_mem_fraction_static",
    "server.max_model_len": "vllm_max_model_length rollout.max_model_len",
    "metrics.wandb_project": "project_name wandb.project",
}
_OURS = {theirs: ours for ours, names in OTHER_NAMES.items() for theirs in names.split()}


def our_name(name: str) -> str | None:
    """Return the setting that another framework calls `name`, which may be a dotted key or a flag."""
    parts = name.lstrip("-+").replace("-", "_").split(".")
    endings = (".".join(parts[start:]) for start in range(len(parts)))
    return next((_OURS[ending] for ending in endings if ending in _OURS), None)


def _our_names_in(name: str, value: Any) -> dict[str, str]:
    """Return our name for `name`, or if it is a table that has none, for each of its keys that has one."""
    if ours := our_name(name):
        return {name: ours}
    found: dict[str, str] = {}
    if isinstance(value, Mapping):
        for key, item in value.items():
            found |= _our_names_in(f"{name}.{key}", item)
    return found


def suggest_our_name(name: str, value: Any = None) -> str:
    """Return " Did you mean X?" for an unknown key or table that another framework has, or else an empty string."""
    found = _our_names_in(name, value)
    options = [ours if theirs == name else f"{ours} for {theirs}" for theirs, ours in found.items()]
    return f" Did you mean {', and '.join(options)}?" if options else ""
