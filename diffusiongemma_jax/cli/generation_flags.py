"""The flags that the commands which run a model share."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_args

from absl import flags

from diffusiongemma_jax.core.config import read_value
from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.core.files import user_path
from diffusiongemma_jax.core.schema import check
from diffusiongemma_jax.core.settings import MeshSettings, Quantization

if TYPE_CHECKING:
    from diffusiongemma_jax.checkpoints.stored import Source
    from diffusiongemma_jax.evaluation.resumable import Line, SavedReplies
    from diffusiongemma_jax.lm import LanguageModel
    from diffusiongemma_jax.sampling.model_info import ModelInfo

_SAMPLER = {
    "mode": "The sampler: diffusion, ar, hybrid (with the flags of both), or your own. Defaults are the checkpoint's.",
    "mode_args": "The arguments of a sampler of your own, as JSON.",
    "max_new_tokens": "The most tokens in a reply.",
    "max_steps": "Diffusion: the most denoising steps for a canvas.",
    "entropy_bound": "Diffusion: the summed entropy that one step may accept. Higher is faster.",
    "stop_entropy": "Diffusion: the mean entropy at which a stable canvas is finished.",
    "temperature_start": "Diffusion: the first step's temperature.",
    "temperature_end": "Diffusion: the temperature that the steps fall towards.",
    "accept": "Diffusion: the acceptance rule; entropy_bound, confidence, margin, fixed, ancestral, or your own.",
    "accept_args": "Diffusion: that rule's arguments, as JSON.",
    "stop": "Diffusion: the stop rule; confident_and_stable, confident, stable, never, or your own.",
    "stop_args": "Diffusion: that rule's arguments, as JSON.",
    "confidence": "Diffusion with a shifted model: the least probability that is accepted. Lower is faster.",
    "pass_tokens": "Diffusion and hybrid with a shifted model: the tokens in one forward pass.",
    "temperature": "AR, and every mode of a shifted model: the temperature; 0 is greedy.",
    "top_k": "AR: keep only this many of the likeliest tokens; 0 keeps all.",
    "top_p": "AR: keep only the likeliest tokens that together reach this probability.",
    "repetition_penalty": "AR: divides the logit of each token that is in the prompt or the reply; 1 is none.",
}
_MESH_AXES = [field.name for field in dataclasses.fields(MeshSettings)]


def define_checkpoint(values: flags.FlagValues) -> None:
    text = "A run directory (DIR, DIR@STEP or DIR@best), or a Hugging Face model or PEFT adapter, by folder or hub id."
    flags.DEFINE_string("checkpoint", None, text, flag_values=values)
    flags.DEFINE_string("base", None, "Where the base of a LoRA run or an adapter is now.", flag_values=values)
    text = "Use a run's averaged weights (EMA) if it has them; --noaveraged does not."
    flags.DEFINE_boolean("averaged", True, text, flag_values=values)


def define_columns(values: flags.FlagValues) -> None:
    flags.DEFINE_string("prompt_column", "", "The file's prompt column, if it has an unusual name.", flag_values=values)
    flags.DEFINE_string("image_column", "", "The file's column of images, as paths or bytes.", flag_values=values)
    text = "The file's column with each question's passage, if it has an unusual name; none leaves the passage out."
    flags.DEFINE_string("context_column", "", text, flag_values=values)
    flags.DEFINE_string("encoding", "", "The file's encoding, if it is not UTF-8, such as cp1252.", flag_values=values)


def define(values: flags.FlagValues) -> None:
    define_columns(values)
    text = "A new file in which to save each reply as it finishes, as JSON lines. The same command resumes it."
    flags.DEFINE_string("replies", "", text, flag_values=values)
    define_sampler(values)
    text = "A JSON schema that each answer must follow: a file, or the schema itself."
    flags.DEFINE_string("json_schema", None, text, flag_values=values)
    flags.DEFINE_string("regex", None, "A regular expression that each whole answer must match.", flag_values=values)
    text = r"""Texts before which an answer ends, as a JSON list such as '["\n\n", "Question:"]'."""
    flags.DEFINE_string("stop_strings", None, text, flag_values=values)
    flags.DEFINE_integer("seed", 0, "The seed of the random draws (default 0).", flag_values=values)
    text = "Prompts generated together (default 8). Replies do not depend on it."
    flags.DEFINE_integer("batch_size", 8, text, flag_values=values)
    define_placement(values)


def define_sampler(values: flags.FlagValues) -> None:
    for name, text in _SAMPLER.items():
        flags.DEFINE_string(name, None, text, flag_values=values)
    text = "Think before answering; --nothink does not. The default is the checkpoint's."
    flags.DEFINE_boolean("think", None, text, flag_values=values)
    text = "Make a special token of its spelling in a prompt, which is otherwise text."
    flags.DEFINE_boolean("special_tokens", None, text, flag_values=values)


def define_placement(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "dtype", "auto", "float32, bfloat16, or auto (the default) for the faster here.", flag_values=values
    )
    define_quantize(values, "none, or what a LoRA run trained with")
    for axis in _MESH_AXES:
        usual = "1; with several processes, the rest" if axis == "data" else "1"
        flags.DEFINE_integer(
            f"mesh.{axis}", None, f"Devices along the {axis} axis (default {usual}).", flag_values=values
        )


def define_quantize(values: flags.FlagValues, usual: str) -> None:
    text = f"int8 for 8-bit weights, or int4 for 4-bit experts as well. The default is {usual}."
    flags.DEFINE_enum("quantize", None, get_args(Quantization), text, flag_values=values)


def mesh(values: flags.FlagValues) -> dict[str, int]:
    sizes = {axis: values[f"mesh.{axis}"].value for axis in _MESH_AXES}
    return {axis: size for axis, size in sizes.items() if size is not None}


def sampler_options(values: flags.FlagValues) -> dict[str, Any]:
    """The flags of `define_sampler` that were given."""
    options = {name: read_value(getattr(values, name)) for name in _SAMPLER if values[name].value is not None}
    switches = {name: values[name].value for name in ("think", "special_tokens") if values[name].value is not None}
    return options | switches


def _constraints(values: flags.FlagValues) -> dict[str, Any]:
    given = {
        "json_schema": None if values.json_schema is None else _read_schema(values.json_schema),
        "regex": values.regex,
        "stop_strings": None if values.stop_strings is None else read_value(values.stop_strings),
    }
    return {name: value for name, value in given.items() if value is not None}


def _read_schema(text: str) -> Any:
    try:
        return json.loads(text if text.lstrip().startswith("{") else user_path(text).read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read --json_schema: {brief(error)}.") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--json_schema is not JSON: {brief(error)}.") from error


def checked_options(
    source: "Source", values: flags.FlagValues, prompts: Sequence[Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """The keywords for `generate`. Flags and prompts are checked here, before any weight is read."""
    from diffusiongemma_jax.sampling.model_info import ModelInfo, encode_requests

    options = dict(defaults) | sampler_options(values) | _constraints(values)
    encode_requests(ModelInfo.of(source), prompts, options)
    options["seed"] = check("--seed", values.seed, int, at_least=0)
    options["batch_size"] = check("--batch_size", values.batch_size, int, at_least=1)
    return options


def load(source: "Source", values: flags.FlagValues) -> "LanguageModel":
    from diffusiongemma_jax.lm import from_source

    return from_source(source, values.dtype, mesh(values), values.quantize)


def with_flags_as_defaults(source: "Source", values: flags.FlagValues) -> "ModelInfo":
    """For `serve` and `chat`, whose prompts come later. The flags are checked here, before any weight is read."""
    from diffusiongemma_jax.sampling.model_info import ModelInfo, encode_requests

    model = ModelInfo.of(source)
    if model.tokenizer is None:
        raise UsageError("This checkpoint has no tokenizer, so it cannot read or write text.")
    settings, _, _ = encode_requests(model, [], sampler_options(values))
    return model._replace(sampler=settings)


def open_replies(
    source: "Source", values: flags.FlagValues, prompts: Sequence[Any], options: Mapping[str, Any], line: "Line"
) -> "SavedReplies":
    """One reply, with no file to hold it, leaves nothing to resume, and so the weights are not hashed for it."""
    import jax

    from diffusiongemma_jax.evaluation.resumable import SavedReplies, replies_identity
    from diffusiongemma_jax.parallel.runtime import resolve_dtype

    if len(prompts) == 1 and not values.replies:
        return SavedReplies(None, "", line)
    precision = resolve_dtype(values.dtype, jax.default_backend()).name, values.quantize or source.quantize
    return SavedReplies(replies_identity(source, prompts, options, precision), values.replies, line)
