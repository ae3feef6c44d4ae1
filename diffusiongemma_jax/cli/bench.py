"""`diffusiongemma bench`."""

import importlib.util
import json
import tempfile
from typing import TYPE_CHECKING, Any

from absl import flags

from diffusiongemma_jax.cli import generation_flags
from diffusiongemma_jax.cli.arguments import Command, Overrides
from diffusiongemma_jax.core.errors import PointsFailed, UsageError, unknown
from diffusiongemma_jax.core.files import user_path
from diffusiongemma_jax.core.schema import check
from diffusiongemma_jax.core.settings import LoraSettings
from diffusiongemma_jax.profiling.bench import suite

if TYPE_CHECKING:
    from diffusiongemma_jax.checkpoints.stored import Source
    from diffusiongemma_jax.model import ModelConfig

_JOBS = ("parts", "ar", "roofline", "train")
_COUNTS = {
    "batch_size": "Prompts together (default 1).",
    "prompt_tokens": "In each prompt (default: one canvas on a CPU, and otherwise 4,096 if they fit).",
    "steps": "Denoising steps in a canvas (default 3 on a CPU, and otherwise 24).",
    "repeats": "Timed runs, of which the median is taken (default 3).",
}


def _define(values: flags.FlagValues) -> None:
    text = "Random weights: quickstart, eighth or 26b. The default is eighth on a CPU, and otherwise 26b."
    flags.DEFINE_enum("size", None, ["quickstart", "eighth", "26b"], text, flag_values=values)
    generation_flags.define_checkpoint(values)
    generation_flags.define_placement(values)
    for name, text in _COUNTS.items():
        flags.DEFINE_integer(name, None, text, flag_values=values)
    text = f"What to time beside prefill and a step: any of {','.join(_JOBS)} (the default is all)."
    flags.DEFINE_list("jobs", list(_JOBS), text, flag_values=values)
    text = "For train: 0 trains every weight. The default is 8 if they are quantised or pass 2 GB, and otherwise 0."
    flags.DEFINE_integer("lora_rank", None, text, flag_values=values)
    text = "Also time transformers, on the same weights. It needs a CPU, and the `oracle` extra."
    flags.DEFINE_boolean("transformers", False, text, flag_values=values)
    flags.DEFINE_string("profile", None, "A folder in which to save a trace of one canvas.", flag_values=values)
    text = "A folder for the figures. Checks every kernel, then times sampling, training and transformers."
    flags.DEFINE_string("suite", None, text, flag_values=values)
    text = f"For --suite: any of {','.join(suite.STAGES)} (the default is all)."
    flags.DEFINE_list("stages", list(suite.STAGES), text, flag_values=values)


