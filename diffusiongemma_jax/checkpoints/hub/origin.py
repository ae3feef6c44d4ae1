"""What a Hugging Face checkpoint holds besides its language model, and an export must give back."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from diffusiongemma_jax.checkpoints.hub.config import family_of, resolve
from diffusiongemma_jax.checkpoints.hub.names import TensorNames, is_other_modality
from diffusiongemma_jax.checkpoints.hub.tensors import Tensor, check_match, read_headers, read_params, write_tensors
from diffusiongemma_jax.core.buckets import on_disk
from diffusiongemma_jax.core.files import read_json_object, read_optional
from diffusiongemma_jax.model import Params, VisionConfig

_CONFIGS = ("config.json", "generation_config.json")
_PROCESSORS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_TENSORS = "other_modalities.safetensors"


class Origin(NamedTuple):
    folder: Path
    stored: Mapping[str, Tensor]
    is_copy: bool = False  # A run's copy has only the `carried` tensors, and is copied again without its family.

    @classmethod
    def from_copy(cls, folder: Path) -> "Origin | None":
        if not folder.exists():
            return None
        local = on_disk(folder)
        return cls(local, read_headers([local / _TENSORS]), is_copy=True)

    @property
    def config(self) -> dict[str, Any]:
        return read_json_object(self.folder / "config.json")

    @property
    def carried(self) -> dict[str, Tensor]:
        """The tensors that the language model does not read: those for images and sound, and any that nothing reads."""
        if self.is_copy:
            return dict(self.stored)
        family = family_of(self.config)
        options = resolve(self.config)
        names = [name for name in self.stored if is_other_modality(name) or family.is_unused(name, options)]
        return {name: self.stored[name] for name in names}

    def vision_config(self) -> VisionConfig | None:
        """Read only when there is an image, so a vision encoder that we cannot run is no obstacle to text."""
        if not isinstance(self.config.get("vision_config"), dict):
            return None
        processor = read_optional(self.folder / "processor_config.json").get("image_processor")
        processor = processor or read_optional(self.folder / "preprocessor_config.json")
        return family_of(self.config).vision_config(resolve(self.config), processor)

    def read_vision(self, template: Params) -> Params:
        names = TensorNames(family_of(self.config), self.stored)
        check_match(self.folder, self.stored, names, template, denoises=False)
        return read_params(self.stored, names.locate(template), template)

    def copy_files(self, folder: Path) -> None:
        for name in (*_CONFIGS, *_PROCESSORS):
            if (self.folder / name).exists():
                shutil.copyfile(self.folder / name, folder / name)

    def copy(self, folder: Path) -> None:
        """For a run directory, which must export without its `init`."""
        folder.mkdir()
        self.copy_files(folder)
        write_tensors({name: tensor.read() for name, tensor in self.carried.items()}, folder / _TENSORS)
