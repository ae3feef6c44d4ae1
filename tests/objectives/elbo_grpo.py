"""GRPO on the ELBO of whole replies, after ESPO, as a user would write it: one file, with public names only."""

import dataclasses

import diffusiongemma_jax as dg
from diffusiongemma_jax.objectives import Grpo, Ppo, RolloutObjective


@dg.register("objective", "elbo_grpo")
@dataclasses.dataclass
class ElboGrpo(RolloutObjective):
    clip: float = 0.2
    kl_weight: float = 0.01
    draws: int = 2

    uses_reference = True

    def batches(self, prompts, step):
        groups = self.roll_out(prompts, step)
        advantages = Grpo()(groups.rewards).ravel()
        elbo = self.context.elbo(self.draws)
        for key in step.keys:
            old_elbo = elbo(step.params(), self.context.model, groups.batch, key)
            yield {"replies": groups.batch, "advantages": advantages, "old_elbo": old_elbo}

    def loss(self, params, model, batch, totals, key, reference):
        replies = batch["replies"]
        tokens = replies.lengths.sum(axis=1)
        elbo = self.context.elbo(self.draws)
        new_elbo = elbo(params, model, replies, key)
        log_ratio = (new_elbo - batch["old_elbo"]) / tokens
        policy_loss = Ppo(self.clip)(log_ratio, batch["advantages"]).mean()
        kl = (0.5 * (new_elbo - elbo(reference, model, replies, key)) ** 2 / tokens).mean()
        return policy_loss + self.kl_weight * kl, {"kl": kl, "log_ratio": abs(log_ratio).mean()}
