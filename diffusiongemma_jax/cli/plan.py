"""`diffusiongemma plan`."""

import dataclasses
import functools
import json
import math
import os
from typing import TYPE_CHECKING, Any

from absl import flags

from diffusiongemma_jax.cli import generation_flags
from diffusiongemma_jax.cli.arguments import Command, Overrides, configured_settings, define_config
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import user_path
from diffusiongemma_jax.core.memory import USABLE
from diffusiongemma_jax.core.schema import check
from diffusiongemma_jax.core.settings import MeshSettings, Settings
from diffusiongemma_jax.profiling.hardware import KINDS, Hardware

if TYPE_CHECKING:
    from diffusiongemma_jax.profiling.jobs import Job

_SAMPLING = {"batch_size": 1, "prompt_tokens": 4096, "max_new_tokens": 1024}
_LEAST_ROOM = 1.15  # for a step, over the resident arrays


def _define(values: flags.FlagValues) -> None:
    define_config(values)
    text = f"KIND:COUNT, where the kind is {', '.join(KINDS)}. Choose a mesh with --config.mesh.AXIS, or let it."
    flags.DEFINE_string("hardware", None, text, flag_values=values)
    flags.DEFINE_enum("job", "train", ["train", "sample"], "What to compile (default train).", flag_values=values)
    for name, usual in _SAMPLING.items():
        flags.DEFINE_integer(name, None, f"For --job=sample (default {usual}).", flag_values=values)
    flags.DEFINE_string("dtype", None, "For --job=sample: bfloat16 (the default) or float32.", flag_values=values)
    generation_flags.define_quantize(values, "the config's lora.quantize. It is for --job=sample")
    text = "For --job=sample: with the config's LoRA adapters, as `sample` runs a LoRA run."
    flags.DEFINE_boolean("adapters", None, text, flag_values=values)
    text = "Images in each prompt (default 0, or 1 for SFT whose config names an image column or the vision encoder)."
    flags.DEFINE_integer("images", None, text, flag_values=values)
    text = "The experts that a step reads in each layer (default 84 for the released model's canvas, or all in reach)."
    flags.DEFINE_integer("experts_touched", None, text, flag_values=values)
    flags.DEFINE_string("hlo", None, "A folder in which to save each program's optimised HLO.", flag_values=values)


def _run(values: flags.FlagValues, overrides: Overrides) -> None:
    # Before JAX loads: no attached device is taken, and libtpu does not ask a cloud's metadata server where it is.
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
    settings = configured_settings(values, overrides)
    hardware = Hardware.parse(values.hardware)
    for name in (*_SAMPLING, "dtype", "quantize", "adapters"):
        if values.job == "train" and values[name].value is not None:
            raise UsageError(f"--{name} applies only to --job=sample. Training takes its sizes from the config.")
    if values.adapters and not settings.lora.rank:
        raise UsageError("--adapters needs a config with LoRA. Set --config.lora.rank.")
    if values.hlo:
        user_path(values.hlo).mkdir(parents=True, exist_ok=True)

    from diffusiongemma_jax.profiling.plan import make_plan

    flagged = any(key.partition(".")[0] == "mesh" for key, _ in overrides)
    has_mesh = flagged or (values.job == "train" and settings.mesh != MeshSettings())
    job = _job(values, settings, hardware, has_mesh)
    if values.experts_touched is not None:
        job = _touching(job, values.experts_touched)
    plan = make_plan(job, hardware.kind.device_bytes, hardware.kind.bandwidth)
    for name, program in plan.programs.items():
        if values.hlo and program.text:
            (user_path(values.hlo) / f"{name.replace(' ', '_')}.hlo").write_text(program.text)
    summary = plan.summary()
    prefix = "--config.mesh." if values.job == "train" else "--mesh."
    summary["flags"] = [f"{prefix}{axis}={size}" for axis, size in summary["mesh"].items()]
    quantize = values.quantize or settings.lora.quantize
    summary["advice"] = [] if plan.fits else _advice(summary, settings, hardware, job, quantize)
    print(json.dumps(summary) if values.json else _report(summary, hardware))


def _job(values: flags.FlagValues, settings: Settings, hardware: Hardware, has_mesh: bool) -> "Job":
    from diffusiongemma_jax.model.quantization import quantized_dimensions
    from diffusiongemma_jax.objectives.objective import build_objective
    from diffusiongemma_jax.parallel.mesh import Backend, Dimension
    from diffusiongemma_jax.profiling.jobs import sample_job, train_job
    from diffusiongemma_jax.profiling.plan import choose_mesh
    from diffusiongemma_jax.profiling.subject import Subject, trains_on_images
    from diffusiongemma_jax.training.experiment import microbatch

    images = values.images
    if images is None:
        images = int(values.job == "train" and trains_on_images(settings))
    subject = Subject.of(settings, check("--images", images, int, at_least=0))
    quantize = values.quantize or settings.lora.quantize
    if values.job == "train":
        build = functools.partial(train_job, subject, settings=settings)
        rows = microbatch(build_objective(settings), settings)
        last_resorts = ("tensor", "expert", "fsdp")  # The first two repeat a batch's work, or talk in every layer.
    else:
        count, prompt, reply = (
            check(f"--{name}", usual if values[name].value is None else values[name].value, int, at_least=1)
            for name, usual in _SAMPLING.items()
        )
        if prompt + reply > subject.config.max_context:
            raise UsageError(
                f"--prompt_tokens={prompt} and --max_new_tokens={reply} pass the model's context of "
                f"{subject.config.max_context}. Lower them."
            )
        subject = subject._replace(sampler=dataclasses.replace(subject.sampler, max_new_tokens=reply))
        form: Any = {"dtype": values.dtype or "auto", "quantize": quantize}
        form["lora"] = settings.lora if values.adapters else None
        build = functools.partial(sample_job, subject, rows=count, prompt_tokens=prompt, **form)
        rows = Dimension("batch", count, "--batch_size")
        last_resorts = ("fsdp", "expert", "tensor")
    devices = hardware.devices()
    if has_mesh:
        needed = math.prod(size for size in dataclasses.astuple(settings.mesh) if size > 0)
        if needed > len(devices):
            raise UsageError(f"The mesh needs {needed} devices, and --hardware has {len(devices)}.")
        return build(Backend.create(settings.mesh, devices))
    dimensions = [rows, *quantized_dimensions(subject.config, quantize)]
    return build(choose_mesh(build, devices, hardware.kind.device_bytes, dimensions, last_resorts))


