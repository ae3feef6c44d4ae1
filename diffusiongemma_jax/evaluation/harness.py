"""Our models in EleutherAI's `lm-eval`, under the name `diffusiongemma`. It needs the `lm-eval` extra.

python -m diffusiongemma_jax.evaluation.harness --model diffusiongemma --model_args checkpoint=SRC --tasks TASKS
"""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import lm_eval.models  # noqa: F401 (lm-eval lists its own models only if none has been registered)
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.registry import run_user_file
from diffusiongemma_jax.core.schema import check
from diffusiongemma_jax.data.batches import Example
from diffusiongemma_jax.evaluation.likelihood import likelihoods
from diffusiongemma_jax.lm import load
from diffusiongemma_jax.sampling.outputs import Output
from diffusiongemma_jax.text.messages import Messages
from diffusiongemma_jax.text.prompts import with_thinking

_MESSAGES = "\0messages:"  # lm-eval passes prompts as text, and a conversation must reach our own template whole.
_LENGTH_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")  # in lm-eval's order
_FILTERS = ("top_k", "top_p")
_APPLIED_KEYS = {*_LENGTH_KEYS, *_FILTERS, "until", "do_sample", "temperature"}

log = logging.getLogger(__name__)


@register_model("diffusiongemma")
class DiffusionGemma(LM):
    """`likelihood` is `ar`, which is exact, or `bound`, the ELBO from `draws` noise levels.

    `max_length` shortens the model's context, as in lm-eval's own models. Other options are the sampler's.
    """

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
        max_length: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if likelihood not in ("ar", "bound"):
            raise UsageError(f"likelihood must be ar or bound, not {likelihood!r}.")
        if plugin:
            run_user_file(plugin)
        self.lm = load(checkpoint, dtype, quantize=quantize)
        self._name = str(checkpoint)
        self._seed = seed
        self._settings, self._sampler = self.lm._info.choose_sampler(options)
        # The prompts reach `generate` as ids, with the template and its switches already applied.
        self._options = {name: value for name, value in options.items() if name not in ("think", "special_tokens")}
        self._draws = check("draws", draws, int, at_least=1) * (likelihood == "bound")
        self._batch_size = int(batch_size) if str(batch_size).isdecimal() else 8  # type: ignore[arg-type]
        if self.lm.tokenizer is None:
            raise UsageError(f"{checkpoint} has no tokenizer, and lm-eval's tasks are text.")
        tokenizer = self.lm.tokenizer.with_special_tokens(self._settings.special_tokens)
        self._chat = with_thinking(tokenizer, self._settings.think) or tokenizer
        self._plain = tokenizer.for_plain_text(True)
        self._think = options.get("think")
        context = self.lm.config.max_context
        self.max_length = (
            context if max_length is None else check("max_length", max_length, int, at_least=2, at_most=context)
        )

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without `add_generation_prompt`, the last message is a task's `gen_prefix`, which the model continues."""
        if add_generation_prompt:
            return _MESSAGES + json.dumps({"messages": chat_history, "start": None})
        if self._think:
            raise UsageError("This task's gen_prefix starts the answer, and leaves no room for a thought. Drop think.")
        return _MESSAGES + json.dumps({"messages": chat_history[:-1], "start": chat_history[-1]["content"]})

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        pairs = [self._pair(*request.args) for request in requests]
        rooms = [self._scored_length - len(pair.reply) for pair in pairs]
        if min(rooms, default=1) < 1:
            longest = self._scored_length - min(rooms)
            raise UsageError(f"A continuation of {longest} tokens does not fit in a context of {self.max_length}.")
        prompts = _cut_from_left([list(pair.prompt) for pair in pairs], rooms)
        return self._score([Example(prompt, pair.reply) for prompt, pair in zip(prompts, pairs, strict=True)])

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """Each token once, in the windows that lm-eval's own models use."""
        (first,) = self._ids("")
        totals = []
        for request in requests:
            tokens = self._plain.document(request.args[0]).tolist()
            windows = get_rolling_token_windows(tokens, first, self._scored_length - 1, context_len=1)
            scores = self._score([Example(*make_disjoint_window(window)) for window in windows])
            totals.append(sum((score for score, _ in scores), 0.0))
        return totals

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        unapplied = {key for request in requests for key in request.args[1]} - _APPLIED_KEYS
        if unapplied:
            log.warning(f"These generation_kwargs of the task are not applied: {', '.join(sorted(unapplied))}.")
        groups = defaultdict(list)
        for index, request in enumerate(requests):
            groups[json.dumps(self._options_for(request.args[1]))].append(index)
        texts = {}
        for key, indices in groups.items():
            options = json.loads(key)
            room = self.max_length - options["max_new_tokens"]
            if room < 1:
                raise UsageError(
                    f"Replies of {options['max_new_tokens']} tokens leave no room for a prompt in a context of "
                    f"{self.max_length}. Put a lower max_new_tokens in --model_args."
                )
            prompts = _cut_from_left([self._ids(requests[index].args[0]) for index in indices], [room] * len(indices))
            outputs = self.lm.generate(prompts, seed=self._seed, batch_size=self._batch_size, **options)
            for index, prompt, output in zip(indices, prompts, outputs, strict=True):
                texts[index] = self._text_until(requests[index].args[1].get("until") or [], prompt, output)
        return [texts[index] for index in range(len(requests))]

    @property
    def _scored_length(self) -> int:
        """AR mode predicts a text's last token without reading it."""
        return self.max_length + (not self._draws)

    def _text_until(self, until: str | list[str], prompt: list[int], output: Output) -> str:
        """The answer up to the first of `until`, which may spell special tokens. `output.text` shows none."""
        stopped = output.finish_reason == "stop"
        tokens = output.tokens[:-1] if stopped else output.tokens
        _, answer = self._chat.split(tokens, not stopped, prompt, spelt=True)
        ends = [answer.find(stop) for stop in ([until] if isinstance(until, str) else until) if stop and stop in answer]
        if not ends:
            return output.text
        answer = answer[: min(ends)]
        for token in sorted(set(tokens)):
            spelling = self._chat.spell([token])
            if self._chat.first_special(spelling):
                answer = answer.replace(spelling, self._chat.decode([token]))
        return answer

    def _options_for(self, asked: dict[str, Any]) -> dict[str, Any]:
        """The task's length, and how it samples where that applies. `--model_args` overrules both."""
        lengths = [asked[key] for key in _LENGTH_KEYS if asked.get(key) is not None]
        usual = self._settings.max_new_tokens
        if usual >= self.max_length:
            usual = self.max_length // 2
        options: dict[str, Any] = {"max_new_tokens": int(lengths[0]) if lengths else usual}
        has_temperature = "temperature" in self._sampler.options
        if has_temperature and ("do_sample" in asked or "temperature" in asked):
            options["temperature"] = asked.get("temperature", 1.0) if asked.get("do_sample", True) else 0.0
        options |= {name: value for name, value in self._options.items() if value is not None}
        if has_temperature and options.get("temperature", self._settings.temperature):
            options = {key: asked[key] for key in _FILTERS if (asked.get(key) or 0) > 0} | options
        return options

    def _ids(self, context: str) -> list[int]:
        if context.startswith(_MESSAGES):
            messages, start = _conversation(context)
            return self._chat.prompt(messages) if start is None else self._chat.begun(messages, start)
        if context and self._think is not None:
            raise UsageError("think applies only through the chat template. Add --apply_chat_template.")
        return self._plain.prompt(context) or list(self.lm.stop_tokens[:1])

    def _pair(self, context: str, continuation: str) -> Example:
        if context.startswith(_MESSAGES):
            return self._chat_pair(*_conversation(context), continuation)
        if not context.strip():
            return Example(self._ids(context), self._plain.document(continuation).tolist())
        # Tokenised together, as in lm-eval's own models: a space belongs to the word after it.
        whole = self._ids(context + continuation)
        cut = min(len(self._ids(context.rstrip())), len(whole) - bool(continuation))
        return Example(whole[:cut], whole[cut:])

    def _chat_pair(self, messages: Messages, prefix: str | None, continuation: str) -> Example:
        """Scored from where the answer starts, which for a model that thinks is after an empty thought."""
        prefix = prefix or ""
        start = prefix.rstrip()
        continuation = prefix[len(start) :] + continuation
        before = self._chat.begun(messages, start)
        whole = self._chat.begun(messages, start, continuation)
        if whole[: len(before)] == before:
            return Example(before, whole[len(before) :])
        return Example(before, self._plain.document(continuation).tolist())  # Together, one token would span both.

    def _score(self, examples: list[Example]) -> list[tuple[float, bool]]:
        scores = [(0.0, True)] * len(examples)
        filled = [index for index, example in enumerate(examples) if len(example.reply)]
        if filled:
            found = likelihoods(self.lm, [examples[i] for i in filled], self._draws, self._seed, self._batch_size)
            losses = found.bound if self._draws else found.exact
            for index, nats, greedy in zip(filled, losses, found.is_greedy, strict=True):
                scores[index] = -float(nats), bool(greedy)
        return scores


def _conversation(context: str) -> tuple[Messages, str | None]:
    """The messages that `apply_chat_template` was given, and the start of the answer if there is one."""
    given = json.loads(context.removeprefix(_MESSAGES))
    return given["messages"], given["start"]


def _cut_from_left(prompts: list[list[int]], rooms: list[int]) -> list[list[int]]:
    """Each prompt's last tokens, as many as it has room for."""
    lost = [len(prompt) - room for prompt, room in zip(prompts, rooms, strict=True) if len(prompt) > room]
    if lost:
        log.warning(
            f"{len(lost)} of {len(prompts)} contexts do not fit, and are cut from the left by up to {max(lost)} tokens."
        )
    return [prompt[-room:] for prompt, room in zip(prompts, rooms, strict=True)]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
