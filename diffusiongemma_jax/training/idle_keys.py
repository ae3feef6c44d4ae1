"""Refuses the config keys that a run would ignore. Those under `data` and `lora` check themselves."""

import dataclasses
from collections.abc import Iterator

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import flatten
from diffusiongemma_jax.core.settings import OBJECTIVE_KEYS, Settings
from diffusiongemma_jax.model import ModelConfig
from diffusiongemma_jax.objectives.context import built_in_values, refuse_keys
from diffusiongemma_jax.objectives.objective import Objective

Rule = tuple[str, list[str]]  # where some keys do not apply, and how those keys start


def refuse_others_keys(settings: Settings, objective: Objective, model: ModelConfig) -> None:
    """Refuses what belongs to another objective: its keys, or its kind of model."""
    own = tuple(objective.config_keys)
    keys = flatten(dataclasses.asdict(settings))
    others = [key for key in keys if key.startswith(OBJECTIVE_KEYS) and not key.startswith(own)]
    refuse_keys(settings, f"with objective={settings.objective}, whose config_keys lack it", others)
    if model.shifted and not objective.trains_shifted:
        raise UsageError(
            f"objective={settings.objective} does not train a shifted model. Use --config=convert on examples, "
            "or --config=sdrl with --config.objective=dparallel on its own replies."
        )


def refuse_idle_keys(settings: Settings, model: ModelConfig) -> None:
    """For a new run. A built-in config's own values pass, as they may fall idle when the user changes another key."""
    rules = [*_training_rules(settings, model), *(() if settings.init else _model_rules(settings, model))]
    for where, prefixes in rules:
        refuse_keys(settings, where, prefixes, allowed=built_in_values())


def _training_rules(settings: Settings, model: ModelConfig) -> Iterator[Rule]:
    if settings.optimizer.schedule == "constant":
        yield "to a constant learning rate", ["optimizer.final_fraction", "optimizer.decay_from"]
    if not model.num_experts and settings.mesh.expert > 1:
        yield "to a dense model", ["mesh.expert"]


def _model_rules(settings: Settings, model: ModelConfig) -> Iterator[Rule]:
    """For a model from scratch. Setting `num_experts` to 0 is a switch, which may leave the experts' sizes in place."""
    if "num_experts" not in settings.model:
        experts = ["model.experts_per_token", "model.expert_width", "model.shared_mlp", "model.renormalize_router"]
        yield "without model.num_experts", experts
    if "sliding" not in model.layer_types:
        rope = ["model.rope_theta", "model.rope_fraction", "model.rope_scaling."]
        yield "to a model with no sliding layer", ["model.window", "model.head_dim", *rope]
    if "full" not in model.layer_types:
        yield "to a model with no full layer", ["model.full_head_dim", "model.full_rope_", "model.full_values_"]
    for rope_name in ("rope", "full_rope"):
        scaling = getattr(model, f"{rope_name}_scaling")
        prefix = f"model.{rope_name}_scaling."
        ramp = [prefix + key for key in ("original_context", "slow_turns", "fast_turns")]
        if not getattr(model, f"{rope_name}_fraction"):
            yield "where no dimension rotates", [f"model.{rope_name}_theta", prefix + "factor"]
        if scaling.kind == "linear":
            yield "to linear scaling", ramp
        if scaling.factor == 1:
            yield f"while {prefix}factor is 1", [prefix + "kind", *ramp]