def _touching(job: "Job", experts: int) -> "Job":
    config = job.model.config
    if not config.num_experts:
        raise UsageError("--experts_touched does not apply to a model without experts. Leave it out.")
    check("--experts_touched", experts, int, at_least=config.experts_per_token, at_most=config.num_experts)
    return job._replace(experts_touched=experts)


def _advice(summary: dict[str, Any], settings: Settings, hardware: Hardware, job: "Job", quantize: str) -> list[str]:
    """What would shrink the part that is too large."""
    parts = summary["parts"]
    mesh = summary["mesh"]
    lora = settings.lora
    resident = summary["bytes_per_device"] - parts["temporaries"] - parts["inputs and outputs"]
    usable = USABLE * summary["device_bytes"]
    shards = math.prod(mesh.values()) // mesh["data"]
    wanted = max(hardware.count + 1, _LEAST_ROOM * resident * shards / usable)
    more = next((count for count in hardware.kind.counts if count >= wanted and count.bit_count() == 1), None)
    is_training = "trained weights" in parts
    in_the_step = is_training and _LEAST_ROOM * resident <= usable
    smaller = {"none": "int8, or int4", "int8": "int4"}.get(quantize, "")
    options = {
        "Shard the weights over more devices: move mesh.data's to mesh.fsdp or mesh.tensor.": mesh["data"] > 1,
        "Set train.remat=True.": in_the_step and not settings.train.remat,
        "Raise train.microbatches, or lower train.batch_size.": in_the_step,
        **dict.fromkeys(job.advice, in_the_step or "reference" in parts),
        "Train adapters, with lora.rank=16, or use optimizer.name=adafactor.": is_training and not lora.rank,
        f"Quantise the base: lora.quantize={smaller}.": is_training and lora.rank and smaller,
        f"Quantise the weights: --quantize={smaller}.": not is_training and parts["weights"] > usable / 2 and smaller,
        "Lower --batch_size or --prompt_tokens.": not is_training and parts["weights"] < usable,
        f"Try --hardware={hardware.name}:{more}.": more is not None,
    }
    return [advice for advice, applies in options.items() if applies]


def _report(summary: dict[str, Any], hardware: Hardware) -> str:
    lines = [f"{summary['job']}, on {hardware.count} × {hardware.name}", f"mesh: {' '.join(summary['flags'])}", ""]
    sizes = summary["parts"] | {"in all": summary["bytes_per_device"], "usable": USABLE * summary["device_bytes"]}
    lines += ["Memory on each device", *(f"  {part:20}{size / 1e9:8.2f} GB" for part, size in sizes.items()), ""]
    if not summary["programs"]:
        lines.append("Nothing was compiled, as these alone are too large.")
    for name, program in summary["programs"].items():
        lines.append(f"{name}: {program['temp_bytes'] / 1e9:.2f} GB of temporaries")
        if program["unknown_loops"] is not None:
            lines.append(f"  loops of unknown length: {program['unknown_loops']}")
        lines += [
            f"  {one['count']} × {kind}, of up to {one['largest_bytes'] / 1e6:,.1f} MB"
            for kind, one in program["collectives"].items()
        ]
    if summary["flops_per_step"]:
        lines.append(f"About {summary['flops_per_step']:.2e} FLOPs a step, over all devices.")
    lines.append("")
    if summary["launches"] is not None:
        lines += [*_step_report(summary), ""]
    return "\n".join([*lines, "It fits." if summary["fits"] else "It does not fit.", *summary["advice"]])


def _step_report(summary: dict[str, Any]) -> list[str]:
    lines = [
        "A step on each device, counted in the compiled program and not timed",
        f"  {'waits on the host':20}{summary['host_syncs']:8,}",
        f"  {'launches':20}{summary['launches']:8,}",
        f"  {'bytes moved':20}{summary['bytes_moved'] / 1e9:8.2f} GB",
        f"  {'floor':20}{summary['floor_ms']:8.2f} ms, at {summary['bandwidth'] / 1e12:.2f} TB/s",
    ]
    if summary["experts_touched"]:
        lines.append(
            f"The experts' kernels read {summary['experts_touched']} experts a layer. "
            "Their padded rows count whole, which is an upper bound."
        )
    if loops := summary["unknown_loops_in_step"]:
        lines.append(f"Loops of unknown length in the step: {loops}. Each counts as one turn, so a step costs more.")
    return lines


COMMAND = Command(
    summary="Compile for hardware that is not attached, and say whether the job fits and what a step costs.",
    examples=[
        "--config=gemma4_26b_sft --hardware=h100:8",
        "--config=diffusiongemma_26b_sdrl --hardware=v6e:4 --job=sample --batch_size=8",
    ],
    define=_define,
    run=_run,
    required=["config", "hardware"],
)
