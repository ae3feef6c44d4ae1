"""From a step's scored rollouts to what each of their states should learn. It runs on the host."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from diffusiongemma_jax.core.settings import Settings, SpeedSettings
from diffusiongemma_jax.objectives.sdrl import UNSCORED, Visited
from diffusiongemma_jax.sampling.outputs import Output
from diffusiongemma_jax.sampling.rollouts import Rollouts


class Groups(NamedTuple):
    """Each array is [prompts, group_size], and `outputs` is in the same order, flat."""

    outputs: Sequence[Output]
    rewards: np.ndarray  # 0 throughout a dropped group, or a run with no reward
    loops: np.ndarray
    counted: np.ndarray  # False throughout a dropped group

    def each(self, measure: object) -> np.ndarray:
        return np.reshape([measure(output) for output in self.outputs], self.rewards.shape)  # type: ignore[operator]


def pressure(speed: SpeedSettings, progress: float) -> float:
    """How far the terms for speed have been brought in, from 0 to 1, when `progress` of the run is done."""
    return 1.0 if progress >= speed.end else max(0.0, progress - speed.start) / (speed.end - speed.start or 1)


def shaped_rewards(groups: Groups, forward_penalty: float, length_penalty: float) -> np.ndarray:
    """Reward less penalties. A loop is confident and stops early, so it gets its group's lowest, whatever it saved."""
    costs = groups.each(lambda output: forward_penalty * output.forwards + length_penalty * len(output.tokens))
    shaped = groups.rewards - costs
    return np.where(groups.loops, (groups.rewards.min(1) - costs.max(1))[:, None], shaped)


def advantages(shaped: np.ndarray, scale: bool) -> np.ndarray:
    """Against the mean of the others in the group. A mean that included the rollout would shrink the gradient."""
    size = shaped.shape[1]
    shifted = shaped - shaped[:, :1]  # Equal rewards then give exactly 0.
    centred = (shifted - shifted.mean(1, keepdims=True)) * size / max(size - 1, 1)
    return centred / (shaped.std(1, keepdims=True) + 1e-6) if scale else centred


@dataclass(frozen=True)
class Credit:
    settings: Settings
    canvas_length: int
    fill: int  # the EOS token
    has_reward: bool

    def batches(
        self, rollouts: Rollouts, groups: Groups, pressure: float, context: int, rng: np.random.Generator
    ) -> Iterator[Visited]:
        """A batch for each of the step's updates, with different states while a rollout has enough of them."""
        options, rl = self.settings.rollout, self.settings.rl
        shaped = shaped_rewards(groups, pressure * rl.forward_penalty, pressure * rl.length_penalty)
        advantage = advantages(shaped, rl.scale_advantages).ravel() * rl.weight * (self.settings.objective != "distill")
        steps = rollouts.state.steps.sum(1)
        order = np.stack(
            [np.resize(rng.permutation(kept), rollouts.ahead.shape[1]) for kept in (rollouts.visits.step > 0).sum(1)]
        )
        rows = np.arange(len(order))[:, None]
        for chosen in np.split(order, options.updates, axis=1):
            visits, ahead = jax.tree.map(lambda x, chosen=chosen: x[rows, chosen], (rollouts.visits, rollouts.ahead))
            targets, weights = self._targets(groups, shaped, visits.number, visits.step, ahead, pressure)
            sharpened = (self._earned(groups) if self.has_reward else ~groups.loops).reshape(-1, 1)
            yield Visited(
                tokens=rollouts.state.requests.tokens[:, :context],
                starts=rollouts.state.requests.prompt_length[:, None] + visits.number * self.canvas_length,
                visits=visits,
                counted=groups.counted.ravel().astype(np.float32),
                advantage=np.broadcast_to((advantage * steps)[:, None], chosen.shape).astype(np.float32),
                targets=targets,
                target_weights=weights,
                entropy_weight=np.broadcast_to(
                    sharpened * np.float32(pressure * self.settings.speed.entropy_weight), chosen.shape
                ),
            )

    def _earned(self, groups: Groups) -> np.ndarray:
        return (groups.rewards > self.settings.reward.threshold) & ~groups.loops & self.has_reward

    def _targets(
        self,
        groups: Groups,
        shaped: np.ndarray,
        numbers: np.ndarray,
        steps: np.ndarray,
        ahead: np.ndarray,
        pressure: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        distill, size = self.settings.distill, groups.rewards.shape[1]
        targets, weights = np.full((*ahead.shape, 2), UNSCORED, np.int32), np.zeros((*numbers.shape, 2), np.float32)
        if self.settings.objective == "rl":
            return targets, weights
        earned, rewards, shaped = self._earned(groups).ravel(), groups.rewards.ravel(), shaped.ravel()
        replies = [output.tokens for output in groups.outputs]
        for (row, state), number in np.ndenumerate(numbers):
            start, first = number * self.canvas_length, row - row % size
            # Another reply's canvas follows from its own context, so it can be the target only if that is the same.
            rivals = [
                other
                for other in range(first, first + size)
                if earned[other] and len(replies[other]) > start and replies[other][:start] == replies[row][:start]
            ]
            if rivals:
                best = max(rivals, key=lambda other: (rewards[other], shaped[other], other == row))
                # Once it is under way, a reply that does as well as any is not turned into another.
                best = row if earned[row] and rewards[row] == rewards[best] and steps[row, state] > 1 else best
                targets[row, state, :, 0], weights[row, state, 0] = (
                    self._canvas(groups.outputs[best], start),
                    distill.best_weight,
                )
            if earned[row]:
                targets[row, state, :, 1], weights[row, state, 1] = (
                    self._canvas(groups.outputs[row], start),
                    pressure * distill.ahead_weight,
                )
            elif not groups.loops.flat[row]:
                share = pressure * distill.unrewarded_weight * (not rivals) if self.has_reward else distill.ahead_weight
                targets[row, state, :, 1], weights[row, state, 1] = ahead[row, state], share
        return targets, weights

    def _canvas(self, output: Output, start: int) -> list[int]:
        """Filled with EOS after a stop token, as in SFT. A reply that was cut off says nothing about what follows."""
        tokens = output.tokens[start : start + self.canvas_length]
        return tokens + [self.fill if output.finish_reason == "stop" else UNSCORED] * (self.canvas_length - len(tokens))
