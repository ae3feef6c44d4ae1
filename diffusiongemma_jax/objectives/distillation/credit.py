"""Credit assignment, on the host: from a step's scored rollouts to what each of their states should learn."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field

import jax
import numpy as np

from diffusiongemma_jax.core.settings import Settings, SpeedSettings
from diffusiongemma_jax.objectives.distillation.loss import AHEAD, BEST, StateBatch
from diffusiongemma_jax.objectives.rl.advantages import Advantage, Rloo
from diffusiongemma_jax.objectives.rl.encoder_loss import UNSCORED, Replies
from diffusiongemma_jax.objectives.rl.groups import Groups
from diffusiongemma_jax.sampling.diffusion import Transition


def penalty_ramp(speed: SpeedSettings, progress: float) -> float:
    """The weight of the terms for speed when `progress` of the run is done: 0 until `start`, and 1 from `end`."""
    if progress >= speed.end:
        return 1.0
    return max(0.0, progress - speed.start) / (speed.end - speed.start or 1)


@dataclass(frozen=True)
class Credit:
    """A `row` is an index into `groups.outputs`, and a `start` is a canvas's place in a reply."""

    settings: Settings
    groups: Groups
    ramp: float
    fill: int  # the EOS token
    advantage: Advantage = field(default_factory=Rloo)
    has_rl: bool = True
    has_distillation: bool = True

    @property
    def canvas_length(self) -> int:
        return self.groups.batch.canvases.shape[2]

    def batches(self, rng: np.random.Generator) -> Iterator[StateBatch]:
        """A batch for each of the step's updates, with different states while a rollout has enough of them."""
        trajectories = self.groups.trajectories
        requests = trajectories.state.requests
        has_encoder_loss = bool(self.settings.rollout.encoder_weight)
        rows, kept = trajectories.transitions.step.shape
        order = np.stack(
            [np.resize(rng.permutation(count), kept) for count in (trajectories.transitions.step > 0).sum(1)]
        )
        sharpened = ~self.groups.loops if self.groups.rewards is None else self.groups.passed
        # Only the encoder's own loss reads the last canvas. `max_new_tokens` may end the array inside one.
        length = self.groups.batch.tokens.shape[1] - (0 if has_encoder_loss else self.canvas_length)
        tokens = np.pad(requests.tokens, ((0, 0), (0, self.canvas_length)))[:, :length]
        for chosen in np.split(order, self.settings.rollout.updates, axis=1):
            choose = operator.itemgetter((np.arange(rows)[:, None], chosen))
            transitions = jax.tree.map(choose, trajectories.transitions)
            actions, advantages = self._actions(transitions)
            targets, target_weights = self._targets(transitions, choose(trajectories.ahead))
            batch = StateBatch(
                tokens=tokens,
                starts=requests.prompt_length[:, None] + transitions.number * self.canvas_length,
                transitions=transitions,
                counted=self.groups.counted.ravel().astype(np.float32),
                actions=actions,
                advantages=advantages,
                targets=targets,
                target_weights=target_weights,
                entropy_weight=sharpened.ravel() * np.float32(self.ramp * self.settings.speed.entropy_weight),
                previous_entropy=choose(trajectories.previous_entropy),
                patches=self.groups.batch.patches,
            )
            yield batch._replace(replies=self._replies(batch)) if has_encoder_loss else batch

    @functools.cached_property
    def shaped(self) -> np.ndarray:
        """The shaped reward: r − ramp · (rl.forward_penalty · forwards + rl.length_penalty · tokens).

        A loop stops early, so penalties alone would favour it. One that did not pass is lowered to the worst of the
        replies with at least its reward, but never below a reply with less: the reward has the last word.
        """
        groups = self.groups
        rl = self.settings.rl
        costs = groups.each(lambda one: rl.forward_penalty * one.forwards + rl.length_penalty * len(one.tokens))
        plain = groups.rewards - self.ramp * costs
        shaped = plain.copy()
        for group, loop in np.argwhere(groups.loops & ~groups.passed):
            is_worse = groups.rewards[group] < groups.rewards[group, loop]
            lowered = plain[group, is_worse].max(initial=plain[group, ~is_worse].min())
            shaped[group, loop] = min(plain[group, loop], lowered)
        return shaped

    def _replies(self, batch: StateBatch) -> Replies:
        weights = (batch.advantages, batch.target_weights, batch.entropy_weight)
        return Replies.of(self.groups, bool(self.settings.rl.kl_weight) or any(np.any(one) for one in weights))

    def _actions(self, transitions: Transition) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that RL credits at each position, and their advantages.

        The first is the accepted sample. With `rl.canvas_weight`, the finished canvases of the group follow.
        """
        rl = self.settings.rl
        group_size = self.groups.loops.shape[1]
        count = 1 + (group_size if rl.canvas_weight else 0)
        actions = np.full((*transitions.canvas.shape, count), UNSCORED, np.int32)
        weights = np.zeros((*transitions.step.shape, count), np.float32)
        if self.has_rl and rl.sample_weight:
            # A kept state stands for all of its rollout's steps.
            weight = self.advantage(self.shaped) * self.groups.each(lambda output: sum(output.steps))
            actions[..., 0] = np.where(transitions.acted, transitions.outcome, UNSCORED)
            weights[..., 0] = rl.sample_weight * weight.reshape(-1, 1)
        if self.has_rl and rl.canvas_weight:
            for (row, state), start in np.ndenumerate(transitions.number * self.canvas_length):
                peers = self._same_context(row, start)
                canvases = np.array([self._canvas(peer, start) for peer in peers]).T
                scored = (canvases != UNSCORED).all(1)
                if rl.negative_weight == 1:  # Where the canvases agree, their advantages cancel.
                    scored &= (canvases != canvases[:, :1]).any(1)
                places = slice(1, len(peers) + 1)
                actions[row, state, scored, places] = canvases[scored]
                weight = self.advantage(self.shaped.ravel()[peers]) / len(peers)
                weights[row, state, places] = rl.canvas_weight * weight
        return actions, np.where(weights < 0, np.float32(rl.negative_weight) * weights, weights)

    def _targets(self, transitions: Transition, ahead: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The canvases that each state is distilled to, and their weights."""
        distill = self.settings.distill
        targets = np.full((*ahead.shape, 2), UNSCORED, np.int32)
        weights = np.zeros((*transitions.step.shape, 2), np.float32)
        if not self.has_distillation:
            return targets, weights
        has_reward = self.groups.rewards is not None
        for (row, state), start in np.ndenumerate(transitions.number * self.canvas_length):
            target = targets[row, state].T
            weight = weights[row, state]
            step = transitions.step[row, state]
            best = self._best(row, start, is_under_way=bool(step > 1))
            if best is not None:
                target[BEST] = self._canvas(best, start)
                weight[BEST] = distill.best_weight
            if self.groups.passed.flat[row]:
                target[AHEAD] = self._canvas(row, start)
                weight[AHEAD] = self.ramp * distill.ahead_weight
            elif best is None and not self.groups.loops.flat[row]:
                steps_left = self.groups.outputs[row].steps[start // self.canvas_length] - step
                target[AHEAD] = self._canvas(row, start) if steps_left < distill.lookahead else ahead[row, state]
                weight[AHEAD] = self.ramp * distill.unrewarded_weight if has_reward else distill.ahead_weight
        return targets, weights

    def _best(self, row: int, start: int, is_under_way: bool) -> int | None:
        """The highest reward, then the lowest penalty. A canvas under way that does as well is not made another."""
        candidates = [peer for peer in self._same_context(row, start) if self.groups.passed.flat[peer]]

        def merit(peer: int) -> tuple[float, ...]:
            is_own = peer == row
            return self.groups.rewards.flat[peer], is_under_way and is_own, self.shaped.flat[peer], is_own

        return max(candidates, key=merit, default=None)

    def _same_context(self, row: int, start: int) -> list[int]:
        """The group's replies, this one included, whose canvas at `start` follows the same text."""
        size = self.groups.loops.shape[1]
        first = row - row % size
        before = self.groups.outputs[row].tokens[:start]
        group = enumerate(self.groups.outputs[first : first + size], first)
        return [peer for peer, output in group if len(output.tokens) > start and output.tokens[:start] == before]

    def _canvas(self, row: int, start: int) -> list[int]:
        """Filled with EOS after a stop token, as in SFT. A reply that was cut off says nothing about what follows."""
        output = self.groups.outputs[row]
        tokens = output.tokens[start : start + self.canvas_length]
        return tokens + [self.fill if output.finish_reason == "stop" else UNSCORED] * (self.canvas_length - len(tokens))
