"""All that a denoising step needs from softmax(logits / τ), in one pass over tiles of the vocabulary.

The tiles are joined as in the online softmax: sums are kept relative to a running maximum, and rescaled when it rises.
A token is drawn in two levels, each by the Gumbel-max trick: a block by its probability, then a token inside it. That
is exact, and takes noise for about 2√V numbers a position instead of V.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from diffusiongemma_jax.kernels.dot import dot
from diffusiongemma_jax.kernels.vocabulary import BLOCK, logits_of, narrowed, table_spec, tile_size
from diffusiongemma_jax.parallel.mesh import Backend

IMPOSSIBLE = -1e30  # A finite logit, so that its probability times itself is 0 and not NaN.
_MOST_WHOLE_LOGITS = 1 << 28  # four canvases of the released model; 1 GB in float32


@flax.struct.dataclass
class Belief:
    """What the model predicts at each position: a summary of p = softmax(logits / temperature), without p itself."""

    entropy: Float[Array, "..."]  # in nats
    argmax: Int[Array, "..."]
    top_log_probs: Float[Array, "... 2"]  # log p of the two likeliest tokens
    sample: Int[Array, "..."]  # a draw from p
    sample_log_prob: Float[Array, "..."]
    embedding: Float[Array, "... width"]  # p · E · √width: the next step's self-conditioning
    canvas_log_prob: Float[Array, "..."] | None = None  # log p of the token now on the canvas, if that was given

    def certain_of(self, tokens: Int[Array, "..."], where: Bool[Array, "..."]) -> "Belief":
        """With all the probability on `tokens` at some positions. The last two fields stay the model's own."""
        return dataclasses.replace(
            self,
            entropy=jnp.where(where, 0, self.entropy),
            argmax=jnp.where(where, tokens, self.argmax),
            top_log_probs=jnp.where(where[..., None], jnp.array([0, IMPOSSIBLE]), self.top_log_probs),
            sample=jnp.where(where, tokens, self.sample),
            sample_log_prob=jnp.where(where, 0, self.sample_log_prob),
        )


class Ban(NamedTuple):
    """Tokens that have no chance at some positions."""

    tokens: Bool[Any, "*batch vocab"]  # the same for every row, or each row's own
    positions: Bool[Any, "batch length"]


class _Inputs(NamedTuple):
    hidden: Any
    temperature: Any
    block_noise: Any
    canvas: Any
    ban: Ban | None


class _Leader(NamedTuple):
    """The block with the highest score so far."""

    score: Array
    block: Array
    logits: Array


class _Summary(NamedTuple):
    """Part of the vocabulary. Sums are weighted by exp(logit − likeliest.score)."""

    likeliest: _Leader
    drawn: _Leader
    runner_up: Array  # the highest logit outside the likeliest block
    canvas_logit: Array  # IMPOSSIBLE if another part has the canvas's token
    denominator: Array
    logit_sum: Array  # of logit − likeliest.score, which keeps small entropies accurate
    embedding_sum: Array


def stream_belief(
    hidden: Float[Array, "batch length width"],
    table: Float[Array, "vocab width"],
    temperature: Float[Array, "batch"],
    keys: PRNGKeyArray,
    softcap: float,
    backend: Backend,
    embedding: Float[Array, "vocab width"] | None = None,
    ban: Ban | None = None,
    canvas: Int[Array, "batch length"] | None = None,
) -> Belief:
    """The belief at every position. Each row has its own temperature and key.

    `table` is the output head, and also the input's `embedding` unless that is given.
    """
    block_noise, token_noise = jax.vmap(lambda key: _noise(key, hidden.shape[1:2], len(table)))(keys)
    rows = backend.spec(("batch",), hidden.shape)
    vocab = table_spec(table, backend)
    (vocab_axis,) = vocab

    def on_shard(tables: list[Array], inputs: _Inputs) -> _Summary:
        first_token = jax.lax.axis_index(vocab_axis) * len(tables[0]) if vocab_axis else 0
        summary = _stream(tables, inputs._replace(canvas=inputs.canvas - first_token), softcap, backend.platform)
        if not vocab_axis:
            return summary
        shards = jax.lax.all_gather(summary, vocab_axis)
        blocks = len(tables[0]) // BLOCK
        parts = [_shift(jax.tree.map(lambda x, i=i: x[i], shards), i * blocks) for i in range(len(shards.runner_up))]
        return functools.reduce(_merge, parts)

    tokens = jnp.zeros(hidden.shape[:2], jnp.int32) if canvas is None else canvas
    inputs = _Inputs(hidden, temperature, block_noise, tokens, ban)
    ban_specs = ban and Ban(vocab if ban.tokens.ndim == 1 else PartitionSpec(*rows, *vocab), rows)
    specs = _Inputs(rows, rows, PartitionSpec(*rows, None, *vocab), rows, ban_specs)
    tables = [narrowed(one, hidden.dtype, backend) for one in (table, embedding) if one is not None]
    belief = _conclude(backend.on_each_shard(on_shard, (vocab, specs), rows)(tables, inputs), token_noise)
    return dataclasses.replace(belief, canvas_log_prob=None) if canvas is None else belief


