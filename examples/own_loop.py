"""A training loop of your own: LoRA on a model in memory, which is then scored and exported.

diffusiongemma train --config=sudoku4 --workdir=runs/sudoku4 --config.train.steps=200
python examples/own_loop.py runs/sudoku4 runs/exported [STEPS]
"""

import dataclasses
import sys

import jax
import optax

import diffusiongemma_jax as dg
from diffusiongemma_jax.model import apply_lora, init_lora
from diffusiongemma_jax.objectives import Sft, example_batches


def main(source, destination, steps=200):
    lm = dg.load(source, dtype="float32")
    sft = Sft()
    optimizer = optax.adamw(3e-3)
    adapters = init_lora(lm.model, jax.random.key(0), rank=8)
    optimizer_state = optimizer.init(adapters)

    @jax.jit
    def update(adapters, optimizer_state, frozen, batch, key):
        def loss_of(adapters):
            return sft.loss(apply_lora(frozen, adapters), lm.model, batch, sft.totals(batch), key)

        (loss, _), gradients = jax.value_and_grad(loss_of, has_aux=True)(adapters)
        changes, optimizer_state = optimizer.update(gradients, optimizer_state, adapters)
        return optax.apply_updates(adapters, changes), optimizer_state, loss

    batches = example_batches(lm, {"task": "sudoku4"}, batch_size=16, seed=1)  # or {"path": "pairs.jsonl"}
    for step in range(1, int(steps) + 1):
        key = jax.random.key(step)
        adapters, optimizer_state, loss = update(adapters, optimizer_state, lm.params, next(batches), key)
        if step % 20 == 0:
            print(f"step {step}: loss {loss:.3f}")

    tuned = dataclasses.replace(lm, params=apply_lora(lm.params, adapters))
    print(f"solved: {dg.evaluate(tuned, task='sudoku4', limit=64)['accuracy']:.1%}")
    dg.export(tuned, destination)


if __name__ == "__main__":
    main(*sys.argv[1:])
