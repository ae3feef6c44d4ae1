"""What a Hugging Face checkpoint holds besides its language model, and an export must give back."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from diffusiongemma_jax.core.buckets import on_disk
from diffusiongemma_jax.hub.names import is_other_modality
from diffusiongemma_jax.hub.tensors import Tensor, read_headers, write_tensors

_CONFIGS = ("config.json", "generation_config.json")
_PROCESSORS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_TENSORS = "other_modalities.safetensors"


class Origin(NamedTuple):
    folder: Path
    stored: Mapping[str, Tensor]

    @classmethod
    def from_copy(cls, folder: Path) -> "Origin | None":
        return cls(local := on_disk(folder), read_headers([local / _TENSORS])) if folder.exists() else None

    @property
    def other_modalities(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.stored.items() if is_other_modality(name)}

    def copy_files(self, folder: Path) -> None:
        for name in (*_CONFIGS, *_PROCESSORS):
            if (self.folder / name).exists():
                shutil.copyfile(self.folder / name, folder / name)

    def copy(self, folder: Path) -> None:
        """For a run directory, which must export without its `init`."""
        folder.mkdir()
        self.copy_files(folder)
        write_tensors({name: tensor.read() for name, tensor in self.other_modalities.items()}, folder / _TENSORS)
