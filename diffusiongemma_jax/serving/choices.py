"""One choice of a response, whole or as the pieces of a stream. A whole one is a stream of a single piece."""

import abc
import json
from typing import Any

from diffusiongemma_jax.sampling.generation import Snapshot
from diffusiongemma_jax.sampling.outputs import Chunk, Output
from diffusiongemma_jax.sampling.streaming import Stream
from diffusiongemma_jax.sampling.vocabulary import Vocabulary
from diffusiongemma_jax.serving import log_probs
from diffusiongemma_jax.serving.bodies import ChatBody, CompletionBody
from diffusiongemma_jax.serving.jobs import Job
from diffusiongemma_jax.serving.log_probs import Scored


class Choice(abc.ABC):
    """Remembers what has been sent of a job's reply."""

    def __init__(self, job: Job, alternatives: int | None, vocab_size: int) -> None:
        self.job = job
        self.tokens = 0  # sent so far
        self._alternatives = alternatives
        if alternatives is not None:
            self._bytes_of = Vocabulary.of(job.tokenizer, job.sampler.final_tokens, vocab_size).bytes_of
        self._stream = Stream()
        self._scored = 0
        self._is_first = True

    def piece(self, snapshot: Snapshot) -> dict[str, Any]:
        """What the reply has gained since the last call."""
        chunk = self._stream.gained(snapshot)
        piece = {"index": self.job.index, "finish_reason": None, "logprobs": None, **self._content(chunk)}
        # Alternatives are known only at the end, so the log-probabilities wait for them.
        if self._alternatives is not None and (snapshot.is_done or not self.job.scores_reply):
            scored = log_probs.scored_reply(self.job, snapshot.so_far, self._alternatives)
            piece["logprobs"] = self._log_probs(scored[self._scored :])
            self._scored = len(scored)
        if chunk.output:
            piece |= _ending(chunk.output)
        self.tokens = len(snapshot.so_far.tokens)
        self._is_first = False
        return piece

    @abc.abstractmethod
    def _content(self, chunk: Chunk) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _log_probs(self, scored: list[Scored]) -> dict[str, Any]: ...


class ChatChoice(Choice):
    def __init__(self, job: Job, body: ChatBody, vocab_size: int) -> None:
        super().__init__(job, body.top_logprobs if body.logprobs else None, vocab_size)
        self._streams = body.stream

    def _content(self, chunk: Chunk) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant"} if self._is_first else {}
        calls = chunk.output.tool_calls if chunk.output else []
        message["content"] = None if calls and not chunk.text else chunk.text
        if chunk.thought:
            message["reasoning_content"] = chunk.thought
        if calls:
            message["tool_calls"] = [self._call(index, call) for index, call in enumerate(calls)]
        return {"delta" if self._streams else "message": message}

    def _call(self, index: int, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        return call | {"function": function} | ({"index": index} if self._streams else {})

    def _log_probs(self, scored: list[Scored]) -> dict[str, Any]:
        return log_probs.for_chat(scored, self._bytes_of)


class CompletionChoice(Choice):
    def __init__(self, job: Job, body: CompletionBody, vocab_size: int) -> None:
        super().__init__(job, body.logprobs, vocab_size)
        self._echoed = body.prompts[job.index // body.n] if body.echo else ""
        self._offset = 0

    def _content(self, chunk: Chunk) -> dict[str, Any]:
        echoed = self._echoed if self._is_first else ""
        text = (echoed if isinstance(echoed, str) else self.job.tokenizer.spell(echoed)) + chunk.text
        return {"text": text} | ({"reasoning_content": chunk.thought} if chunk.thought else {})

    def _log_probs(self, scored: list[Scored]) -> dict[str, Any]:
        if self.job.scores_prompt and not self._scored:
            scored = log_probs.scored_prompt(self.job, self._alternatives or 0) + scored
        listed = log_probs.for_completion(scored, self._bytes_of, self._offset)
        self._offset += sum(map(len, listed["tokens"]))
        return listed


def _ending(reply: Output) -> dict[str, Any]:
    has_called = reply.tool_calls and reply.finish_reason == "stop"
    reason = "tool_calls" if has_called else reply.finish_reason
    return {"finish_reason": reason, "token_ids": reply.tokens, "forwards": reply.forwards, "steps": reply.steps}