def draw(logits: Float[Array, "vocab"], key: PRNGKeyArray) -> Int[Array, ""]:
    """The same two-level draw, for logits that are already at hand."""
    block_noise, token_noise = _noise(key, (), len(logits))
    blocks = _in_blocks(logits, token_noise.shape[-1])
    block = jnp.argmax(jax.nn.logsumexp(blocks, axis=-1) + block_noise)
    return block * BLOCK + jnp.argmax(blocks[block] + token_noise)


def _noise(key: PRNGKeyArray, shape: tuple[int, ...], vocab: int) -> tuple[Array, Array]:
    # The default mode has too few bits ever to draw a choice that is rarer than about 1e-7.
    gumbel = functools.partial(jax.random.gumbel, dtype=jnp.float32, mode="high")
    block_key, token_key = jax.random.split(key)
    return gumbel(block_key, (*shape, -(-vocab // BLOCK))), gumbel(token_key, (*shape, min(BLOCK, vocab)))


def _in_blocks(logits: Array, block: int) -> Array:
    padding = [(0, 0)] * (logits.ndim - 1) + [(0, -logits.shape[-1] % block)]
    return jnp.pad(logits, padding, constant_values=IMPOSSIBLE).reshape(*logits.shape[:-1], -1, block)


def _stream(tables: list[Array], inputs: _Inputs, softcap: float, platform: str) -> _Summary:
    hidden, temperature, block_noise, canvas, ban = inputs
    vocab = len(tables[0])
    positions = hidden[..., 0].size
    # XLA copies a tile of the table that two products read, so a GPU takes the table whole if the logits are few.
    is_whole = platform == "gpu" and positions * vocab <= _MOST_WHOLE_LOGITS
    tile = vocab if is_whole else min(vocab, tile_size(positions, platform))

    def summarise(start: Array | int, size: int) -> _Summary:
        tiles = [jax.lax.dynamic_slice_in_dim(table, start, size) for table in tables]
        noise = jax.lax.dynamic_slice_in_dim(block_noise, start // BLOCK, -(-size // BLOCK), axis=-1)
        logits = logits_of(hidden, tiles[0], softcap) * (1 / temperature)[:, None, None]
        if ban is not None:
            banned = jax.lax.dynamic_slice_in_dim(ban.tokens, start, size, axis=-1)
            logits = jnp.where(ban.positions[..., None] & banned[..., None, :], IMPOSSIBLE, logits)
        return _shift(_summarise(logits, tiles[-1], noise, canvas - start, min(BLOCK, vocab)), start // BLOCK)

    summary = summarise(0, tile)
    if vocab >= 2 * tile:
        starts = jnp.arange(1, vocab // tile) * tile
        summary, _ = jax.lax.scan(lambda so_far, start: (_merge(so_far, summarise(start, tile)), None), summary, starts)
    rest = vocab % tile
    return _merge(summary, summarise(vocab - rest, rest)) if rest else summary


def _summarise(logits: Array, embeddings: Array, block_noise: Array, canvas: Array, block: int) -> _Summary:
    blocks = _in_blocks(logits, block)
    maxima = blocks.max(-1)
    likeliest = _lead(maxima, blocks)
    centred = blocks - likeliest.score[..., None, None]
    weights = jnp.exp(centred)
    block_sums = weights.sum(-1)
    flat_weights = weights.reshape(*logits.shape[:-1], -1)[..., : len(embeddings)]
    at_canvas = jnp.take_along_axis(logits, canvas[..., None], -1, mode="clip")[..., 0]
    return _Summary(
        likeliest=likeliest,
        drawn=_lead(jnp.log(block_sums) + likeliest.score[..., None] + block_noise, blocks),
        runner_up=_highest_but(maxima, likeliest.block),
        canvas_logit=jnp.where((canvas >= 0) & (canvas < len(embeddings)), at_canvas, IMPOSSIBLE),
        denominator=block_sums.sum(-1),
        logit_sum=(weights * centred).sum(-1).sum(-1),
        embedding_sum=dot("btv,vd->btd", flat_weights.astype(embeddings.dtype), embeddings, jnp.float32),
    )


def argmax(values: Array) -> Array:
    """As two plain reductions, which a CPU vectorises. `jnp.argmax` was a sixth of a small model's step."""
    places = jnp.arange(values.shape[-1], dtype=jnp.float32)
    return jnp.where(values == values.max(-1, keepdims=True), places, places[-1]).min(-1).astype(jnp.int32)


def _lead(scores: Array, blocks: Array) -> _Leader:
    best = argmax(scores)
    return _Leader(scores.max(-1), best, jnp.take_along_axis(blocks, best[..., None, None], -2, mode="clip")[..., 0, :])


def _highest_but(values: Array, index: Array) -> Array:
    return jnp.where(jnp.arange(values.shape[-1]) == index[..., None], IMPOSSIBLE, values).max(-1)


def _shift(summary: _Summary, blocks: Array | int) -> _Summary:
    likeliest, drawn = (leader._replace(block=leader.block + blocks) for leader in (summary.likeliest, summary.drawn))
    return summary._replace(likeliest=likeliest, drawn=drawn)


def _better(first: _Leader, second: _Leader) -> _Leader:
    wins = second.score > first.score  # Strictly, so that a tie goes to the lower token, as in argmax.
    return _Leader(
        jnp.maximum(first.score, second.score),
        jnp.where(wins, second.block, first.block),
        jnp.where(wins[..., None], second.logits, first.logits),
    )


def _merge(first: _Summary, second: _Summary) -> _Summary:
    likeliest = _better(first.likeliest, second.likeliest)

    def rescaled(part: _Summary) -> tuple[Array, Array, Array]:
        drop = part.likeliest.score - likeliest.score
        scale = jnp.exp(drop)
        logit_sum = part.logit_sum + drop * part.denominator
        return scale * part.denominator, scale * logit_sum, scale[..., None] * part.embedding_sum

    loser = jnp.minimum(first.likeliest.score, second.likeliest.score)
    runner_up = jnp.maximum(loser, jnp.maximum(first.runner_up, second.runner_up))
    canvas_logit = jnp.maximum(first.canvas_logit, second.canvas_logit)
    sums = map(jnp.add, rescaled(first), rescaled(second))
    return _Summary(likeliest, _better(first.drawn, second.drawn), runner_up, canvas_logit, *sums)


def _conclude(summary: _Summary, token_noise: Array) -> Belief:
    likeliest, drawn, runner_up, canvas_logit, denominator, logit_sum, embedding_sum = summary
    log_denominator = jnp.log(denominator)
    top = argmax(likeliest.logits)
    sampled = argmax(drawn.logits + token_noise)
    second = jnp.maximum(runner_up, _highest_but(likeliest.logits, top))
    sample_logit = jnp.take_along_axis(drawn.logits, sampled[..., None], -1)[..., 0]
    return Belief(
        entropy=log_denominator - logit_sum / denominator,
        argmax=likeliest.block * BLOCK + top,
        top_log_probs=jnp.stack([-log_denominator, second - likeliest.score - log_denominator], -1),
        sample=drawn.block * BLOCK + sampled,
        sample_log_prob=sample_logit - likeliest.score - log_denominator,
        embedding=embedding_sum * (embedding_sum.shape[-1] ** 0.5 / denominator[..., None]),
        canvas_log_prob=canvas_logit - likeliest.score - log_denominator,
    )
