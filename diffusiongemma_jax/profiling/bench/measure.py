"""One run of `bench`, from its options to its figures."""

import dataclasses
import logging
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from diffusiongemma_jax.checkpoints.hub.released import USUAL_EXPERTS
from diffusiongemma_jax.core.settings import LoraSettings
from diffusiongemma_jax.model.quantization import formats_of
from diffusiongemma_jax.model.weights import bytes_per_device
from diffusiongemma_jax.parallel.capacity import peak_bytes
from diffusiongemma_jax.profiling.bench.subject import with_experts
from diffusiongemma_jax.profiling.bench.timings import Clock, Training, Workload, roofline

log = logging.getLogger(__name__)


def measure(
    work: Workload,
    clock: Clock,
    jobs: Collection[str],
    lora: LoraSettings,
    is_random: bool,
    rival: Any,
    profile: str | None,
) -> dict[str, Any]:
    """The step and prefill are always timed. A rival's turn follows each of ours, so that drift meets both."""
    model = work.model
    rows = len(work.prompts)
    prompt_tokens = len(work.prompts[0])
    mesh: Any = model.backend.mesh
    device = mesh.devices.flat[0]
    found: dict[str, Any] = {}
    if is_random and model.config.num_experts > USUAL_EXPERTS and not rival:
        log.info("Timing a step with the router free…")
        found["free_routing"] = {"step_ms": work.step_ms(clock), "experts_touched": work.experts_touched()}
        work = dataclasses.replace(work, params=with_experts(work.params, USUAL_EXPERTS))
    log.info("Timing prefill and a step…")
    found |= {"prefill_ms": clock.milliseconds("prefill", work.prefill, work.start), "step_ms": work.step_ms(clock)}
    log.info(f"A step takes {found['step_ms']:,.2f} ms.")
    if rival:
        log.info("Timing a step in transformers…")
        theirs = {"step_ms": rival.step_ms(clock), "largest_logit_difference": rival.logit_difference()}
        found["transformers"] = theirs | {"speedup": theirs["step_ms"] / found["step_ms"]}
    if "parts" in jobs:
        log.info("Timing its parts…")
        parts = work.parts_ms(clock)
        found["parts_ms"] = parts | {"rest": found["step_ms"] - sum(parts.values())}
    if "ar" in jobs:
        log.info("Timing AR mode…")
        found["ar_token_ms"] = work.ar_token_ms(clock)
    found |= {"experts_touched": work.experts_touched(), "peak_bytes": None if rival else peak_bytes(device)}
    if "roofline" in jobs:
        flops, read = work.cost()
        flop_rate, byte_rate = roofline(model)
        floor = 1e3 * max(flops / mesh.size / flop_rate, read / byte_rate)
        found["roofline"] = {"step_flops": flops, "step_bytes": read, "floor_ms": floor}
        found["roofline"] |= {"flops_per_second": flop_rate, "bytes_per_second": byte_rate}
        found["roofline"]["share"] = floor / found["step_ms"]
    if profile:
        work.save_profile(profile)
    training = Training(model, lora, rows, formats_of(work.params))
    if "train" in jobs and (train := _train(training, work, clock)):
        found["train"] = train | {"peak_bytes": None if rival else peak_bytes(device)}
        if rival:
            log.info("Timing it in PyTorch…")
            found["transformers"] |= {"loss_difference": rival.loss_difference(training.batch)}
            found["transformers"] |= {"train_step_ms": rival.train_step_ms(clock, training.batch)}
    setup = {"device": device.device_kind, "devices": mesh.size, "jax": jax.__version__}
    setup |= {"dtype": jnp.dtype(model.dtype).name, "weight_bytes": bytes_per_device(work.params)}
    setup |= {"batch_size": rows, "prompt_tokens": prompt_tokens, "canvas_length": model.config.canvas_length}
    return setup | found | {"compile_seconds": clock.compile_seconds}


def _train(training: Training, work: Workload, clock: Clock) -> dict[str, Any] | None:
    log.info("Timing a step of SFT…")
    try:
        taken = training.step_ms(clock, work.params)
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        log.warning("Training does not fit, and is left out. Try --lora_rank=8, or a smaller --batch_size.")
        return None
    rate = 1e3 * training.batch.tokens.size / taken
    return {"step_ms": taken, "tokens_per_second": rate, "lora_rank": training.lora.rank}
