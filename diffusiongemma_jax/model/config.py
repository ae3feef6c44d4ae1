"""The shape of a network."""

from dataclasses import dataclass, field
from typing import Literal

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.model.rope import AxialRope, Rope, RopeGrid, RopeScaling


@dataclass(frozen=True)
class AttentionConfig:
    kv_heads: int
    head_dim: int
    rope: Rope | AxialRope
    window: int | None  # None in a full layer


@dataclass(frozen=True)
class ModelConfig:
    """The shape of a transformer. The defaults are a small dense Gemma 4 over bytes.

    Keys that start with `full_` describe the layers of full attention, and the same keys without it the sliding ones.
    """

    vocab_size: int = bounded(260, at_least=2)
    width: int = bounded(96, at_least=1)
    num_layers: int = bounded(4, at_least=1)
    layer_types: tuple[Literal["sliding", "full"], ...] = ()  # By default every sixth layer and the last are full.
    num_heads: int = bounded(4, at_least=1)
    kv_heads: int = bounded(4, at_least=1)
    head_dim: int = bounded(24, at_least=2)
    rope_theta: float = bounded(1e4, above=0)
    rope_fraction: float = bounded(1.0, at_least=0, at_most=1)
    rope_scaling: RopeScaling = field(default_factory=RopeScaling)
    window: int = bounded(128, at_least=1)
    full_kv_heads: int = bounded(2, at_least=1)
    full_head_dim: int = bounded(24, at_least=2)
    full_rope_theta: float = bounded(1e6, above=0)
    full_rope_fraction: float = bounded(0.25, at_least=0, at_most=1)
    full_rope_scaling: RopeScaling = field(default_factory=RopeScaling)
    mlp_width: int = bounded(256, at_least=1)
    num_experts: int = bounded(0, at_least=0)  # 0 is a dense model
    experts_per_token: int = bounded(2, at_least=1)
    expert_width: int = bounded(64, at_least=1)
    softcap: float = bounded(30.0, at_least=0)  # 0 leaves logits uncapped
    norm_eps: float = bounded(1e-6, above=0)
    canvas_length: int = bounded(32, at_least=1)
    max_context: int = bounded(4096, at_least=2)

    # How other families differ from Gemma 4.
    activation: Literal["gelu", "silu"] = "gelu"
    attention_scale: float = bounded(1.0, above=0)  # multiplies q·k
    tie_embeddings: bool = True
    scale_embeddings: bool = True  # by √width
    query_key_norm: bool = True
    value_norm: bool = True
    full_values_from_keys: bool = True  # Full layers have no value projection, and use the keys'.
    post_norms: bool = True  # on the outputs of attention and of the MLP
    layer_scalars: bool = True  # Each layer's output is multiplied by a weight.
    qkv_bias: bool = False
    shared_mlp: bool = True  # With experts: Gemma 4's layer, with a dense MLP beside them and scales in the router
    renormalize_router: bool = True  # The top k probabilities are rescaled to sum to 1.

    rope_grid: RopeGrid = field(default_factory=RopeGrid)  # in every layer; no other library has it

    # A shifted model's canvas is causal and has no self-conditioning. Each of its positions predicts the next token.
    shifted: bool = False
    decoder_rank: int = bounded(0, at_least=0)  # of the adapters that act on a canvas alone

    per_layer_width: int = bounded(0, at_least=0)  # of a token's embedding for each layer, as in Gemma 4 E2B; 0 is none
    kv_shared_layers: int = bounded(0, at_least=0)  # The last so many layers reuse earlier layers' keys and values.
    double_wide_mlp: bool = False  # in those layers

    def __post_init__(self) -> None:
        layers = range(1, self.num_layers + 1)
        usual = ("full" if layer % 6 == 0 or layer == self.num_layers else "sliding" for layer in layers)
        object.__setattr__(self, "layer_types", tuple(self.layer_types or usual))
        if len(self.layer_types) != self.num_layers:
            raise UsageError(f"model.layer_types has {len(self.layer_types)} entries for {self.num_layers} layers.")
        for name in ("kv_heads", "full_kv_heads"):
            heads = getattr(self, name)
            if self.num_heads % heads:
                raise UsageError(f"model.{name} ({heads}) must divide model.num_heads ({self.num_heads}).")
        for name in ("head_dim", "full_head_dim"):
            if getattr(self, name) % 2:
                raise UsageError(f"model.{name} must be even, because RoPE rotates pairs.")
            if getattr(self, name) < 2 * len(self.rope_grid.shape):
                raise UsageError(f"model.{name} must be at least 2 for each axis of model.rope_grid.shape.")
        if 0 < self.num_experts < self.experts_per_token:
            raise UsageError(f"model.experts_per_token must be at most model.num_experts ({self.num_experts}).")
        if self.cached_layers < 1 or set(self.layer_types[: self.cached_layers]) != set(self.layer_types):
            raise UsageError("model.kv_shared_layers must leave a layer of each type with keys and values of its own.")
        if self.double_wide_mlp and not self.kv_shared_layers:
            raise UsageError("model.double_wide_mlp applies only with model.kv_shared_layers.")

    @property
    def has_decoder_weights(self) -> bool:
        """Whether the parameters have a subtree `decoder`: a mask's embedding, or adapters for the canvas."""
        return self.shifted or self.decoder_rank > 0

    @property
    def cached_layers(self) -> int:
        """The number of layers, from the first, that have keys and values of their own."""
        return self.num_layers - self.kv_shared_layers

    def kv_layer(self, layer: int) -> int:
        """The layer whose keys and values `layer` attends to: itself, or the last of its type that has any."""
        candidates = range(min(layer + 1, self.cached_layers))
        return max(index for index in candidates if self.layer_types[index] == self.layer_types[layer])

    def first_alike(self, layer: int) -> int:
        """The first layer that computes the same function of its weights."""
        return self.layer_types.index(self.layer_types[layer], 0 if layer < self.cached_layers else self.cached_layers)

    def attention(self, layer: int) -> AttentionConfig:
        """The heads, RoPE and window of one layer."""
        if self.layer_types[layer] == "sliding":
            rope = Rope(self.rope_theta, self.rope_fraction, self.rope_scaling, self.rope_grid)
            return AttentionConfig(self.kv_heads, self.head_dim, rope, self.window)
        rope = Rope(self.full_rope_theta, self.full_rope_fraction, self.full_rope_scaling, self.rope_grid)
        return AttentionConfig(self.full_kv_heads, self.full_head_dim, rope, None)


def free_keys(config: ModelConfig) -> tuple[str, ...]:
    """The keys that none of this model's weights depend on, and that a run from it may therefore change."""
    return ("canvas_length", "max_context", *(() if config.has_decoder_weights else ("shifted", "decoder_rank")))
