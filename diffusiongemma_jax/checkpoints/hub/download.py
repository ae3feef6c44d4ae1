"""Fetches a model from the Hugging Face Hub."""

import contextlib
from pathlib import Path

from diffusiongemma_jax.core.errors import UsageError, brief

_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
_WEIGHTS = ["model*.safetensors", "adapter_model.safetensors", "diffusion/*.safetensors"]
# If a repository has one of these, then loading without it would silently give another model.
_NEEDED = [
    *("config.json", "generation_config.json", "hf_quant_config.json", "diffusion/config.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "adapter_config.json"),
]


def download(hub_id: str, revision: str | None, *, weights: bool) -> Path:
    """The cached folder, named after its commit. Without `weights` it is quick, so a config can be refused first."""
    import huggingface_hub
    from huggingface_hub import errors, utils

    def fetch(patterns: list[str]) -> Path:
        with contextlib.nullcontext() if weights else utils.disable_progress_bars():  # The small files need no bar.
            return Path(huggingface_hub.snapshot_download(hub_id, revision=revision, allow_patterns=patterns))

    try:
        try:
            return fetch([*_SMALL_FILES, *_WEIGHTS] if weights else _SMALL_FILES)
        except errors.LocalEntryNotFoundError:
            # The Hub is out of reach. A cache that `transformers` filled has only the files that it read.
            folder = fetch(_NEEDED)
            if weights and not any(folder.glob("*model*.safetensors")):  # The index names a missing shard.
                raise
            return folder
    except errors.GatedRepoError as error:
        raise UsageError(
            f"{hub_id} is gated. Accept its terms at https://huggingface.co/{hub_id}, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise UsageError(f"{hub_id} has no revision {revision}. Give a branch, a tag or a commit after @.") from error
    except errors.RepositoryNotFoundError as error:
        raise UsageError(
            f"There is no folder {hub_id}, and the Hugging Face Hub has no public model of that name. "
            "Check the spelling; for a private model, run `hf auth login`."
        ) from error
    except Exception as error:  # The client's network errors have no common base.
        raise UsageError(
            f"There is no folder {hub_id}, and the Hugging Face Hub did not give it ({brief(error, 250)}). "
            "Check the path, or the id and your connection. A gated or private model needs `hf auth login`."
        ) from error
