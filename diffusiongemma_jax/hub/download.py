"""Fetches a model from the Hugging Face Hub."""

from pathlib import Path

from diffusiongemma_jax.core.errors import UsageError, brief

_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model"]


def download(hub_id: str, *, weights: bool) -> Path:
    """The cached folder of `hub_id`. Without `weights` it is quick, so a config can be refused before 50 GB come."""
    import huggingface_hub
    from huggingface_hub import errors

    patterns = [*_SMALL_FILES, "model*.safetensors"] if weights else _SMALL_FILES
    try:
        return Path(huggingface_hub.snapshot_download(hub_id, allow_patterns=patterns))
    except errors.GatedRepoError as error:
        raise UsageError(
            f"{hub_id} is gated. Accept its terms at https://huggingface.co/{hub_id}, then run `hf auth login`."
        ) from error
    except Exception as error:  # The client's network errors have no common base.
        raise UsageError(
            f"There is no folder {hub_id}, and the Hugging Face Hub gave no model of that name ({brief(error, 100)}). "
            "Check the path, or the id and your connection."
        ) from error
