"""An objective of your own: DPO on the ELBO, with a frozen reference model.

    diffusiongemma sweep --config=examples/own_objective.py --workdir=runs/own_objective

The study trains a small model on 4×4 Sudoku, and then goes on from it in two ways: with more SFT, and with DPO.
"""

import dataclasses

import jax
import jax.numpy as jnp

import diffusiongemma_jax as dg
from diffusiongemma_jax.configs import base, study, sudoku4
from diffusiongemma_jax.objectives import Objective, PromptData


@dg.register("objective", "dpo")
@dataclasses.dataclass
class Dpo(Objective):
    """Direct preference optimisation (Rafailov et al., arXiv 2305.18290), with the ELBO in place of log p(reply).

    loss = −log σ(β · (gain(chosen) − gain(rejected))) + nll_weight · the chosen reply's −ELBO a token

    A reply's gain is its ELBO less the reference's. DPO alone may lower both ELBOs, which the last term prevents.
    """

    beta: float = 0.5
    nll_weight: float = 1.0
    draws: int = 1  # noise levels for each ELBO

    uses_reference = True

    def make_data(self):
        return PromptData(self.context)

    def batches(self, prompts, step):
        # With a file of preferences, these would be record["chosen"] and record["rejected"].
        chosen = [prompt.record["response"] for prompt in prompts]
        rejected = [with_a_mistake(solution, step.rng) for solution in chosen]
        return [self.data.collate(prompts, chosen, rejected, step=step)]

    def loss(self, params, model, batch, totals, key, reference):
        chosen, rejected = batch
        elbo = self.context.elbo(self.draws)
        # All four estimates share a key, and so their noise, which then mostly cancels in the margin.
        chosen_elbo = elbo(params, model, chosen, key)
        chosen_gain = chosen_elbo - elbo(reference, model, chosen, key)
        rejected_gain = elbo(params, model, rejected, key) - elbo(reference, model, rejected, key)
        margin = self.beta * (chosen_gain - rejected_gain)

        dpo_loss = -jax.nn.log_sigmoid(margin).mean()
        nll = -(chosen_elbo / chosen.lengths.sum(axis=1)).mean()
        metrics = {"dpo_loss": dpo_loss, "nll": nll, "preferred": jnp.mean(margin > 0)}
        return dpo_loss + self.nll_weight * nll, metrics


def with_a_mistake(solution, rng):
    """The solution with one cell changed."""
    cell = rng.integers(len(solution))
    wrong = rng.choice([digit for digit in "1234" if digit != solution[cell]])
    return solution[:cell] + wrong + solution[cell + 1 :]


def get_config():
    config = study.get_config(sudoku4.get_config())
    config.noise = base.get_config().noise  # The ELBO draws its own times.
    config.model.num_layers = 3
    config.train.update(steps=200, eval_every=0, eval_examples=64)
    config.sampler.max_steps = 8
    config.eval.limit = 256
    second_run = {"init": "point:base", "optimizer.learning_rate": 0.005}
    config.points = (
        {"name": "base"},
        {"name": "more SFT", **second_run},
        {"name": "DPO", **second_run, "objective": "dpo", "objective_args.beta": 0.5},
    )
    return config
