"""Our models in EleutherAI's `lm-eval`, under the name `diffusiongemma`. It needs the `lm-eval` extra.

python -m diffusiongemma_jax.evaluation.harness --model diffusiongemma --model_args checkpoint=SRC --tasks TASKS
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.registry import run_user_file
from diffusiongemma_jax.core.schema import check
from diffusiongemma_jax.data.batches import Example
from diffusiongemma_jax.evaluation.likelihood import likelihoods
from diffusiongemma_jax.hub.prompts import with_thinking
from diffusiongemma_jax.lm import load, sampler_settings

_MESSAGES = "\0messages:"  # lm-eval passes prompts as text, and a conversation must reach our own template whole.


@register_model("diffusiongemma")
class DiffusionGemma(LM):
    """`likelihood` is `ar`, which is exact, or `bound`, from `draws` noise levels. Other options are the sampler's."""

    def __init__(
        self,
        checkpoint: str,
        dtype: str = "auto",
        likelihood: str = "ar",
        draws: int = 16,
        seed: int = 0,
        batch_size: int | str | None = None,
        plugin: str = "",
        device: str | None = None,  # lm-eval always passes these two.
        max_batch_size: int | None = None,
        quantize: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if likelihood not in ("ar", "bound"):
            raise UsageError(f"likelihood must be ar or bound, not {likelihood!r}.")
        if plugin:
            run_user_file(plugin)
        self.lm, self._name, self._seed = load(checkpoint, dtype, quantize=quantize), str(checkpoint), seed
        self._settings = sampler_settings(self.lm.sampler_defaults, options)
        # The prompts reach `generate` as ids, with the template and its switch already applied.
        self._options = {name: value for name, value in options.items() if name != "think"}
        self._draws = check("draws", draws, int, at_least=1) * (likelihood == "bound")
        self._batch_size = int(batch_size) if str(batch_size).isdecimal() else 8  # type: ignore[arg-type]
        if self.lm.tokenizer is None:
            raise UsageError(f"{checkpoint} has no tokenizer, and lm-eval's tasks are text.")
        self._chat = with_thinking(self.lm.tokenizer, self._settings.think) or self.lm.tokenizer
        self._plain, self._needs_chat = self.lm.tokenizer.for_plain_text(True), options.get("think") is not None

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if not add_generation_prompt:
            raise UsageError("Tasks that start the assistant's turn (gen_prefix) are not supported with a template.")
        return _MESSAGES + json.dumps(chat_history)

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return self._score([self._pair(*request.args) for request in requests])

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """Each token once, in windows of half the context, at most 1,024 tokens, after as many before them."""
        width, totals = min(1024, self.lm.config.max_context // 2), []
        for request in requests:
            opening = self._ids("")
            tokens = opening + self._plain.document(request.args[0]).tolist()
            starts = range(len(opening), len(tokens), width)
            windows = [Example(tokens[max(0, at - width) : at], tokens[at : at + width]) for at in starts]
            totals.append(sum((score for score, _ in self._score(windows)), 0.0))
        return totals

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        groups, texts = defaultdict(list), {}
        for index, request in enumerate(requests):
            groups[json.dumps(self._options_for(request.args[1]))].append(index)
        for options, indices in groups.items():
            prompts = [self._ids(requests[index].args[0]) for index in indices]
            outputs = self.lm.generate(prompts, seed=self._seed, batch_size=self._batch_size, **json.loads(options))
            for index, output in zip(indices, outputs, strict=True):
                stops = requests[index].args[1].get("until") or []
                ends = [output.text.find(stop) for stop in ([stops] if isinstance(stops, str) else stops) if stop]
                texts[index] = output.text[: min((end for end in ends if end >= 0), default=None)]
        return [texts[index] for index in range(len(requests))]

    def _options_for(self, asked: dict[str, Any]) -> dict[str, Any]:
        """The task's length, and in AR and hybrid modes its temperature. `--model_args` overrules both."""
        options = {"max_new_tokens": asked.get("max_gen_toks", asked.get("max_new_tokens"))}
        if self._settings.mode != "diffusion" and ("do_sample" in asked or "temperature" in asked):
            options["temperature"] = asked.get("temperature", 1.0) if asked.get("do_sample", True) else 0.0
        return options | self._options

    def _ids(self, context: str) -> list[int]:
        if context.startswith(_MESSAGES):
            return self._chat.prompt(json.loads(context.removeprefix(_MESSAGES)))
        if context and self._needs_chat:
            raise UsageError("think applies only through the chat template. Add --apply_chat_template.")
        return self._plain.prompt(context) or list(self.lm.stop_tokens[:1])

    def _pair(self, context: str, continuation: str) -> Example:
        if context.startswith(_MESSAGES) or not context.strip():
            return Example(self._ids(context), self._plain.document(continuation).tolist())
        # Tokenised together, as in lm-eval's own models: a space belongs to the word after it.
        whole = self._ids(context + continuation)
        cut = min(len(self._ids(context.rstrip())), len(whole) - bool(continuation))
        return Example(whole[:cut], whole[cut:])

    def _score(self, examples: list[Example]) -> list[tuple[float, bool]]:
        scores = [(0.0, True)] * len(examples)
        if filled := [index for index, example in enumerate(examples) if len(example.reply)]:
            found = likelihoods(self.lm, [examples[i] for i in filled], self._draws, self._seed, self._batch_size)
            for index, nats, greedy in zip(
                filled, found.bound if self._draws else found.exact, found.is_greedy, strict=True
            ):
                scores[index] = -float(nats), bool(greedy)
        return scores


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
