import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from diffusiongemma_jax import sampling
from diffusiongemma_jax.data.batches import Example, Layout, collate
from diffusiongemma_jax.kernels import attention
from diffusiongemma_jax.model import Transformer, abstract_params
from diffusiongemma_jax.objectives import Sft
from diffusiongemma_jax.sampling import Diffusion, Requests
from tests.support import DENSE, assert_trees_close, random_lm, random_tokens

LONG = dataclasses.replace(DENSE, max_context=40_000)


@pytest.mark.parametrize(("length", "sizes"), [(11, (11, 23)), (3, (3, 40)), (17, (17,))])
def test_tiles_give_the_softmax_and_its_gradient(monkeypatch, length, sizes):
    for name, value in {"MOST_PAIRS": 0, "QUERY_TILE": 4, "KEY_TILE": 7}.items():
        monkeypatch.setattr(attention, name, value)
    rng = np.random.default_rng(length)
    queries, keys, values = (rng.normal(size=(2, n, heads, 5)) for n, heads in [(length, 4), *[(sum(sizes), 2)] * 2])
    visible = (rng.random((2, length, sum(sizes))) < 0.3) & (np.arange(sum(sizes)) // 7 != 0)  # A tile is skipped.
    visible[..., -1] = True

    def tiled(queries, keys, values):
        def sees(part, own, seen):
            return seen(own(jnp.asarray(visible[..., part])).swapaxes(1, 2)).swapaxes(1, 2)

        parts = [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
        sources = [attention.KeySet(keys[:, part], values[:, part], functools.partial(sees, part)) for part in parts]
        return attention.attend(queries, sources, 3.0)

    def whole(queries, keys, values):
        return jax.nn.dot_product_attention(queries, keys, values, mask=visible[:, None], scale=3.0)

    def with_gradients(function):
        output, pull_back = jax.vjp(function, *map(jnp.asarray, (queries, keys, values)))
        return output, pull_back(jnp.asarray(queries))

    assert_trees_close(*(jax.jit(with_gradients, static_argnums=0)(function) for function in (tiled, whole)))


@pytest.mark.extended
def test_chunked_prefill_equals_one_pass_and_a_sliding_layer_keeps_only_its_window():
    lm, prompt = random_lm(LONG), random_tokens(3000)
    assert len(prompt) ** 2 > attention.MOST_PAIRS  # So the one pass is in tiles, and the chunks are not.
    start = functools.partial(sampling.init, lm.model, Requests.of([prompt], 7))
    caches = [sampling.prefill(lm.model, lm.params, Diffusion(), start(), chunk).cache for chunk in (3000, 700)]
    assert_trees_close(*caches)
    assert [layer.keys.shape[1] for layer in caches[0]] == [LONG.window, 3007]


@pytest.mark.parametrize("job", ["prefill", "train"])
def test_no_array_grows_faster_than_the_context(job):
    model = Transformer(LONG)
    params = abstract_params(model)

    def largest(length):
        if job == "prefill":
            state = jax.eval_shape(functools.partial(sampling.init, model), Requests.of([[1] * length], 7))
            program = sampling.prefill.lower(model, params, Diffusion(), state, length)
        else:
            batch, sft = collate([[Example([1], [2])]], Layout(length, 1, 7, 1)), Sft(self_conditioning_rate=0)
            loss = functools.partial(
                sft.loss, model=model, batch=batch, totals=sft.totals(batch), key=jax.random.key(0)
            )
            program = jax.jit(jax.grad(loss, has_aux=True)).lower(params)
        shapes = set(re.findall(r"tensor<([\dx]+)x[a-z]", program.as_text()))
        return max(math.prod(map(int, shape.split("x"))) for shape in shapes)

    assert largest(32_768) <= min(largest(4096) * 8, 32_768**2 // 100)


@pytest.mark.exhaustive
def test_a_reply_after_32768_tokens_follows_from_one_pass_over_them():
    lm, prompt = random_lm(LONG), random_tokens(32_760)
    (output,) = lm.generate([prompt], mode="hybrid", max_new_tokens=8, max_steps=2)
    assert output.tokens == lm.encoder_logits(prompt + output.tokens)[-9:-1].argmax(-1).tolist()
