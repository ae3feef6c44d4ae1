"""The base of objectives that train on the model's own replies."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.settings import RolloutSettings, Settings
from diffusiongemma_jax.data.prompts import Prompt
from diffusiongemma_jax.lm import LanguageModel
from diffusiongemma_jax.model import Params
from diffusiongemma_jax.objectives.context import TrainStep, refuse_keys
from diffusiongemma_jax.objectives.data import PromptData
from diffusiongemma_jax.objectives.objective import Objective
from diffusiongemma_jax.objectives.rl.collapse import CollapseMonitor
from diffusiongemma_jax.objectives.rl.groups import Groups, group_metrics, pass_metrics
from diffusiongemma_jax.objectives.rl.rewards import Rewards, reward_metrics
from diffusiongemma_jax.objectives.workload import Program, Workload, abstract_sampler_state
from diffusiongemma_jax.parallel import processes
from diffusiongemma_jax.rewards.scorer import Scores
from diffusiongemma_jax.sampling import Diffusion, Requests, init, prefill
from diffusiongemma_jax.sampling.generation import encode_prompt_images, read_outputs
from diffusiongemma_jax.sampling.loop import PREFILL_CHUNK
from diffusiongemma_jax.sampling.options import apply_options, build_sampler, components_of, refuse_idle_options
from diffusiongemma_jax.sampling.outputs import Output
from diffusiongemma_jax.sampling.rollouts import Rollouts, roll_out
from diffusiongemma_jax.sampling.statistics import has_loop, summarise

_TEACHERS = {"online": "current", "averaged": "averaged", "frozen": "reference"}
_SHOWN_GROUPS = 4
_SHOWN_CHARACTERS = 200

log = logging.getLogger(__name__)


class RolloutObjective(Objective):
    """An `Objective` for RL. A step's items are prompts, and `roll_out` writes and scores a group of replies to each.

    It reads the keys under `reward`, and `rollout.group_size`, `updates`, `sampler`, `slots` and `save_every`. It logs
    rewards and replies, warns of collapse, and evaluates by the held-out reward. Define `batches` and `loss`. A
    `setup` of your own must call `super().setup()`.
    """

    config_keys: ClassVar[tuple[str, ...]] = (
        "reward.",
        *(f"rollout.{key}" for key in ("group_size", "updates", "sampler", "slots", "save_every")),
    )
    progress_metrics = ("reward", "effective_steps", "no_signal_share")
    allows_mixed_precision = False  # The loss's probabilities are compared with those that generation gave.
    needs_reward: ClassVar[bool] = True
    kept_states = 0  # of each reply's denoising steps, drawn evenly, for `Groups.trajectories`

    data: PromptData

    @property
    def updates(self) -> int:
        """`rollout.updates`."""
        return self.context.settings.rollout.updates

    def configure(self, settings: Settings) -> Settings:
        """Lowers the default learning rate to 1e-5, or 1e-4 with LoRA."""
        if settings.optimizer.learning_rate is not None:
            return settings
        optimizer = dataclasses.replace(settings.optimizer, learning_rate=1e-4 if settings.lora.rank else 1e-5)
        return dataclasses.replace(settings, optimizer=optimizer)

    def batch_rows(self, settings: Settings) -> tuple[int, str]:
        """A row for each reply."""
        return settings.train.batch_size * settings.rollout.group_size, "train.batch_size × rollout.group_size"

    def make_data(self) -> PromptData:
        """Prompts, with room for the replies of `rollout.sampler`."""
        context = self.context
        options = RolloutSettings().sampler | context.settings.rollout.sampler
        self._sampler_settings = apply_options(context.sampler, options, "rollout.sampler.")
        return PromptData(context, self._sampler_settings.max_new_tokens)

    def setup(self) -> None:
        """Builds `self.rewards` and `self.sampler`, which writes the rollouts."""
        context = self.context
        rows, _ = self.batch_rows(context.settings)
        slots = min(context.settings.rollout.slots or context.settings.train.batch_size, rows)
        self._slots = self.data.eval_batch_size = slots + -slots % context.model.backend.shards("batch")
        self.sampler: Any = build_sampler(self._sampler_settings, self.data.tokenizer.stop_tokens, context.model.config)
        self.monitor = CollapseMonitor()
        self.rewards = Rewards(context)
        # Stored runs have no fingerprint of a schedule that a rollout's rule names.
        context.components += [part for part in components_of(self._sampler_settings) if part[0] != "schedule"]
        self._check_sampler()
        if not context.planning:
            self._check_start()

    def roll_out(self, prompts: Sequence[Prompt], step: TrainStep, params: Params | None = None) -> Groups:
        """Writes `rollout.group_size` replies to each prompt, scores them, and adds their metrics to `step`.

        `params` write them: by default the current weights. The draws depend only on the seed and the step, so call
        it once a step.
        """
        params = step.params() if params is None else params
        if self.context.planning:
            trajectories, outputs, scores = self._stand_ins(params)
        else:
            trajectories = self._sample(params, prompts, step)
            outputs = list(read_outputs(trajectories.state, self.data.tokenizer))
            scores = self.rewards.score(prompts, [output.text for output in outputs])
        size = self.context.settings.rollout.group_size
        repeated = [prompt for prompt in prompts for _ in range(size)]
        groups = Groups(
            outputs=outputs,
            rewards=scores.total if self.rewards.weights or self.needs_reward else None,
            passed=self.rewards.passed(scores),
            loops=np.reshape([has_loop(output.tokens) for output in outputs], scores.total.shape),
            counted=scores.counted,
            batch=self.data.collate(repeated, [output.tokens for output in outputs], step=step)[0],
            trajectories=trajectories,
        )
        if not self.context.planning:
            self._report(step, prompts, groups, scores)
        return groups

    def evaluate(self, lm: LanguageModel) -> dict[str, float]:
        """`reward`, speed and length, from one reply to each held-out prompt. With a task, `accuracy` too."""
        outputs = self.data.heldout_replies(lm)
        scores = self.rewards.score(self.data.heldout, [output.text for output in outputs])
        return summarise(outputs, lm.config.canvas_length) | reward_metrics(scores) | self.data.accuracy(outputs)

    def rank(self, scores: Mapping[str, float]) -> tuple[float, ...]:
        """Accuracy, then reward, then few loops, then speed."""
        quality = (scores.get(key, 0.0) for key in ("accuracy", "reward"))
        return *quality, -scores.get("loop_rate", 0.0), scores.get("tokens_per_forward", 0.0)

    def close(self) -> None:
        """Stops the rewards' worker processes."""
        self.rewards.close()

    def workload(self, params: Params, batch: Any) -> Workload:
        """Adds the programs that write the rollouts."""
        settings = self.context.settings
        groups = f"{settings.train.batch_size} groups of {settings.rollout.group_size}"
        return Workload(
            f"{settings.objective} on {groups} × ({self.data.prompt_limit:,} + {self.data.reply_tokens:,} tokens)",
            programs=self._programs(params, self._abstract_prompts(), self.data.prompt_limit),
            advice=["Lower rollout.slots or sampler.max_new_tokens."],
        )

    def _teacher(self, step: TrainStep) -> Params:
        """The weights that `rollout.teacher` names."""
        return step.params(_TEACHERS[self.context.settings.rollout.teacher])

    def _check_has_peers(self) -> None:
        if self.context.settings.rollout.group_size < 2:
            raise UsageError("RL compares the replies in a group, so rollout.group_size must be at least 2.")

    def _check_sampler(self) -> None:
        own = self.context.sampler
        evaluated = build_sampler(own, self.data.tokenizer.stop_tokens)
        if self.kept_states and not (isinstance(self.sampler, Diffusion) and isinstance(evaluated, Diffusion)):
            raise UsageError("This objective learns from denoising steps. Set sampler.mode to a diffusion sampler.")
        for key in ("think", "special_tokens"):
            if getattr(self._sampler_settings, key) != getattr(own, key):
                raise UsageError(f"Rollouts and evaluation share their prompts. Set {key} under sampler, for both.")
        usual = RolloutSettings().sampler.items()
        given = dict(item for item in self.context.settings.rollout.sampler.items() if item not in usual)
        refuse_idle_options(self._sampler_settings, given, self.context.model.config)

    def _check_start(self) -> None:
        settings = self.context.settings
        named = f"objective={settings.objective}"
        refuse_keys(settings, f"with {named}", ("noise.corruption", "init_weights"))
        if self.context.init is None:
            raise UsageError(f"{named} improves a model that can already denoise. Give one with --config.init=SRC.")
        if not self.context.init.denoises:
            raise UsageError(f"{settings.init} is autoregressive. Convert it with --config=sft before {named}.")
        if self.needs_reward and not self.rewards.weights:
            raise UsageError("RL needs a reward. Choose one with --config.reward.weights.NAME=1.")
        if settings.rollout.teacher == "averaged" and not settings.train.average_decay:
            raise UsageError("An averaged teacher needs an EMA. Set train.average_decay, for example to 0.99.")

    def _programs(self, params: Params, prompts: Any, width: int, images: Any = None) -> dict[str, Program]:
        """The two that write a step's rollouts. The second takes what the first gives in place of `prompts`."""
        settings = self.context.settings
        inputs = (self.context.model, params, self.sampler, prompts)
        sizes = {"group_size": settings.rollout.group_size, "slots": self._slots, "kept": self.kept_states}
        return {
            "prefill": Program(prefill, (*inputs, min(width, PREFILL_CHUNK), images), {}),
            "rollouts": Program(roll_out, (*inputs, settings.distill.lookahead), sizes),
        }

    def _sample(self, params: Params, prompts: Sequence[Prompt], step: TrainStep) -> Rollouts:
        model = self.context.model
        layout = self.data.layout_for(prompts, step)
        width = layout.prompt_tokens
        requests = Requests.of(
            [prompt.tokens.tolist() for prompt in prompts],
            self.data.reply_tokens,
            seed=step.seed,
            indices=range((step.number - 1) * len(prompts), step.number * len(prompts)),
            capacity=width + self.data.reply_tokens,
        )
        state = init(model, jax.device_put(requests, model.backend.sharding()))
        images = encode_prompt_images(lambda: (model, params), prompts, len(prompts), layout.images)
        state = self._programs(params, state, width, images)["prefill"].run()
        return processes.to_host(self._programs(params, state, width)["rollouts"].run())

    def _abstract_prompts(self) -> Any:
        capacity = self.data.prompt_limit + self.data.reply_tokens
        return abstract_sampler_state(self.context.model, self.context.settings.train.batch_size, capacity)

    def _stand_ins(self, params: Params) -> tuple[Rollouts, list[Output], Scores]:
        """For `plan`: the longest replies, all zeros, with no reward."""
        function, arguments, keywords = self._programs(params, self._abstract_prompts(), 1)["rollouts"]
        shapes = function.eval_shape(*arguments, **keywords)
        # Hidden states are large, and no host code reads them, so they stay abstract.
        trajectories = jax.tree.map(lambda x: (jnp if x.ndim > 3 else np).zeros(x.shape, x.dtype), shapes)
        settings = self.context.settings
        zeros = np.zeros((settings.train.batch_size, settings.rollout.group_size))
        output = Output("", [0] * self.data.reply_tokens, [1], 1, "length")
        return (
            trajectories,
            [output] * zeros.size,
            Scores(zeros, dict.fromkeys(self.rewards.weights, zeros), zeros == 0),
        )

    def _monitor_state(self) -> dict[str, Any]:
        """Under a key of its own, so that a subclass may use any other."""
        return self.state.setdefault("collapse_monitor", {})

    def _report(self, step: TrainStep, prompts: Sequence[Prompt], groups: Groups, scores: Scores) -> None:
        step.metrics["tokens"] = sum(len(output.tokens) for output in groups.outputs)
        step.metrics |= group_metrics(groups, self.context.model.config.canvas_length)
        step.metrics |= reward_metrics(scores) | pass_metrics(groups)
        self.monitor.observe(self._monitor_state(), step, groups)

        save_every = self.context.settings.rollout.save_every
        if save_every and step.is_due(save_every):
            step.files["rollouts"] = _records(prompts, groups, scores)
        if step.is_logged:
            shown = [record for record in _records(prompts, groups, scores) if record["sample"] == 0][:_SHOWN_GROUPS]
            step.texts["replies"] = [{key: one[key] for key in ("reward", "steps", "prompt", "text")} for one in shown]
            if (step.number == 1 or step.is_evaluated) and processes.is_first():
                log.info(f"step {step.number}: {_describe(shown[0])}")


def _records(prompts: Sequence[Prompt], groups: Groups, scores: Scores) -> list[dict[str, Any]]:
    """Each reply with its prompt and its scores, as JSON."""
    records = []
    for (group, sample), output in zip(np.ndindex(scores.total.shape), groups.outputs, strict=True):
        by_name = scores.by_name if scores.counted[group, sample] else {}
        records.append(
            {
                "place": prompts[group].place,
                "prompt": prompts[group].text,
                "sample": sample,
                **dataclasses.asdict(output),
                "reward": float(scores.total[group, sample]) if by_name else None,
                "rewards": {name: float(values[group, sample]) for name, values in by_name.items()},
                "passed": bool(groups.passed[group, sample]),
                "loop": bool(groups.loops[group, sample]),
            }
        )
    return records


def _describe(record: Mapping[str, Any]) -> str:
    prompt, reply = (f"{record[key]!r:.{_SHOWN_CHARACTERS}}" for key in ("prompt", "text"))
    reward = "" if record["reward"] is None else f", reward {record['reward']:g}"
    return f"{prompt} → {reply} ({record['forwards']} forwards{reward})"
