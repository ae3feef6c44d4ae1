"""What training minimises: the `Objective` protocol, and the pieces that objectives are built from.

docs/own-objective.md shows how to write one.
"""

# The built-in objectives register themselves.
import diffusiongemma_jax.objectives.conversion.objective
import diffusiongemma_jax.objectives.distillation.dcd
import diffusiongemma_jax.objectives.distillation.dparallel
import diffusiongemma_jax.objectives.distillation.objective
import diffusiongemma_jax.objectives.distillation.orl
import diffusiongemma_jax.objectives.distillation.sdtt
import diffusiongemma_jax.objectives.rl.ar_grpo
import diffusiongemma_jax.objectives.rl.diffu_grpo
import diffusiongemma_jax.objectives.rl.espo
import diffusiongemma_jax.objectives.rl.spg
import diffusiongemma_jax.objectives.sft  # noqa: F401
from diffusiongemma_jax.data.batches import Batch
from diffusiongemma_jax.data.prompts import Prompt
from diffusiongemma_jax.objectives.context import Context, TrainStep
from diffusiongemma_jax.objectives.data import DataSize, ExampleData, PromptData, TrainingData, example_batches
from diffusiongemma_jax.objectives.denoising import Sft, decoder_states, encoder_states
from diffusiongemma_jax.objectives.elbo import Elbo
from diffusiongemma_jax.objectives.losses import Bound, CrossEntropy, LeaveOneOut, Loss, Prediction
from diffusiongemma_jax.objectives.objective import Objective, RecoverableError
from diffusiongemma_jax.objectives.rl.advantages import Advantage, Grpo, Rloo
from diffusiongemma_jax.objectives.rl.groups import Groups
from diffusiongemma_jax.objectives.rl.objective import RolloutObjective
from diffusiongemma_jax.objectives.rl.policy_losses import PolicyLoss, Ppo, Reinforce
from diffusiongemma_jax.objectives.rl.rewards import Rewards
from diffusiongemma_jax.objectives.workload import Passes, Workload

__all__ = [
    "Advantage",
    "Batch",
    "Bound",
    "Context",
    "CrossEntropy",
    "DataSize",
    "Elbo",
    "ExampleData",
    "Groups",
    "Grpo",
    "LeaveOneOut",
    "Loss",
    "Objective",
    "Passes",
    "PolicyLoss",
    "Ppo",
    "Prediction",
    "Prompt",
    "PromptData",
    "RecoverableError",
    "Reinforce",
    "Rewards",
    "Rloo",
    "RolloutObjective",
    "Sft",
    "TrainStep",
    "TrainingData",
    "Workload",
    "decoder_states",
    "encoder_states",
    "example_batches",
]
