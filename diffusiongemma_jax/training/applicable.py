"""Refuses the keys that a run's objective would ignore, and the combinations that cannot learn."""

import dataclasses

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import flatten
from diffusiongemma_jax.core.settings import Settings
from diffusiongemma_jax.store.sources import Source

_NOT_IN_STAGE_TWO = ("noise.", "sft.", "train.tokens", "init_weights")
_IDLE = {
    "sft": ("rollout.", "reward.", "rl.", "distill.", "speed."),
    "rl": ("distill.", *_NOT_IN_STAGE_TWO),
    "distill": ("rl.", *_NOT_IN_STAGE_TWO),
    "sdrl": _NOT_IN_STAGE_TWO,
}


def refuse_idle_keys(settings: Settings, source: Source | None) -> None:
    _refuse(settings, f"with objective={settings.objective}", *_IDLE[settings.objective])
    if settings.objective == "sft":
        return
    if source is None:
        raise UsageError("Stage two improves a model that can already denoise. Give one with --config.init=SRC.")
    if not source.denoises:
        raise UsageError(f"{settings.init} is autoregressive. Convert it with --config=sft before stage two.")


def refuse_idle_terms(settings: Settings, has_reward: bool) -> None:
    rollout, distill = settings.rollout, settings.distill
    if settings.objective != "distill":
        if not has_reward:
            raise UsageError("RL needs a reward. Choose one with --config.reward.weights.NAME=1.")
        if not (settings.rl.sample_weight or settings.rl.canvas_weight):
            raise UsageError("rl.sample_weight and rl.canvas_weight are both 0. For no RL, set objective=distill.")
        if rollout.sampler.get("max_steps") == 1 and not settings.rl.canvas_weight:
            raise UsageError("A rollout of one step accepts no sample for RL to learn from. Set rl.canvas_weight.")
        if rollout.group_size < 2:
            raise UsageError("RL compares the replies in a group, so rollout.group_size must be at least 2.")
        if rollout.teacher == "frozen":
            raise UsageError("RL learns from the model's own replies, so a frozen teacher needs objective=distill.")
    if rollout.teacher == "averaged" and not settings.train.average_decay:
        raise UsageError("An averaged teacher needs averaged weights. Set train.average_decay, for example to 0.99.")
    if not has_reward:
        idle = ("reward.threshold", "reward.on_error", "reward.timeout", "reward.workers")
        _refuse(settings, "without a reward", *idle, "distill.best_weight", "distill.unrewarded_weight")
    elif not distill.unrewarded_weight:
        _refuse(settings, "with a reward, unless distill.unrewarded_weight is set", "distill.lookahead")
    ramped = [settings.speed.entropy_weight, settings.rl.forward_penalty, settings.rl.length_penalty]
    ramped += [distill.ahead_weight, distill.unrewarded_weight] if has_reward and settings.objective != "rl" else []
    if not any(ramped):
        _refuse(settings, "when no term presses for speed", "speed.")
    weights = (distill.ahead_weight, *([distill.best_weight, distill.unrewarded_weight] if has_reward else []))
    if settings.objective != "rl" and not any(weights):
        raise UsageError(
            "Every weight under distill is 0, so nothing would be distilled. For RL alone, set objective=rl."
        )


def _refuse(settings: Settings, where: str, *prefixes: str) -> None:
    given, usual = (flatten(dataclasses.asdict(one)) for one in (settings, Settings()))
    for key, value in given.items():
        if key.startswith(prefixes) and value != usual.get(key):
            raise UsageError(f"{key} does not apply {where}. Leave it at its default.")
