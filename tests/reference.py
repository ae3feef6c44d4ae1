"""The plain versions of the tuned paths: whole arrays and Python loops, written from docs/algorithms.md."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax


def logits(hidden, table, softcap=30.0):
    return softcap * jnp.tanh(hidden @ table.T / softcap)


def cross_entropy(hidden, table, targets):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits(hidden, table)), targets[..., None], -1)[..., 0]


def entropy(tempered_logits):
    log_p = log_softmax(np.asarray(tempered_logits, np.float64), -1)
    return -(np.exp(log_p) * log_p).sum(-1)


def experts(x, chosen, shares, weights):
    """Every expert on every token, keeping the answers that were asked for."""
    total = jnp.zeros_like(x)
    for expert, (gate, up, down) in enumerate(zip(*(matrix.weight for matrix in weights), strict=True)):
        share = jnp.where(chosen == expert, shares, 0).sum(-1, keepdims=True)
        total += share * ((jax.nn.gelu(x @ gate) * (x @ up)) @ down)
    return total


def accepted(entropies, bound):
    order = sorted(range(len(entropies)), key=lambda position: (entropies[position], position))
    count = max(m for m in range(1, len(order) + 1) if sum(entropies[position] for position in order[: m - 1]) <= bound)
    return np.isin(np.arange(len(order)), order[:count])


def generate(decoder_logits, draws, prompt, *, max_new_tokens, max_steps, entropy_bound, stop_entropy, stop_tokens=()):
    """The sampler with whole logits and no cache. `draws` supplies the randomness of each (canvas, step)."""
    reply, steps = [], []
    while len(reply) < max_new_tokens and not set(reply) & set(stop_tokens):
        number = len(steps)
        canvas, tempered, previous = draws.noise(number, 0), None, None
        for n in range(1, max_steps + 1):
            temperature = 0.4 + 0.4 * (1 - (n - 1) / max_steps)
            tempered = np.asarray(decoder_logits(prompt + reply, canvas, tempered)) / temperature
            entropies, argmax = entropy(tempered), tempered.argmax(-1)
            if n > 1 and entropies.mean() <= stop_entropy and (argmax == previous).all():
                break
            samples = draws.samples(number, n - 1, tempered)
            canvas, previous = np.where(accepted(entropies, entropy_bound), samples, draws.noise(number, n)), argmax
        reply += argmax.tolist()
        steps.append(n)
    end = min([max_new_tokens, *(place + 1 for place, token in enumerate(reply) if token in stop_tokens)])
    return reply[:end], steps


class Draws:
    """The random numbers that the sampler documents for a request, so that two loops can be compared exactly."""

    def __init__(self, config, seed, request):
        self.config, self.key = config, jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), request), 0)

    def _key(self, *indices):
        key = self.key
        for index in indices:
            key = jax.random.fold_in(key, index)
        return key

    def noise(self, canvas, step):
        shape = (self.config.canvas_length,)
        return np.asarray(jax.random.randint(self._key(0, canvas, step), shape, 0, self.config.vocab_size))

    def samples(self, canvas, step, tempered_logits):
        return two_level_draw(tempered_logits, self._key(1, canvas, step))


def two_level_draw(tempered_logits, key, block=512):
    positions, vocab = tempered_logits.shape
    starts = range(0, vocab, block)
    block_key, token_key = jax.random.split(key)
    block_noise = np.asarray(jax.random.gumbel(block_key, (positions, len(starts)), mode="high"))
    token_noise = np.asarray(jax.random.gumbel(token_key, (positions, min(block, vocab)), mode="high"))
    tokens = []
    for row, outer, inner in zip(np.asarray(tempered_logits, np.float64), block_noise, token_noise, strict=True):
        start = starts[np.argmax([np.logaddexp.reduce(row[start : start + block]) for start in starts] + outer)]
        inside = row[start : start + block]
        tokens.append(start + np.argmax(inside + inner[: len(inside)]))
    return np.array(tokens)


def sudoku_solutions(puzzle):
    """Every solution, by trying each digit in the first blank."""
    size = int(len(puzzle) ** 0.5)
    height, width = {4: (2, 2), 6: (2, 3), 9: (3, 3)}[size]
    if (blank := puzzle.find("0")) < 0:
        return [puzzle]
    row, column = divmod(blank, size)
    seen = {
        puzzle[r * size + c]
        for r in range(size)
        for c in range(size)
        if r == row or c == column or (r // height, c // width) == (row // height, column // width)
    }
    digits = [digit for digit in "123456789"[:size] if digit not in seen]
    return [grid for digit in digits for grid in sudoku_solutions(puzzle[:blank] + digit + puzzle[blank + 1 :])]
