"""`objective=sdrl`, `rl` and `distill`. Each step writes rollouts, scores them, and learns at some of their states."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from jaxtyping import Array, PRNGKeyArray

from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.settings import Settings
from diffusiongemma_jax.data.prompts import Prompt
from diffusiongemma_jax.model import Params, Transformer
from diffusiongemma_jax.objectives.context import TrainStep
from diffusiongemma_jax.objectives.denoising import Metrics, Totals
from diffusiongemma_jax.objectives.distillation.credit import Credit, penalty_ramp
from diffusiongemma_jax.objectives.distillation.loss import SdRl, StateBatch, old_log_probs, with_old_log_probs
from diffusiongemma_jax.objectives.rl.collapse import none_is_distilled
from diffusiongemma_jax.objectives.rl.objective import RolloutObjective
from diffusiongemma_jax.objectives.workload import Passes, Program, Workload

_SHARED_KEYS = ("rollout.", "reward.", "speed.")


@registry.register("objective", "sdrl")
@dataclass
class SdRlObjective(RolloutObjective):
    """RL and sampler distillation in one update, after the DiffusionGemma report. docs/rl.md has every term."""

    config_keys: ClassVar[tuple[str, ...]] = (*_SHARED_KEYS, "rl.", "distill.")
    has_rl: ClassVar[bool] = True
    has_distillation: ClassVar[bool] = True

    @property
    def uses_reference(self) -> bool:
        settings = self.context.settings
        rollout = settings.rollout
        return any((rollout.encoder_weight, rollout.measure_kl, settings.rl.kl_weight, rollout.teacher == "frozen"))

    @property
    def terms(self) -> dict[str, float]:
        settings = self.context.settings
        rl = settings.rl
        distill = settings.distill
        terms = {}
        if self.has_rl:
            terms["policy gradient on samples"] = rl.sample_weight
            terms["policy gradient on canvases"] = rl.canvas_weight
        if self.has_distillation and self.rewards.weights:
            terms["the group's best reply"] = distill.best_weight
            terms["a pass's own canvas (ramped)"] = distill.ahead_weight
            terms["a failure's later canvas (ramped)"] = distill.unrewarded_weight
        elif self.has_distillation:
            terms["the teacher's later canvas"] = distill.ahead_weight
        terms["entropy (ramped)"] = settings.speed.entropy_weight
        return terms | {"KL to the reference": rl.kl_weight, "the encoder's loss": settings.rollout.encoder_weight}

    @property
    def _credit_settings(self) -> Settings:
        """Those that weigh each state's targets."""
        return self.context.settings

    def setup(self) -> None:
        settings = self.context.settings
        self.kept_states = settings.rollout.states * self.updates
        super().setup()
        rl = settings.rl
        advantage_args = ({"scale": True} if rl.scale_advantages else {}) | rl.advantage_args
        self.advantage = self.context.build("advantage", rl.advantage, advantage_args, "rl.advantage_args")
        self.sdrl = SdRl(
            self._policy_loss(), rl.kl_weight, settings.rollout.encoder_weight, settings.rollout.measure_kl
        )
        if self.has_distillation:
            self.monitor.if_none_pass = none_is_distilled(settings.reward.threshold)
        if not self.context.planning:
            self._check_can_learn()
        self._refuse_idle_keys()

    def batches(self, items: Sequence[Prompt], step: TrainStep) -> Iterator[StateBatch]:
        settings = self._credit_settings
        teacher = self._teacher(step)
        groups = self.roll_out(items, step, teacher)
        if not self.context.planning:
            trajectories = groups.trajectories
            step.metrics["entropy"] = float((trajectories.entropy / trajectories.state.steps.sum(1)).mean())
        ramp = step.metrics["pressure"] = penalty_ramp(settings.speed, step.number / step.total)
        self._is_logged = step.is_logged
        fill = self.data.tokenizer.stop_tokens[0]
        credit = Credit(settings, groups, ramp, fill, self.advantage, self.has_rl, self.has_distillation)
        forwards = sum(output.forwards for output in groups.outputs)
        for number, batch in enumerate(credit.batches(step.rng)):
            if not number:
                step.passes += self._passes(batch, forwards, remat=False)
            yield with_old_log_probs(self.context.model, teacher, batch)

    def totals(self, batch: StateBatch) -> Totals:
        return self.sdrl.totals(batch, self._is_logged)

    def loss(
        self, params: Params, model: Transformer, batch: Any, totals: Totals, key: PRNGKeyArray, reference: Any
    ) -> tuple[Array, Metrics]:
        return self.sdrl.loss(params, model, batch, totals, key, reference)

    def workload(self, params: Params, batch: StateBatch) -> Workload:
        settings = self.context.settings
        rollouts = super().workload(params, batch)
        with_hidden = batch.transitions._replace(hidden=batch.transitions.conditioning)  # They have the same shape.
        scored = batch._replace(tokens=None, patches=None, replies=None, old_log_probs=None, transitions=with_hidden)
        old = Program(old_log_probs, (self.context.model, params, scored), {})

        canvases = -(-self.data.reply_tokens // self.context.model.config.canvas_length)
        passes = self._passes(batch, len(batch.tokens) * canvases * self.sampler.max_steps, settings.train.remat)
        advice = ["Lower rollout.slots, rollout.states or sampler.max_new_tokens."]
        if self.uses_reference and not settings.lora.rank:
            advice.append("Do without the reference: rl.kl_weight=0, rollout.encoder_weight=0, measure_kl=False.")
        return Workload(rollouts.description, {**rollouts.programs, "old probabilities": old}, passes, advice)

    def _passes(self, batch: StateBatch, forwards: int, remat: bool) -> list[Passes]:
        """Of a step whose rollouts take so many `forwards` in all."""
        settings = self.context.settings
        rows, text = batch.tokens.shape
        _, states, length = batch.transitions.canvas.shape
        reply = -(-self.data.reply_tokens // length) * length
        context = self.data.prompt_limit + reply
        has_kl = bool(settings.rl.kl_weight)
        has_encoder_loss = bool(settings.rollout.encoder_weight)
        trained = 3 + remat
        # The reference takes one more pass: in the decoder for a KL term, and in the encoder for that or its own loss.
        return [
            Passes(forwards * length, context, 1, 2),
            Passes(rows * text, text, (trained + (has_kl or has_encoder_loss)) * self.updates, 0),
            Passes(rows * states * length, context, (trained + has_kl) * self.updates, 5 * self.updates),
            Passes(rows * reply, 0, 0, 6 * self.updates * has_encoder_loss),
        ]

    def _monitor_state(self) -> dict[str, Any]:
        return self.state  # The stored format has it at the top.

    def _policy_loss(self) -> Any:
        """`rl.clip` goes to one that has a field of that name."""
        rl = self.context.settings.rl
        arguments = rl.policy_loss_args
        if "clip" in arguments:
            raise UsageError("clip has a key of its own, rl.clip. Take it out of rl.policy_loss_args.")
        if any(field.name == "clip" for field in dataclasses.fields(registry.lookup("policy_loss", rl.policy_loss))):
            arguments = arguments | {"clip": rl.clip}
        else:
            self.context.refuse_idle(f"to the policy loss {rl.policy_loss!r}", "rl.clip")
        return self.context.build("policy_loss", rl.policy_loss, arguments, "rl.policy_loss_args")

    def _check_can_learn(self) -> None:
        settings = self.context.settings
        rollout = settings.rollout
        distill = settings.distill
        if self.has_rl:
            if not (settings.rl.sample_weight or settings.rl.canvas_weight):
                raise UsageError("rl.sample_weight and rl.canvas_weight are both 0. For no RL, set objective=distill.")
            if rollout.sampler.get("max_steps") == 1 and not settings.rl.canvas_weight:
                raise UsageError("A rollout of one step accepts no sample for RL to learn from. Set rl.canvas_weight.")
            self._check_has_peers()
            if rollout.teacher == "frozen":
                raise UsageError("RL learns from the model's own replies, so a frozen teacher needs objective=distill.")
        rewarded = (distill.best_weight, distill.unrewarded_weight)
        if self.has_distillation and not (distill.ahead_weight or (self.rewards.weights and any(rewarded))):
            raise UsageError(
                "Every weight under distill is 0, so nothing is distilled. For RL alone, set objective=rl."
            )

    def _refuse_idle_keys(self) -> None:
        settings = self.context.settings
        rollout = settings.rollout
        rl = settings.rl
        refuse = self.context.refuse_idle
        ramped = [settings.speed.entropy_weight, rl.forward_penalty, rl.length_penalty]
        if not self.rewards.weights:
            scoring = ("reward.threshold", "reward.on_error", "reward.timeout", "reward.workers")
            refuse("without a reward", *scoring, "distill.best_weight", "distill.unrewarded_weight")
        elif self.has_distillation:
            ramped += [settings.distill.ahead_weight, settings.distill.unrewarded_weight]
            if not settings.distill.unrewarded_weight:
                refuse("with a reward, unless distill.unrewarded_weight is set", "distill.lookahead")
        if not any(ramped):
            refuse("when no term is ramped in for speed", "speed.")
        if rollout.updates == 1 and rollout.teacher == "online":
            refuse("with one update a step and an online teacher, where every ratio is 1", "rl.clip")
        if rollout.sampler.get("max_steps") == 1 and rl.sample_weight and rl.canvas_weight:
            refuse("to rollouts of one step, which accept no sample", "rl.sample_weight")
        if rl.kl_weight:
            refuse("with a KL term, which always measures it", "rollout.measure_kl")


@registry.register("objective", "rl")
@dataclass
class RlObjective(SdRlObjective):
    """The policy gradient alone."""

    config_keys = (*_SHARED_KEYS, "rl.")
    has_distillation = False


@registry.register("objective", "distill")
@dataclass
class DistillObjective(SdRlObjective):
    """Sampler distillation alone, with or without a reward."""

    config_keys: ClassVar[tuple[str, ...]] = (*_SHARED_KEYS, "distill.")
    has_rl = False
    needs_reward = False
