"""From a step's scored rollouts to what each of their states should learn. It runs on the host."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from diffusiongemma_jax.core.settings import RlSettings, Settings, SpeedSettings
from diffusiongemma_jax.data.batches import Layout
from diffusiongemma_jax.objectives.sdrl import UNSCORED, Replies, Visited
from diffusiongemma_jax.sampling.diffusion import Visit
from diffusiongemma_jax.sampling.outputs import Output
from diffusiongemma_jax.sampling.rollouts import Rollouts


class Groups(NamedTuple):
    """Each array is [prompts, group_size], and `outputs` is in the same order, flat."""

    outputs: Sequence[Output]
    rewards: np.ndarray | None  # None in a run with no reward
    passed: np.ndarray  # False throughout a run with no reward, and a dropped group
    loops: np.ndarray
    counted: np.ndarray  # False throughout a dropped group

    def each(self, measure: Callable[[Output], float]) -> np.ndarray:
        return np.reshape([measure(output) for output in self.outputs], self.loops.shape)


def pressure(speed: SpeedSettings, progress: float) -> float:
    """How far the terms for speed have been brought in, from 0 to 1, when `progress` of the run is done."""
    return 1.0 if progress >= speed.end else max(0.0, progress - speed.start) / (speed.end - speed.start or 1)


def advantages(shaped: np.ndarray, scale: bool) -> np.ndarray:
    """Against the mean of the others in the last axis. A mean that included the rollout would shrink the gradient."""
    size, shifted = shaped.shape[-1], shaped - shaped[..., :1]  # Equal rewards then give exactly 0.
    centred = (shifted - shifted.mean(-1, keepdims=True)) * size / max(size - 1, 1)
    return centred / (shaped.std(-1, keepdims=True) + 1e-6) if scale else centred


def action_count(rl: RlSettings, group_size: int) -> int:
    """At a position: the accepted sample, and each rival's finished token."""
    return 1 + group_size * bool(rl.canvas_weight)


def text_length(settings: Settings, layout: Layout) -> int:
    """The tokens of a rollout that the encoder reads. Only its own loss needs the last canvas."""
    return layout.tokens - (0 if settings.rollout.encoder_weight else layout.canvas_length)


