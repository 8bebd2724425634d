"""Turns the keywords of `Trainer` into a run's settings, and refuses those that only a run reads."""

from collections import Counter
from collections.abc import Mapping
from os import PathLike
from typing import Any

from bridge.errors import UserError
from bridge.net.rpc import check_exposure
from tandem.config import RunConfig, setting_names
from tandem.inputs.model import CheckedModel
from tandem.inputs.python_settings import config_from_python
from tandem.inputs.unused_settings import unused_settings
from tandem.precedence import by_dotted_name
from trainer_jax.rl.algorithms import AlgorithmSettings

# A `Trainer` reads all of these settings and sections. The others belong to the loop, which its caller writes.
WHOLLY_READ = ("run_dir", "seed", "insecure", "model", "lora", "weights", "server", "trainer.mesh")
PARTLY_READ = {
    "data": "apply_chat_template",
    "rollout": "temperature top_p top_k max_new_tokens max_total_tokens routing_replay max_concurrent_episodes "
    "servers server_timeout publish_only",
    "algorithm": "clip_low clip_high max_ratio max_shift kl_weight kl_estimator entropy_weight",
    "trainer": "optimizer learning_rate adam_beta1 adam_beta2 adam_epsilon muon_momentum weight_decay max_grad_norm "
    "tokens_per_microbatch remat fused_attention grouped_experts freeze_router offload_optimizer mesh",
}
READ = (*WHOLLY_READ, *(f"{section}.{name}" for section, names in PARTLY_READ.items() for name in names.split()))


def _is_read(name: str) -> bool:
    return any(name == each or name.startswith(f"{each}.") for each in READ)


def _short_names() -> dict[str, str]:
    """Map each name that only one section has, such as `learning_rate`, to its dotted name."""
    dotted = [name for name in setting_names(RunConfig) if name.count(".") == 1 and _is_read(name)]
    uses = Counter(name.partition(".")[2] for name in dotted)
    return {short: name for name in dotted if uses[short := name.partition(".")[2]] == 1}


def make_config(model: str | PathLike[str], keywords: Mapping[str, Any], default_run_dir: str) -> RunConfig:
    """Check the keywords, each of which is a section, a setting as in `lora_rank`, or a setting's short name."""
    if not isinstance(model, str | PathLike):
        raise UserError(f"The model must be a path or a name on the hub, but it is a {type(model).__name__}.")
    short_names = _short_names()
    overrides = {short_names.get(keyword, keyword): value for keyword, value in keywords.items()}
    with config_from_python({"model": model, "run_dir": default_run_dir}, overrides) as config:
        given = by_dotted_name(config.model_dump(exclude_unset=True))
    if unread := [name for name, value in given.items() if not (isinstance(value, Mapping) or _is_read(name))]:
        raise UserError(
            f"A Trainer does not read {' or '.join(unread)}. Your loop supplies the data, rewards, advantages, loss, "
            f"schedule and checkpoints, on one machine. Remove {'these' if len(unread) > 1 else 'the setting'}."
        )
    check_exposure(config.weights.listen, config.insecure)
    return config


def refuse_ineffective_settings(config: RunConfig, model: CheckedModel) -> None:
    """Raise `UserError` for a setting of the optimizer or of LoRA that has no effect. Any loss may yet be chosen."""
    has_experts = model.architecture.experts is not None
    if unused := unused_settings(AlgorithmSettings(), config.trainer, config.lora, has_experts):
        raise UserError(" ".join(unused))


def asks_for_servers(config: RunConfig) -> bool:
    """Return whether the settings describe servers to start. Those in `rollout.servers` replace the default one."""
    server = config.server
    if config.rollout.servers:
        return bool(server.count or server.groups)
    return bool(server.model_fields_set)
