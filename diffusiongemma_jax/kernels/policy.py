"""All that RL and distillation need from the output head, differentiably, in one pass over tiles of the vocabulary."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from diffusiongemma_jax.kernels.vocabulary import over_tiles, pick
from diffusiongemma_jax.parallel.mesh import Backend


class Policy(NamedTuple):
    """p is softmax(logits / τ), as the sampler has it."""

    log_prob: Float[Array, "batch length actions"]  # under p
    entropy: Float[Array, "batch length"]  # of p
    kl: Float[Array, "batch length"]  # KL(p ‖ the reference's p), exactly; 0 with no reference
    cross_entropy: Float[Array, "batch length targets"]  # at τ = 1, as in SFT


class _Tile(NamedTuple):
    """Means are under p, renormalised within the tile."""

    plain_log_denominator: Array
    target_logits: Array
    action_logits: Array
    log_denominators: list[Array]  # tempered: the model's, then the reference's
    entropy: Array
    mean_gap: Array  # between the two models' tempered logits


def stream_policy(
    hiddens: Sequence[Float[Array, "batch length width"]],
    tables: Sequence[Float[Array, "vocab width"]],
    temperature: Float[Array, "batch length"],
    actions: Int[Array, "batch length actions"],
    targets: Int[Array, "batch length targets"],
    softcap: float,
    backend: Backend,
) -> Policy:
    """The first hidden state and table are the model's. A second pair is the reference's."""
    tiles = over_tiles(_summarise, hiddens, tables, (temperature, actions, targets), softcap, backend)
    log_denominators = [jax.nn.logsumexp(by_tile, 0) for by_tile in tiles.log_denominators]
    log_shares = tiles.log_denominators[0] - log_denominators[0]
    shares = jnp.exp(log_shares)
    return Policy(
        log_prob=tiles.action_logits.sum(0) / temperature[..., None] - log_denominators[0][..., None],
        entropy=(shares * (tiles.entropy - log_shares)).sum(0),
        kl=(shares * tiles.mean_gap).sum(0) - (log_denominators[0] - log_denominators[-1]),
        cross_entropy=jax.nn.logsumexp(tiles.plain_log_denominator, 0)[..., None] - tiles.target_logits.sum(0),
    )


def _summarise(logits: Sequence[Array], tokens: Array, by_row: tuple[Array, Array, Array]) -> _Tile:
    temperature, actions, targets = by_row
    tempered = [one / temperature[..., None] for one in logits]
    log_denominators = [jax.nn.logsumexp(one, -1) for one in tempered]
    log_p = tempered[0] - log_denominators[0][..., None]
    p = jnp.exp(log_p)

    def pick_each(choices: Array) -> Array:
        return jnp.stack([pick(logits[0], tokens, one) for one in jnp.unstack(choices, axis=-1)], -1)

    return _Tile(
        plain_log_denominator=jax.nn.logsumexp(logits[0], -1),
        target_logits=pick_each(targets),
        action_logits=pick_each(actions),
        log_denominators=log_denominators,
        entropy=-(p * log_p).sum(-1),
        mean_gap=(p * (tempered[0] - tempered[-1])).sum(-1) if logits[1:] else jnp.zeros_like(temperature),
    )


class NextToken(NamedTuple):
    """The encoder's next-token distribution q, at τ = 1."""

    cross_entropy: Float[Array, "batch length"]  # −log q(target)
    kl: Float[Array, "batch length"]  # KL(the reference's q ‖ q), exactly


def stream_next_token(
    hiddens: Sequence[Float[Array, "batch length width"]],
    tables: Sequence[Float[Array, "vocab width"]],
    targets: Int[Array, "batch length"],
    softcap: float,
    backend: Backend,
) -> NextToken:
    """The first hidden state and table are the model's, and the second are the reference's."""

    def summarise(logits: Sequence[Array], tokens: Array, targets: Array) -> tuple[Array, ...]:
        own, reference = logits
        mean_gap = (jax.nn.softmax(reference) * (reference - own)).sum(-1)
        return jax.nn.logsumexp(own, -1), jax.nn.logsumexp(reference, -1), mean_gap, pick(own, tokens, targets)

    own, reference, mean_gaps, target_logits = over_tiles(summarise, hiddens, tables, targets, softcap, backend)
    log_denominator = jax.nn.logsumexp(own, 0)
    mean_gap = (jax.nn.softmax(reference, 0) * mean_gaps).sum(0)
    return NextToken(
        cross_entropy=log_denominator - target_logits.sum(0),
        kl=mean_gap + log_denominator - jax.nn.logsumexp(reference, 0),
    )
