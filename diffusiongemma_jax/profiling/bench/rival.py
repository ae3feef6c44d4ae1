"""The same work in `transformers` and PyTorch. It needs the `oracle` extra."""

import itertools
import statistics
import time
from typing import Any

import jax
import numpy as np
import torch
import transformers

from diffusiongemma_jax.data.batches import Batch
from diffusiongemma_jax.diffusion.keys import fold
from diffusiongemma_jax.objectives import Sft
from diffusiongemma_jax.profiling.bench.timings import Clock, Workload

# Their model insists on a vision tower, which no step runs.
_UNUSED_VISION = {"model_type": "gemma4_vision", "num_hidden_layers": 1, "position_embedding_size": 4}
_GPU_STEPS = 12


def _config(config: dict[str, Any]) -> Any:
    return transformers.DiffusionGemmaConfig(text_config=config["text_config"], vision_config=dict(_UNUSED_VISION))


def save_random(config: dict[str, Any], folder: str) -> None:
    torch.manual_seed(0)
    transformers.DiffusionGemmaForBlockDiffusion(_config(config)).save_pretrained(folder)


def time_random(config: dict[str, Any], prompts: list[list[int]], on_cpu: bool) -> dict[str, Any]:
    """A step of its default `generate`, on random weights of its own, which are made on the device."""
    dtype = torch.float32 if on_cpu else torch.bfloat16
    torch.manual_seed(0)
    with torch.device("cpu" if on_cpu else "cuda"):
        model = transformers.DiffusionGemmaForBlockDiffusion._from_config(_config(config), dtype=dtype).eval()
    taken = _step_ms(model, torch.tensor(prompts, device=model.device), 3 if on_cpu else _GPU_STEPS)
    return {"step_ms": taken, "dtype": str(dtype), "transformers": transformers.__version__, "torch": torch.__version__}


def _step_ms(model: Any, prompts: Any, steps: int) -> float:
    """The median. The first step is left out, as prefill is part of it."""
    streamer = _StepTimes()
    rules = {"max_denoising_steps": steps + 1, "confidence_threshold": 1e-30}
    model.generate(prompts, streamer=streamer, max_new_tokens=model.config.canvas_length, **rules)
    return 1e3 * statistics.median(after - before for before, after in itertools.pairwise(streamer.times))


class _StepTimes:
    """A streamer, which `transformers` calls after each denoising step."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put_draft(self, value: Any) -> None:
        value.cpu()  # Waits for a GPU.
        self.times.append(time.perf_counter())

    def put(self, value: Any) -> None:
        pass

    def end(self) -> None:
        pass


class Rival:
    def __init__(self, folder: str, work: Workload) -> None:
        self._model = transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(folder, dtype=torch.float32)
        self._work = work
        self._prompts = torch.tensor(work.prompts)

    def step_ms(self, clock: Clock) -> float:
        return _step_ms(self._model, self._prompts, clock.repeats)

    @torch.no_grad()
    def logit_difference(self) -> float:
        """The largest, in the first row's first step."""
        work = self._work
        block, output = self._work.first_pass
        theirs = self._model(self._prompts[:1], decoder_input_ids=_tensor(block.tokens[:1])).logits[0].numpy()
        return float(np.abs(work.model.logits(work.params, output.hidden[0]) - theirs).max())

    def loss_difference(self, batch: Batch) -> float:
        work = self._work
        objective = Sft(self_conditioning_rate=1.0)
        key = jax.random.key(0)
        ours = jax.jit(objective.loss, static_argnums=1)(work.params, work.model, batch, objective.totals(batch), key)
        with torch.no_grad():
            return abs(self._loss(batch).item() - float(ours[0]))

    def train_step_ms(self, clock: Clock, batch: Batch) -> float:
        """It changes the weights, so it comes last."""
        optimizer = torch.optim.AdamW(self._model.parameters(), 1e-5, fused=True)

        def update(_: Any) -> None:
            optimizer.zero_grad()
            self._loss(batch).backward()
            optimizer.step()

        return Clock(clock.repeats).milliseconds("", update)

    def _loss(self, batch: Batch) -> Any:
        """`Sft`'s: the encoder's next-token loss, and the decoder's after a first pass for self-conditioning."""
        model = self._model
        config = self._work.model.config
        rows = len(batch.index)
        keys = jax.vmap(lambda index: fold(jax.random.key(0), index))(batch.index)
        noisy = _tensor(Sft().noisy_canvases(batch, keys, jax.numpy.asarray(rows), config.vocab_size))
        clean = _tensor(batch.canvases[:, 0])
        prompts = model.model.encoder(_tensor(batch.tokens[:, : -config.canvas_length]), use_cache=True)
        with torch.no_grad():
            first = model(cache=prompts.cache, decoder_input_ids=noisy).logits
        decoded = model(cache=prompts.cache, decoder_input_ids=noisy, self_conditioning_logits=first).logits
        replies = model.model.encoder(clean[:, :-1], cache=prompts.cache, use_cache=True)
        hidden = torch.cat([prompts.last_hidden_state[:, -1:], replies.last_hidden_state], 1)
        encoded = config.softcap * torch.tanh(model.lm_head(hidden) / config.softcap)
        return sum(torch.nn.functional.cross_entropy(one.flatten(0, 1), clean.ravel()) for one in (decoded, encoded))


def _tensor(tokens: Any) -> Any:
    return torch.tensor(np.asarray(tokens), dtype=torch.long)
