"""The output head over tiles of the embedding table, so that no large positions × vocabulary array is held."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from diffusiongemma_jax.kernels.dot import dot
from diffusiongemma_jax.kernels.skinny import MOST_TOKENS, weights_first
from diffusiongemma_jax.parallel.mesh import Backend

# Tokens are drawn block by block. Tiles and shards hold whole blocks, so neither changes what a key draws.
BLOCK = 512
MOST_KEPT_LOGITS = 1 << 27  # on a device, for one loss: two canvases of the released model, 0.5 GB in float32


def logits_of(
    hidden: Float[Array, "... width"], table: Float[Array, "vocab width"], softcap: float, skinny: bool = False
) -> Float[Array, "... vocab"]:
    """Soft-capped float32 logits against the whole table, or against one tile of it.

    `skinny` suits a CPU that decodes in float32: see `kernels.skinny`.
    """
    # As one matrix, or a CPU transposes the logits' gradient in memory, which takes as long as a product.
    flat = hidden.reshape(-1, hidden.shape[-1])
    if skinny and len(flat) <= MOST_TOKENS:
        logits = weights_first(table, flat).T
    else:
        logits = dot("td,vd->tv", flat, table, jnp.float32)
    capped = softcap * jnp.tanh(logits / softcap) if softcap else logits
    return capped.reshape(*hidden.shape[:-1], len(table))


def tile_size(positions: int, platform: str) -> int:
    """Tokens in a tile: its logits should stay in a CPU's cache, and should fill an accelerator."""
    logits, most = (1 << 19, 8192) if platform == "cpu" else (1 << 25, 32768)
    return min(most, max(BLOCK, 1 << (max(1, logits // positions).bit_length() - 1)))


def table_spec(table: Float[Array, "vocab width"], backend: Backend) -> PartitionSpec:
    """The vocabulary is sharded if it divides into whole blocks. Otherwise each streams all of it."""
    return backend.spec(("vocab",), (len(table) // BLOCK,)) if len(table) % BLOCK == 0 else PartitionSpec(None)


def narrowed(table: Float[Array, "vocab width"], dtype: DTypeLike, backend: Backend) -> Array:
    """Cast while it is still sharded, so that it is gathered in the narrower type."""
    return backend.constrain(table.astype(dtype), "vocab", "width")


def cross_entropy(
    hidden: Float[Array, "batch length width"],
    table: Float[Array, "vocab width"],
    targets: Int[Array, "batch length"],
    softcap: float,
    backend: Backend,
    remat: bool = False,
) -> Float[Array, "batch length"]:
    """−log softmax(logits)[target].

    The backward pass keeps the logits if they are few. Otherwise, or with `remat`, it computes each tile's again.
    """

    def loss(keep: bool, hidden: Array, table: Array, targets: Array) -> Array:
        log_denominators, target_logits = over_tiles(_loss_terms, [hidden], [table], targets, softcap, backend, keep)
        return jax.nn.logsumexp(log_denominators, axis=0) - target_logits.sum(0)

    # Without a gradient there is nothing to keep the logits for, and tiles are quicker.
    function = jax.custom_jvp(functools.partial(loss, False))
    function.defjvp(lambda arrays, tangents: jax.jvp(functools.partial(loss, not remat), arrays, tangents))
    return function(hidden, table, targets)


def _loss_terms(logits: Sequence[Array], tokens: Array, targets: Array) -> tuple[Array, Array]:
    return jax.nn.logsumexp(logits[0], -1), pick(logits[0], tokens, targets)


@jax.custom_jvp
def pick(logits: Float[Array, "... tile"], tokens: Int[Array, "tile"], targets: Int[Array, "..."]) -> Array:
    """Each target's logit, or 0 if another tile has it. Taken from the logits, so p − onehot is formed in float32."""
    places = targets - tokens[0]
    picked = jnp.take_along_axis(logits, places[..., None], -1, mode="clip")[..., 0]
    return jnp.where((places >= 0) & (places < len(tokens)), picked, 0)


@pick.defjvp
def _pick_derivative(inputs: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """As a mask, which fuses with the softmax's gradient. A gather's own would scatter into an array of zeros."""
    _, tokens, targets = inputs
    return pick(*inputs), jnp.where(targets[..., None] == tokens, tangents[0], 0).sum(-1)


def over_tiles(
    reduce: Callable[[Sequence[Array], Array, Any], Any],
    hiddens: Sequence[Float[Array, "batch length width"]],
    tables: Sequence[Float[Array, "vocab width"]],
    by_row: Any,
    softcap: float,
    backend: Backend,
    keep: bool = False,
) -> Any:
    """Stacks `reduce(logits of each hidden with its table, the tile's token ids, by_row)` over the tiles.

    With `keep`, few enough logits make a single tile, which the backward pass need not compute again.
    """
    dtype = hiddens[0].dtype
    rows = backend.spec(("batch",), hiddens[0].shape)
    vocab = table_spec(tables[0], backend)
    (vocab_axis,) = vocab

    def on_shard(hiddens: list[Array], tables: list[Array], by_row: Any) -> Any:
        first = jax.lax.axis_index(vocab_axis) * len(tables[0]) if vocab_axis else 0

        def on_tile(tiles: list[Array], start: Array | int) -> Any:
            logits = [logits_of(x.astype(dtype), tile, softcap) for x, tile in zip(hiddens, tiles, strict=True)]
            return reduce(logits, first + start + jnp.arange(len(tiles[0])), by_row)

        positions = hiddens[0][..., 0].size
        tokens = len(tables[0])
        is_whole = keep and positions * tokens <= MOST_KEPT_LOGITS
        return _map_tiles(on_tile, tables, tokens if is_whole else tile_size(positions, backend.platform))

    stream = backend.on_each_shard(on_shard, (rows, vocab, rows), PartitionSpec(*vocab, *rows))
    # A hidden state enters in float32, so that its gradient adds up over the tiles in float32.
    return stream(
        [x.astype(jnp.float32) for x in hiddens], [narrowed(table, dtype, backend) for table in tables], by_row
    )


def _map_tiles(reduce: Callable[[list[Array], Array | int], Any], tables: list[Array], tile: int) -> Any:
    vocab = len(tables[0])
    if vocab <= tile:
        return jax.tree.map(lambda result: result[None], reduce(tables, 0))
    whole = vocab // tile * tile
    tiles = [table[:whole].reshape(-1, tile, table.shape[1]) for table in tables], jnp.arange(0, whole, tile)
    results = jax.lax.map(jax.checkpoint(lambda pair: reduce(*pair)), tiles)
    if whole == vocab:
        return results
    rest = reduce([table[whole:] for table in tables], whole)
    return jax.tree.map(lambda many, last: jnp.concatenate([many, last[None]]), results, rest)
