"""The `[algorithm]` section. An algorithm is a preset of an advantage, a token loss and a normalisation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from bridge.errors import suggestion
from bridge.settings import Address, Anchored, Section, anchor_plugin, names_object
from trainer_jax.engine.memory import ExtraState


def _preset(advantage: str, loss: str, normalisation: str, **constants: float) -> dict[str, Any]:
    defaults = {"clip_low": 0.2, "clip_high": 0.2, "max_ratio": 20.0, "distill_weight": 0.0}
    return {"advantage": advantage, "loss": loss, "normalisation": normalisation} | defaults | constants


ALGORITHMS = {
    "grpo": _preset("standardised", "clip", "episodes"),
    "dr_grpo": _preset("centred", "clip", "constant"),
    "dapo": _preset("standardised", "clip", "tokens", clip_high=0.28),
    "rloo": _preset("leave_one_out", "clip", "tokens"),
    "gspo": _preset("standardised", "episode_clip", "episodes", clip_low=3e-4, clip_high=4e-4),
    "cispo": _preset("standardised", "weighted", "tokens", max_ratio=5.0),
    "dppo": _preset("centred", "trust_region", "tokens"),
    "reinforce_pp": _preset("whitened", "clip", "tokens"),
    "ppo": _preset("gae", "clip", "tokens"),
    "distill": _preset("none", "trust_region", "tokens", distill_weight=1.0),
}
# Supervised training shares the RL algorithms' loop, but has no rewards and no sampler.
SUPERVISED = "sft"
PRESETS = ALGORITHMS | {SUPERVISED: _preset("none", "cross_entropy", "tokens")}
# The settings that would need a reward, or tokens that the policy has sampled.
ONLY_FOR_RL = ("advantage", "loss", "correction", "kl_weight", "distill_weight")
# These advantages compare the episodes of one group with each other.
BY_GROUP = ("standardised", "centred", "leave_one_out")


def is_plugin(name: str | None) -> bool:
    """Return whether an advantage or a loss names the user's function, and not a built-in one."""
    return "." in (name or "") or names_object(name or "")


