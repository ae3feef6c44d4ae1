"""Rollouts against generation, and against a loop that keeps every step."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import scipy.stats

from diffusiongemma_jax.model import Transformer, abstract_params
from diffusiongemma_jax.sampling import ConfidentAndStable, Diffusion, EntropyBound, Requests, init, prefill
from diffusiongemma_jax.sampling.generation import read_outputs
from diffusiongemma_jax.sampling.rollouts import roll_out
from tests.support import DENSE, assert_trees_close, random_lm, random_tokens

PROMPTS = [random_tokens(length, seed=length) for length in (3, 11, 6)]
SAMPLER = Diffusion((4,), EntropyBound(0.5), ConfidentAndStable(0.3), max_steps=4)
GROUP, KEPT, LIMIT = 8, 3, 19


def prefilled(lm, seed=0):
    return prefill(lm.model, lm.params, SAMPLER, init(lm.model, Requests.of(PROMPTS, LIMIT, seed=seed)), 11)


@functools.cache
def rollouts(slots=5, seed=0, lookahead=2, sampler=SAMPLER, **axes):
    lm = random_lm(DENSE, **axes)
    sizes = {"group_size": GROUP, "slots": slots, "kept": KEPT}
    return jax.device_get(roll_out(lm.model, lm.params, sampler, prefilled(lm, seed), lookahead, **sizes))


def outputs(result):
    return list(read_outputs(result.state, None))


def test_a_groups_rollouts_differ_and_its_first_is_what_generate_gives():
    replies = outputs(rollouts())
    generated = random_lm(DENSE, (4,)).generate(
        PROMPTS, max_new_tokens=LIMIT, max_steps=4, entropy_bound=0.5, stop_entropy=0.3
    )
    assert replies[::GROUP] == generated
    assert len({tuple(reply.tokens) for reply in replies[:GROUP]}) == GROUP
    assert {len(reply.steps) for reply in replies} == {1, 2, 3}


def test_kept_states_and_their_targets_are_those_of_a_loop_that_keeps_every_step():
    lm, result = random_lm(DENSE), rollouts()
    requests = Requests.of([prompt for prompt in PROMPTS for _ in range(GROUP)], LIMIT, indices=np.arange(24) // GROUP)
    state = init(lm.model, requests.replace(identity=requests.identity.at[:, 2].set(np.arange(24) % GROUP)))
    step, met = jax.jit(lambda state: SAMPLER.step_and_record(lm.model, lm.params, state)), [{} for _ in range(24)]
    while not state.done.all():
        state, transition = jax.device_get(step(state))
        for row in np.flatnonzero(transition.step):
            met[row][transition.number[row], transition.step[row]] = jax.tree.map(lambda x, row=row: x[row], transition)
    for row, reply in enumerate(outputs(result)):
        kept = [
            jax.tree.map(lambda x, at=(row, k): x[at], result.transitions) for k in range(min(KEPT, sum(reply.steps)))
        ]
        assert len(met[row]) == sum(reply.steps) and len({(one.number, one.step) for one in kept}) == len(kept)
        for one, ahead in zip(kept, result.ahead[row], strict=False):
            assert_trees_close(one, met[row][one.number, one.step], 2e-3)
            assert (ahead == met[row][one.number, min(one.step + 1, reply.steps[one.number])].outcome).all()
        for k, one in enumerate(kept):
            if one.step > 1:
                before = met[row][one.number, one.step - 1]
                assert result.previous_entropy[row, k] == pytest.approx(before.entropy, abs=1e-3)
        assert result.entropy[row] == pytest.approx(sum(one.entropy for one in met[row].values()), abs=1e-3)


def test_every_step_is_equally_likely_to_be_kept():
    slow = SAMPLER.replace(stop_tokens=(-1,), stop=ConfidentAndStable(-1.0))
    transitions = [rollouts(seed=seed, sampler=slow).transitions for seed in range(12)]
    counts = np.bincount(np.ravel([4 * one.number + one.step - 1 for one in transitions]))
    assert len(counts) == 12 and scipy.stats.chisquare(counts).pvalue > 0.01


@pytest.mark.exhaustive
def test_rollouts_depend_on_neither_the_slots_nor_the_mesh():
    assert_trees_close(rollouts(slots=24, data=2, tensor=2), rollouts(), 2e-3)


@pytest.mark.extended
def test_memory_grows_with_neither_the_steps_nor_the_kept_states_times_the_vocabulary():
    """The step cap is traced, so no buffer can depend on it."""
    config = dataclasses.replace(DENSE, vocab_size=262_144, canvas_length=64, num_layers=1, layer_types=())
    model = Transformer(config)
    state = jax.eval_shape(lambda requests: init(model, requests), Requests.of(PROMPTS, 128))
    lowered = roll_out.lower(model, abstract_params(model), SAMPLER, state, group_size=4, slots=4, kept=16)
    memory = lowered.compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 64 * config.vocab_size * 4  # one state's logits
