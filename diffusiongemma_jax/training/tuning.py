"""Which weights a run trains. The rest are frozen: they get no gradient and no optimiser state."""

from dataclasses import dataclass, field

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.settings import LoraSettings
from diffusiongemma_jax.model import ModelConfig, Params, Transformer, abstract_params
from diffusiongemma_jax.model.decoder import DECODER
from diffusiongemma_jax.model.lora import abstract_adapters, scale_adapters
from diffusiongemma_jax.model.quantization import Formats, abstract_quantized
from diffusiongemma_jax.model.vision import VISION
from diffusiongemma_jax.model.weights import is_self_conditioning, join_params, select


@dataclass(frozen=True)
class Tuning:
    lora: LoraSettings = field(default_factory=LoraSettings)
    freeze: tuple[str, ...] = ()
    converting: bool = False  # The self-conditioning weights are then new, and LoRA trains them whole.
    prequantized: Formats = field(default_factory=dict, hash=False)  # LoRA's base keeps these.

    def check(self, config: ModelConfig) -> None:
        """Refuses keys that do not apply to each other, or to the model."""
        if not self.lora.rank and self.lora != LoraSettings():
            raise UsageError("lora.alpha, lora.targets and lora.quantize do not apply without LoRA. Set lora.rank.")
        if self.lora.rank and self.freeze:
            raise UsageError("train.freeze does not apply with LoRA, which freezes every weight. Use lora.targets.")
        if not self.lora.targets and not config.shifted:
            raise UsageError("lora.targets is empty. Name attention, mlp or experts.")
        targets = () if self.lora.targets == LoraSettings.targets else self.lora.targets
        for key, groups in {"train.freeze": self.freeze, "lora.targets": targets}.items():
            absent = {"router", "experts"} & set(groups)
            if absent and not config.num_experts:
                raise UsageError(f"{key} names {min(absent)}, which a dense model does not have.")
            if "mlp" in groups and config.num_experts and not config.shared_mlp:
                raise UsageError(f"{key} names mlp, but this model has only experts. Name those.")

    def abstract(self, model: Transformer) -> tuple[Params, Params]:
        """The trainable weights, in float32, and the frozen ones. LoRA's base is in the type that it computes in."""
        weights = abstract_params(model)
        trainable, frozen = self.split(weights)
        if not self.lora.rank:
            return trainable, frozen
        _, frozen = self.split(abstract_quantized(model, self.lora.quantize, self.prequantized))
        return join_params(trainable, abstract_adapters(weights, self.lora)), frozen

    def split(self, tree: Params) -> tuple[Params, Params]:
        """The model's own weights that are trained, and the rest."""
        return select(tree, self._trains), select(tree, lambda path: not self._trains(path))

    def params(self, trainable: Params, frozen: Params) -> Params:
        """What the model takes."""
        return join_params(frozen, scale_adapters(trainable, self.lora))

    def to_save(self, trainable: Params, frozen: Params) -> Params:
        """A LoRA run leaves its base where it is. Any other holds a whole model."""
        return trainable if self.lora.rank else join_params(frozen, trainable)

    def _trains(self, path: tuple[str, ...]) -> bool:
        if self.lora.rank:
            return path[0] == DECODER or (self.converting and is_self_conditioning(path))
        if path[0] == VISION:
            return VISION not in self.freeze
        groups = {"embedding"} if path == ("head",) else set(path)
        return not groups.intersection(self.freeze)
