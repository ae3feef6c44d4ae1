"""Fetches a model from the Hugging Face Hub."""

from pathlib import Path

from diffusiongemma_jax.core.errors import UsageError, brief

_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model"]
_WEIGHTS = ["model*.safetensors", "diffusion/*.safetensors"]


def download(hub_id: str, revision: str | None, *, weights: bool) -> Path:
    """The cached folder, which is named after its commit. Without `weights` it is quick, so a config can be refused
    before 50 GB come."""
    import huggingface_hub
    from huggingface_hub import errors, utils

    patterns = [*_SMALL_FILES, *_WEIGHTS] if weights else _SMALL_FILES
    quiet = not weights and not utils.are_progress_bars_disabled()  # The small files come too quickly for a bar.
    try:
        if quiet:
            utils.disable_progress_bars()
        return Path(huggingface_hub.snapshot_download(hub_id, revision=revision, allow_patterns=patterns))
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
            f"There is no folder {hub_id}, and the Hugging Face Hub did not give it ({brief(error, 100)}). "
            "Check the path, or the id and your connection. A gated or private model needs `hf auth login`."
        ) from error
    finally:
        if quiet:
            utils.enable_progress_bars()
