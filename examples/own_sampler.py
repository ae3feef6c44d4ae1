"""A sampler of your own, and a study that compares it with the built-in one on 4×4 Sudoku.

    diffusiongemma sweep --config=examples/own_sampler.py --workdir=runs/own_sampler

The study trains one small model, scores both samplers on the same puzzles, and writes runs/own_sampler/report.html.
docs/own-sampler.md describes the protocol.
"""

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

import diffusiongemma_jax as dg
from diffusiongemma_jax.configs import study, sudoku4
from diffusiongemma_jax.sampling import Belief, Decision, Diffusion, Step


@dg.register("sampler", "renoise")
class Renoise(Diffusion):
    """Every other step, re-noises the `count` accepted tokens that the model finds least likely.

    The carry marks the positions that have had their second chance, so that a canvas still settles.
    """

    count: int = 2  # set by `mode_args`

    def init_canvas(self, length: int) -> jax.Array:
        return jnp.zeros(length, bool)

    def decide(self, renoised: jax.Array, belief: Belief, step: Step, key: jax.Array) -> tuple[Decision, jax.Array]:
        decision = self.accept(belief, step, key)  # the usual acceptance rule
        candidates = step.accepted & ~renoised & (step.number % 2 == 0)
        log_probs = jnp.where(candidates, belief.canvas_log_prob, jnp.inf)
        rank = jnp.argsort(jnp.argsort(log_probs))
        remask = candidates & (rank < self.count)
        return decision.replace(remask=remask), renoised | remask


def get_config() -> ConfigDict:
    config = study.get_config(sudoku4.get_config())
    # Short, so that the model still makes mistakes for a sampler to mend.
    config.train.update(steps=300, eval_every=0)
    config.eval.limit = 256
    config.points = (
        {"name": "built-in", "sampler.mode": "diffusion"},
        {"name": "re-noise 1", "sampler.mode": "renoise", "sampler.mode_args.count": 1},
        {"name": "re-noise 4", "sampler.mode": "renoise", "sampler.mode_args.count": 4},
    )
    config.grid.sampler = {"max_steps": [4, 16]}
    return config