class AlgorithmSettings(Section):
    name: str = "dppo"
    """The algorithm: grpo, dr_grpo, dapo, rloo, gspo, cispo, dppo, reinforce_pp, ppo, distill, or sft for supervised
    training. It supplies the defaults of advantage, loss, normalisation, clip_low, clip_high, max_ratio and
    distill_weight. dapo also turns on dynamic sampling."""

    advantage: Annotated[str | None, Anchored(anchor_plugin)] = None
    """How rewards become advantages: standardised, centred, leave_one_out, whitened, gae, none, or the path of a
    plugin. By default, the algorithm's."""

    loss: Annotated[str | None, Anchored(anchor_plugin)] = None
    """The loss of each token: clip, episode_clip, weighted, trust_region, cross_entropy, or the path of a plugin. By
    default, the algorithm's."""

    normalisation: Literal["episodes", "tokens", "constant"] | None = None
    """How the tokens' losses are averaged. "episodes" takes the mean of each episode's mean, "tokens" the mean over all
    tokens, and "constant" divides their sum by episodes x rollout.max_new_tokens. By default, the algorithm's."""

    clip_low: float | None = Field(None, ge=0, le=1)
    """The ratio is clipped at 1 - clip_low. By default, the algorithm's. The weighted loss (cispo) clips its weight
    instead, and from below only if this is set."""

    clip_high: NonNegativeFloat | None = None
    """The ratio is clipped at 1 + clip_high. By default, the algorithm's. In the weighted loss (cispo), it sets
    max_ratio to 1 + clip_high."""

    max_ratio: PositiveFloat | None = None
    """The cap on a token's importance weight, in the weighted and trust_region losses. By default, the algorithm's."""

    max_shift: PositiveFloat = 0.2
    """The trust_region loss masks a token whose probability has moved more than this from the sampler's, in the
    direction of its advantage."""

    kl_weight: NonNegativeFloat = 0.0
    """The weight of the KL penalty towards the model that the run started from."""

    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """How the KL is estimated from a sampled token: "k1", "k2" or "k3". k1 is subtracted from the advantage, and the
    others are added to the loss."""

    entropy_weight: float = 0.0
    """The weight of the entropy bonus."""

    balance_weight: NonNegativeFloat = 0.0
    """The weight of the loss that evens out the load on a mixture's experts. It costs an extra forward pass."""

    mtp_weight: NonNegativeFloat = 0.0
    """The weight of the loss that trains the model's layer for multi-token prediction. That loss reaches no other
    parameter. With 0, the layer is passed on unchanged."""

    minibatches: PositiveInt = 1
    """How many minibatches a batch's groups are divided into. Each gets its own optimizer update."""

    passes: PositiveInt = 1
    """How many times each step goes through its batch."""

    correction: Literal["none", "truncated", "masked"] = "none"
    """With "truncated" or "masked", ratios are taken against the old policy as the trainer recomputes it, and each
    token's loss is multiplied by p_old / p_sampler, to correct for the mismatch between trainer and sampler.
    With "none", ratios are taken against the sampler."""

    correction_low: NonNegativeFloat = 0.5
    """With the masked correction, an importance weight below this becomes zero."""

    correction_high: PositiveFloat = 2.0
    """An importance weight above this is cut to it by the truncated correction, and becomes zero with the masked
    one."""

    gamma: float = Field(1.0, gt=0, le=1)
    """The discount for each trained token, in the whitened and gae advantages."""

    gae_lambda: float = Field(0.95, ge=0, le=1)
    """GAE's lambda. 0 relies on the critic's next value, and 1 on the final reward."""

    value_clip: PositiveFloat = 0.2
    """How far the critic's value may move from its value at the start of the step, before its loss is clipped."""

    critic_learning_rate: NonNegativeFloat = 1e-5
    """The peak learning rate of the critic. It follows the same schedule as the policy's."""

    critic_warmup_steps: NonNegativeInt = 0
    """For this many steps at the start, only the critic learns."""

    distill_weight: NonNegativeFloat | None = None
    """Adds distill_weight x (teacher's logprob - sampler's logprob) to each token's advantage. By default it is 1 for
    distill, and 0 for the other algorithms."""

    teacher: list[Address] = Field(default_factory=list)
    """HOST:PORT of each of the teacher's servers, in place of [models.teacher]. Start them with `tandem serve`, without
    --weights."""

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if self.name not in PRESETS:
            raise ValueError(f"name must be one of {', '.join(PRESETS)}.{suggestion(self.name, PRESETS)}")
        for part in ("advantage", "loss"):
            known = sorted({preset[part] for preset in PRESETS.values()})
            given = getattr(self, part)
            if not (given is None or given in known or is_plugin(given)):
                raise ValueError(f"{part} must be a plugin, or one of {', '.join(known)}.{suggestion(given, known)}")
        if self.correction_low > self.correction_high:
            raise ValueError("correction_low cannot exceed correction_high")
        if self.is_supervised:
            self._refuse_rl_settings()
        return self

    def _refuse_rl_settings(self) -> None:
        for name in ONLY_FOR_RL:
            if getattr(self, name) not in (type(self).model_fields[name].default, PRESETS[SUPERVISED].get(name)):
                raise ValueError(f'{name} is for RL, but name is "{SUPERVISED}". Remove the setting')

    @property
    def is_supervised(self) -> bool:
        """Whether the run imitates the replies in its data, and so needs no reward and no server."""
        return self.name == SUPERVISED

    @property
    def extra_state(self) -> ExtraState:
        """What this algorithm keeps on the devices besides the policy."""
        return ExtraState(
            critic=self.filled().advantage == "gae",
            reference=bool(self.kl_weight),
            several_updates=self.minibatches * self.passes > 1,
        )

    def filled(self) -> Any:
        """Return a copy that has the algorithm's preset values for the settings that are not set."""
        preset = PRESETS[self.name]
        values = preset | {name: getattr(self, name) for name in preset if getattr(self, name) is not None}
        if values["loss"] == "weighted":  # This loss ignores the preset's clips, and uses only those the user set.
            caps = [self.max_ratio, None if self.clip_high is None else 1 + self.clip_high]
            cap = min((each for each in caps if each is not None), default=preset["max_ratio"])
            values |= {"clip_low": 1.0 if self.clip_low is None else self.clip_low}
            values |= {"clip_high": cap - 1, "max_ratio": cap}
        return self.model_copy(update=values)
