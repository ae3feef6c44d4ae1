"""What a sampler's rules see and decide, and the rules for when a canvas is finished.

A rule sees one canvas; the sampler maps it over rows. Its fields are traced, so a new number does not compile again.
"""

from typing import Any, Protocol

import flax.struct
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.registry import lookup, register
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.schema import check
from diffusiongemma_jax.diffusion import Corruption, Uniform
from diffusiongemma_jax.diffusion.pytrees import build_traced
from diffusiongemma_jax.diffusion.schedules import check_schedule
from diffusiongemma_jax.kernels.belief import Belief

# By the kind of rule: the setting that it is given, if it has a field of that name.
RULE_SETTINGS = {"accept": "entropy_bound", "stop": "stop_entropy"}


def _zeros(dtype: type) -> Any:
    return flax.struct.field(default_factory=lambda: jnp.zeros(1, dtype))


@flax.struct.dataclass
class Step:
    """Where the denoising of one canvas stands."""

    number: Int[Array, ""]  # from 1
    max_steps: Int[Array, ""]
    previous_argmax: Int[Array, "canvas"]  # −1 at the first step
    canvas: Int[Array, "#canvas"] = _zeros(int)  # what the decoder read
    corruption: Corruption = flax.struct.field(default_factory=Uniform)
    vocab_size: int = flax.struct.field(pytree_node=False, default=0)
    pinned: Bool[Array, "#canvas"] = _zeros(bool)  # fixed by the user, or verified in hybrid mode
    accepted: Bool[Array, "#canvas"] = _zeros(bool)  # where the canvas holds a token that was accepted or kept before

    @property
    def settled(self) -> Bool[Array, "canvas"]:
        """Tokens that are pinned or, under masked noise, unmasked. The belief there is certain of them."""
        return self.pinned | self.corruption.is_settled(jnp.broadcast_to(self.canvas, self.previous_argmax.shape))


class Decision(flax.struct.PyTreeNode):
    """What each position holds at the next step. One that is not accepted, kept or settled gets fresh noise."""

    accept: Bool[Array, "canvas"]  # takes the belief's sample
    keep: Bool[Array, "canvas"]  # keeps the token now on the canvas, unless it is accepted
    remask: Bool[Array, "canvas"] | None = None  # gets fresh noise whatever else holds, unless it is pinned
    tokens: Int[Array, "canvas"] | None = None  # what accepted positions take, in place of the samples


class AcceptRule(Protocol):
    """Chooses which positions of a canvas a denoising step accepts, keeps or remasks."""

    def __call__(self, belief: Belief, step: Step, key: PRNGKeyArray) -> Decision: ...


class StopRule(Protocol):
    """Says whether a canvas is finished before its step budget is spent (adaptive stopping)."""

    def __call__(self, belief: Belief, step: Step) -> Bool[Array, ""]: ...


def rule_takes(kind: str, name: str, field: str) -> bool:
    """Whether the registered rule `name` has this field."""
    return field in lookup(kind, name).__dataclass_fields__


def build_rule(kind: str, settings: SamplerSettings) -> Any:
    """The `accept` or `stop` rule that `settings` name."""
    name = getattr(settings, kind)
    arguments = dict(getattr(settings, f"{kind}_args"))
    setting = RULE_SETTINGS[kind]
    if setting in arguments:
        raise UsageError(f"{setting} is a sampler setting of its own. Take it out of {kind}_args.")
    if rule_takes(kind, name, setting):
        arguments[setting] = getattr(settings, setting)
    if "schedule" in arguments and rule_takes(kind, name, "schedule"):
        schedule = check(f"{kind}_args.schedule", arguments["schedule"], str)
        key = f"{kind}_args.schedule_args"
        its_own = check(key, arguments.pop("schedule_args", {}), dict[str, Any])
        arguments["schedule"] = build_traced("schedule", schedule, its_own, key)
        check_schedule(schedule, arguments["schedule"])
    return build_traced(kind, name, arguments, f"{kind}_args")


@register("stop", "confident")
@flax.struct.dataclass
class Confident:
    """Stops once the mean tempered entropy is at most `stop_entropy`."""

    stop_entropy: float = SamplerSettings.stop_entropy

    def __call__(self, belief: Belief, step: Step) -> Array:
        return belief.entropy.mean() <= self.stop_entropy


@register("stop", "stable")
@flax.struct.dataclass
class Stable:
    """Stops once the argmax repeats at every position, which it cannot do at the first step."""

    def __call__(self, belief: Belief, step: Step) -> Array:
        return (belief.argmax == step.previous_argmax).all()


@register("stop", "confident_and_stable")
@flax.struct.dataclass
class ConfidentAndStable:
    """Stops once `Confident` and `Stable` both would, as in the DiffusionGemma report (arXiv 2608.00146)."""

    stop_entropy: float = SamplerSettings.stop_entropy

    def __call__(self, belief: Belief, step: Step) -> Array:
        return Confident(self.stop_entropy)(belief, step) & Stable()(belief, step)


@register("stop", "never")
@flax.struct.dataclass
class Never:
    """Spends the whole step budget."""

    def __call__(self, belief: Belief, step: Step) -> Array:
        return jnp.asarray(False)