def _run_suite(values: flags.FlagValues) -> None:
    for name in values:
        if values[name].present and name not in ("suite", "stages", "size", "json"):
            raise UsageError(f"--{name} does not apply to --suite, which has its own settings.")
    if values.size == "quickstart":
        raise UsageError("--suite needs a model with experts. Give --size=eighth, or leave it out.")
    for stage in set(values.stages) - set(suite.STAGES):
        raise unknown("stage", stage, suite.STAGES)
    folder = user_path(values.suite)
    if (folder / suite.FIGURES).exists():
        raise UsageError(f"{folder} already holds a suite's figures. Name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    failed = suite.run_suite(folder, values.stages, values.size, values.json)
    if failed:
        raise PointsFailed(f"These failed: {'; '.join(failed)}. The other figures are in {folder / suite.FIGURES}.")


def _check(values: flags.FlagValues) -> None:
    for name in (*_COUNTS, "lora_rank"):
        if values[name].value is not None:
            check(f"--{name}", values[name].value, int, at_least=int(name != "lora_rank"))
    for job in set(values.jobs) - set(_JOBS):
        raise unknown("job", job, _JOBS)
    if values["stages"].present:
        raise UsageError("--stages applies only with --suite.")
    if values.size and values.checkpoint:
        raise UsageError("Give --size for random weights, or --checkpoint, and not both.")
    if not values.checkpoint and (values.base or not values.averaged):
        raise UsageError("--base and --noaveraged apply only with --checkpoint.")
    if values.lora_rank is not None and "train" not in values.jobs:
        raise UsageError("--lora_rank applies only to the job train.")
    if values.transformers and not importlib.util.find_spec("torch"):
        raise UsageError("--transformers needs PyTorch. Install the `oracle` extra: pip install '.[oracle]'.")
    is_plain = not values.lora_rank and values.quantize in (None, "none") and values.dtype != "bfloat16"
    if values.transformers and (values.size == "quickstart" or not is_plain):
        raise UsageError(
            "--transformers compares an MoE model in float32, with plain weights and no LoRA. Try --size=eighth alone."
        )
    if values.profile:
        user_path(values.profile).mkdir(parents=True, exist_ok=True)


def _run(values: flags.FlagValues, overrides: Overrides) -> None:
    if values.suite:
        _run_suite(values)
        return
    _check(values)
    with tempfile.TemporaryDirectory() as scratch:
        found = _measure(values, scratch)
    print(json.dumps(found) if values.json else _report(found))


def _measure(values: flags.FlagValues, scratch: str) -> dict[str, Any]:
    import jax
    import numpy as np

    from diffusiongemma_jax.lm import from_source, placed_model
    from diffusiongemma_jax.model.weights import bytes_per_device
    from diffusiongemma_jax.profiling.bench import measure, subject, timings

    on_cpu = jax.default_backend() == "cpu"
    size = values.size or ("eighth" if on_cpu else "26b")
    if values.transformers and not on_cpu:
        raise UsageError("--transformers compares on the CPU. Set JAX_PLATFORMS=cpu.")
    if on_cpu and size == "26b":
        raise UsageError("--size=26b needs an accelerator, and JAX sees none. Try --size=eighth, or `plan`.")
    source = _source(values, size, scratch)
    config = source.config if source else subject.config_of(size)
    mesh = generation_flags.mesh(values)
    shape = values.batch_size or 1, _prompt_tokens(values, config, on_cpu)
    quantize = values.quantize or (source.quantize if source else "none")
    prequantized = source.prequantized() if source else {}
    is_quantized = quantize != "none" or bool(prequantized)
    if prequantized and values.transformers:
        raise UsageError("--transformers compares plain weights, and this checkpoint is quantised.")
    if is_quantized and values.lora_rank == 0:
        raise UsageError("Quantised weights are frozen, so --lora_rank must be above 0.")
    model = placed_model(config, values.dtype, mesh)
    loaded = source and from_source(source, values.dtype, mesh, quantize)
    params = loaded.params if loaded else subject.random_params(model, quantize)
    prompts = np.random.default_rng(0).integers(0, config.vocab_size, shape).tolist()
    work = timings.Workload(model, params, prompts, values.steps or (3 if on_cpu else 24))
    rival = None
    if source and values.transformers and (origin := source.origin(True)):
        from diffusiongemma_jax.profiling.bench.rival import Rival

        rival = Rival(str(origin.folder), work)
    is_heavy = not rival and (is_quantized or bytes_per_device(params) > 2e9)
    lora = LoraSettings(8 * is_heavy if values.lora_rank is None else values.lora_rank, quantize=quantize)  # type: ignore[arg-type]
    clock = timings.Clock(values.repeats or 3)
    profile = values.profile and str(user_path(values.profile))
    found = measure.measure(work, clock, values.jobs, lora, source is None, rival, profile)
    held = "+".join(sorted({stored.codes for stored in prequantized.values()})) or quantize
    return {"model": values.checkpoint or f"{size}, random weights", "quantize": held, **found}


def _source(values: flags.FlagValues, size: str, scratch: str) -> "Source | None":
    from diffusiongemma_jax.checkpoints.hub.config import family_of
    from diffusiongemma_jax.checkpoints.sources import open_source
    from diffusiongemma_jax.profiling.bench.subject import hub_config

    if values.checkpoint:
        source = open_source(values.checkpoint, values.averaged, values.base)
        if source.is_lora and "train" in values.jobs:
            raise UsageError("The job train starts from a whole model. Give this run's base, or set --jobs.")
        origin = source.origin(False) if values.transformers and not source.is_run else None
        if values.transformers and not (origin and family_of(origin.config).denoises):
            raise UsageError("--transformers needs a Hugging Face folder of a DiffusionGemma model, or --size=eighth.")
        return source
    if not values.transformers:
        return None
    from diffusiongemma_jax.profiling.bench.rival import save_random

    save_random(hub_config(size), scratch)
    return open_source(scratch)


def _prompt_tokens(values: flags.FlagValues, config: "ModelConfig", on_cpu: bool) -> int:
    room = config.max_context - config.canvas_length
    usual = config.canvas_length if on_cpu else 4096
    tokens = values.prompt_tokens or min(usual, max(1, room))
    if tokens > room:
        raise UsageError(f"--prompt_tokens={tokens} and a canvas pass the context of {config.max_context}. Lower it.")
    return tokens


def _report(found: dict[str, Any]) -> str:
    def ms(value: float) -> str:
        return f"{value:10,.2f} ms"

    def routed(step: dict[str, Any]) -> str:
        touched = step["experts_touched"]
        return ms(step["step_ms"]) + (f", {touched:.0f} experts a layer" if touched else "")

    rows = {"denoising step": routed(found)}
    for part, taken in found.get("parts_ms", {}).items():
        rows[f"  {part}"] = ms(taken) if taken >= 0 else "unknown: timed apart, the parts take longer than the step"
    free = found.get("free_routing")
    if free:
        rows["with the router free"] = routed(free)
    limits = found.get("roofline")
    if limits:
        rates = f"{limits['flops_per_second'] / 1e9:,.0f} GFLOP/s and {limits['bytes_per_second'] / 1e9:,.0f} GB/s"
        rows["floor"] = f"{ms(limits['floor_ms'])}, {limits['share']:.0%} of a step, at the measured {rates}"
    theirs = found.get("transformers")
    if theirs:
        rows["in transformers"] = f"{ms(theirs['step_ms'])}, {theirs['speedup']:.1f} times as long"
    rows["prefill"] = ms(found["prefill_ms"])
    token = found.get("ar_token_ms")
    if token:
        rows["AR token"] = f"{ms(token)}, so diffusion wins above {found['step_ms'] / token:.1f} tokens per forward"
    train = found.get("train")
    if train:
        name = "LoRA step" if train["lora_rank"] else "SFT step"
        rows[name] = f"{ms(train['step_ms'])}, {train['tokens_per_second']:,.0f} tokens/s"
        if theirs:
            rows["in PyTorch"] = ms(theirs["train_step_ms"])
    peaks = {"peak memory": found["peak_bytes"], "with training": train and train["peak_bytes"]}
    rows |= {name: f"{peak / 1e9:10.2f} GB" for name, peak in peaks.items() if peak}
    rows["compilation"] = f"{sum(found['compile_seconds'].values()):10.1f} s"
    kind = found["dtype"] + ("" if found["quantize"] == "none" else f" and {found['quantize']}")
    heading = f"{found['model']}, in {kind}, on {found['devices']} × {found['device']}"
    shape = f"{found['batch_size']} × ({found['prompt_tokens']:,} tokens in, a canvas of {found['canvas_length']})"
    return "\n".join([heading, shape, "", *(f"{name:22}{text}" for name, text in rows.items())])


COMMAND = Command(
    summary="Measure speed.",
    examples=[
        "--size=eighth --transformers",
        "--suite=figures",
        "--checkpoint=runs/mine --batch_size=8 --profile=trace --json",
    ],
    define=_define,
    run=_run,
    required=[],
)