@dataclass(frozen=True)
class Credit:
    """A `row` is an index into `groups.outputs`, and a `start` is a canvas's place in a reply."""

    settings: Settings
    groups: Groups
    pressure: float
    canvas_length: int
    fill: int  # the EOS token

    def batches(self, rollouts: Rollouts, layout: Layout, rng: np.random.Generator) -> Iterator[Visited]:
        """A batch for each of the step's updates, with different states while a rollout has enough of them."""
        requests = rollouts.state.requests
        rows, kept = rollouts.visits.step.shape
        order = np.stack([np.resize(rng.permutation(count), kept) for count in (rollouts.visits.step > 0).sum(1)])
        sharpened = ~self.groups.loops if self.groups.rewards is None else self.groups.passed
        # `max_new_tokens` may end the rollouts' array inside a canvas.
        tokens = np.pad(requests.tokens, ((0, 0), (0, self.canvas_length)))[:, : text_length(self.settings, layout)]
        for chosen in np.split(order, self.settings.rollout.updates, axis=1):
            places = np.arange(rows)[:, None], chosen
            visits, ahead = jax.tree.map(lambda x, places=places: x[places], (rollouts.visits, rollouts.ahead))
            batch = Visited(
                tokens,
                requests.prompt_length[:, None] + visits.number * self.canvas_length,
                visits,
                self.groups.counted.ravel().astype(np.float32),
                *self._actions(visits),
                *self._targets(visits, ahead),
                sharpened.ravel() * np.float32(self.pressure * self.settings.speed.entropy_weight),
            )
            if self.settings.rollout.encoder_weight:
                batch = batch._replace(replies=self._replies(batch, np.asarray(requests.prompt_length), layout))
            yield batch

    @functools.cached_property
    def shaped(self) -> np.ndarray:
        """Reward less penalties.

        A loop stops early, so penalties alone would favour it. One that did not pass is lowered to the worst of the
        replies with at least its reward, but never below a reply with less: the reward has the last word.
        """
        groups, rl = self.groups, self.settings.rl
        assert groups.rewards is not None
        costs = groups.each(lambda one: rl.forward_penalty * one.forwards + rl.length_penalty * len(one.tokens))
        plain = groups.rewards - self.pressure * costs
        shaped = plain.copy()
        for group, loop in np.argwhere(groups.loops & ~groups.passed):
            is_worse = groups.rewards[group] < groups.rewards[group, loop]
            lowered = plain[group, is_worse].max(initial=plain[group, ~is_worse].min())
            shaped[group, loop] = min(plain[group, loop], lowered)
        return shaped

    def _replies(self, batch: Visited, starts: np.ndarray, layout: Layout) -> Replies:
        """If no other term has a signal, all are left out, so that the weights stay as they are."""
        passed = self.groups.passed.ravel()
        weights = (batch.advantages, batch.target_weights, batch.entropy_weight)
        has_signal = self.settings.rl.kl_weight or any(np.any(one) for one in weights)
        tokens = np.full((len(starts), layout.canvases * self.canvas_length), UNSCORED, np.int32)
        for row, output in enumerate(self.groups.outputs):
            if has_signal and self.groups.counted.flat[row]:
                tokens[row, : len(output.tokens)] = output.tokens
        return Replies(tokens, starts, passed)

    def _actions(self, visits: Visit) -> tuple[np.ndarray, np.ndarray]:
        rl = self.settings.rl
        count = action_count(rl, self.groups.loops.shape[1])
        actions = np.full((*visits.canvas.shape, count), UNSCORED, np.int32)
        weights = np.zeros((*visits.step.shape, count), np.float32)
        if self.settings.objective == "distill":
            return actions, weights
        if rl.sample_weight:
            # A kept state stands for all of its rollout's steps.
            weight = advantages(self.shaped, rl.scale_advantages) * self.groups.each(lambda output: sum(output.steps))
            actions[..., 0] = np.where(visits.acted, visits.outcome, UNSCORED)
            weights[..., 0] = rl.sample_weight * weight.reshape(-1, 1)
        for (row, state), start in np.ndenumerate(visits.number * self.canvas_length) if rl.canvas_weight else ():
            rivals = self._same_context(row, start)
            canvases, places = np.array([self._canvas(other, start) for other in rivals]).T, slice(1, len(rivals) + 1)
            scored = (canvases != UNSCORED).all(1)
            if rl.negative_weight == 1:  # Where the canvases agree, their advantages cancel.
                scored &= (canvases != canvases[:, :1]).any(1)
            actions[row, state, scored, places] = canvases[scored]
            weight = advantages(self.shaped.ravel()[rivals], rl.scale_advantages) / len(rivals)
            weights[row, state, places] = rl.canvas_weight * weight
        return actions, np.where(weights < 0, np.float32(rl.negative_weight) * weights, weights)

    def _targets(self, visits: Visit, ahead: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distill = self.settings.distill
        targets, weights = np.full((*ahead.shape, 2), UNSCORED, np.int32), np.zeros((*visits.step.shape, 2), np.float32)
        if self.settings.objective == "rl":
            return targets, weights
        for (row, state), start in np.ndenumerate(visits.number * self.canvas_length):
            target, weight = targets[row, state].T, weights[row, state]
            if (best := self._best(row, start, bool(visits.step[row, state] > 1))) is not None:
                target[0], weight[0] = self._canvas(best, start), distill.best_weight
            if self.groups.passed.flat[row]:
                target[1], weight[1] = self._canvas(row, start), self.pressure * distill.ahead_weight
            elif best is None and not self.groups.loops.flat[row]:
                has_reward = self.groups.rewards is not None
                steps_left = self.groups.outputs[row].steps[start // self.canvas_length] - visits.step[row, state]
                target[1] = self._canvas(row, start) if steps_left < distill.lookahead else ahead[row, state]
                weight[1] = self.pressure * distill.unrewarded_weight if has_reward else distill.ahead_weight
        return targets, weights

    def _best(self, row: int, start: int, is_under_way: bool) -> int | None:
        """The highest reward, then the lowest penalty. A canvas under way that does as well is not made another."""
        rivals = [other for other in self._same_context(row, start) if self.groups.passed.flat[other]]
        if not rivals or self.groups.rewards is None:
            return None
        rewards, shaped = self.groups.rewards.flat, self.shaped.flat
        return max(rivals, key=lambda one: (rewards[one], is_under_way and one == row, shaped[one], one == row))

    def _same_context(self, row: int, start: int) -> list[int]:
        """The group's replies, this one included, whose canvas at `start` follows the same text."""
        size, outputs = self.groups.loops.shape[1], self.groups.outputs
        before, group = outputs[row].tokens[:start], range(row - row % size, row - row % size + size)
        return [one for one in group if len(outputs[one].tokens) > start and outputs[one].tokens[:start] == before]

    def _canvas(self, row: int, start: int) -> list[int]:
        """Filled with EOS after a stop token, as in SFT. A reply that was cut off says nothing about what follows."""
        output = self.groups.outputs[row]
        tokens = output.tokens[start : start + self.canvas_length]
        return tokens + [self.fill if output.finish_reason == "stop" else UNSCORED] * (self.canvas_length - len(tokens))
