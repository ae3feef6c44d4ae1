"""The official `openai` client against a real server, whose replies must be those of `generate`."""

import base64
import contextlib
import dataclasses
import http.client
import io
import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import flax.struct
import jax.numpy as jnp
import numpy as np
import openai
import pydantic
import pytest
from PIL import Image
from scipy.special import log_softmax

import diffusiongemma_jax as dg
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.model import Transformer, VisionConfig
from diffusiongemma_jax.sampling import Sampler
from diffusiongemma_jax.text.hub_tokenizer import HubTokenizer
from tests.sampling.test_constraints import PLAIN
from tests.serving.support import serving
from tests.support import backend, random_params
from tests.text.test_tools import GEMMA, STOPS, call, tool
from tests.tiny_checkpoints import SPECIALS, published_template, write_tokenizer

MARKS = [*SPECIALS[:3], *GEMMA, "<|image|>", "<|image>", "<image|>"]
CONFIG = dataclasses.replace(PLAIN, vocab_size=len(MARKS) + 256, max_context=256, tie_embeddings=False)
SPEECH = "Qué? QQ: and so on"
HI = [{"role": "user", "content": "Hi"}]
AR = {"mode": "ar", "temperature": 1.0}


@dg.register("sampler", "recite")
class Recite(Sampler):
    """Says what a trained model would."""

    tokens: tuple[int, ...] = flax.struct.field(pytree_node=False, default=())

    def step(self, model, params, state):
        return state.append(jnp.array(self.tokens)[state.reply_length, None], ~state.done, self.stop_tokens)


@dg.register("sampler", "stall")
class Stall(Sampler):
    """Holds its slot until its client leaves."""

    def step(self, model, params, state):
        return state.replace(length=state.length + jnp.where(state.reply_length == 0, 1, -1) * ~state.done)


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder, template=published_template("diffusion_gemma"), specials=MARKS)
    marks = {f"{name}_token": len(MARKS) - place for name, place in (("image", 3), ("begin", 2), ("end", 1))}
    vision = VisionConfig(width=8, num_layers=1, head_dim=4, mlp_width=8, patch_size=2, max_tokens=4, **marks)
    model = Transformer(CONFIG, backend(), vision=vision)
    defaults = SamplerSettings(max_new_tokens=16, max_steps=3)
    params = random_params(model)
    # A stream cannot take back the text before a thought's end that had no start, so that token is made rare.
    params["head"] = params["head"].at[MARKS.index("<channel|>")].set(0)
    return dg.LanguageModel(model, params, HubTokenizer(folder, STOPS), STOPS, defaults)


@pytest.fixture(scope="module")
def client(lm):
    with serving(lm, "secret", batch_size=2, max_requests=12, max_request_bytes=50_000) as url:
        yield openai.OpenAI(base_url=url, api_key="secret", max_retries=0)


def chat(client, messages=HI, **keys):
    return client.chat.completions.create(model="tiny", messages=messages, **keys)


def streamed(client, messages=HI, **keys):
    """The whole reply, as the client's own helper puts it together."""
    with client.chat.completions.stream(model="tiny", messages=messages, **keys) as stream:
        ends = [one for event in stream if event.type == "chunk" for one in event.chunk.choices if one.finish_reason]
        whole = stream.current_completion_snapshot
    for end in ends:  # It knows nothing of our own keys.
        whole.choices[end.index].token_ids = end.token_ids
    return whole


def reciting(lm, text):
    return {"mode": "recite", "mode_args": {"tokens": lm.tokenizer.document(text).tolist()}}


def said(choice):
    return choice.message.content, getattr(choice.message, "reasoning_content", ""), choice.token_ids


def expected(output):
    return output.text, output.thought, output.tokens


def send(client, body, path="/v1/chat/completions", **headers):
    """A request as no client library would write it. The response is left unread."""
    connection = http.client.HTTPConnection(urlsplit(str(client.base_url)).netloc)
    headers = {"Content-Type": "application/json", "Authorization": "Bearer secret"} | headers
    text = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, text, headers)
    return connection


def wait_for(client, **load):
    deadline = time.monotonic() + 120
    while json.load(send(client, None, "/health").getresponse()) != load:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_seeded_replies_are_those_of_generate_streamed_or_not_whatever_else_is_in_flight(lm, client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    settings = [
        {},
        AR,
        {"max_steps": 2},
        AR | {"top_p": 0.5},
        {"mode": "ar"},
        {"entropy_bound": 9.0},
        AR | {"top_k": 3},
    ]
    cases = [([{"role": "user", "content": "abcdefg"[seed:]}], seed, one) for seed, one in enumerate(settings)]

    def ask(case):
        messages, seed, options = case
        keys = {"seed": seed, "n": 2, "extra_body": options}
        return chat(client, messages, **keys), streamed(
            client, messages, stream_options={"include_usage": True}, **keys
        )

    with ThreadPoolExecutor(len(cases)) as pool:
        responses = list(pool.map(ask, cases))
    for (messages, seed, options), pair in zip(cases, responses, strict=True):
        outputs = lm.generate([messages] * 2, seed=seed, **options)
        for response in pair:
            assert list(map(said, response.choices)) == list(map(expected, outputs))
            assert [one.finish_reason for one in response.choices] == [one.finish_reason for one in outputs]
            assert response.usage.prompt_tokens == len(lm.tokenizer.prompt(messages))
            assert response.usage.completion_tokens == sum(len(output.tokens) for output in outputs)
    assert said(chat(client).choices[0]) != said(chat(client).choices[0])
    assert said(chat(client, temperature=0, top_p=1).choices[0]) == said(chat(client, seed=0).choices[0])


def test_stop_strings_and_schemas(lm, client):
    for ask in (chat, streamed):
        keys = {"stop": ["<>", "Q:"], "max_tokens": len(SPEECH), "extra_body": reciting(lm, SPEECH)}
        (choice,) = ask(client, **keys).choices
        assert (choice.message.content, choice.finish_reason) == ("Qué? Q", "stop")

    class Verdict(pydantic.BaseModel):
        is_prime: bool

    keys = {"model": "tiny", "messages": HI, "n": 2, "max_tokens": 40, "seed": 0, "extra_body": AR}
    for choice in client.chat.completions.parse(response_format=Verdict, **keys).choices:
        assert isinstance(choice.message.parsed, Verdict) or choice.message.reasoning_content
    for choice in client.chat.completions.create(response_format={"type": "json_object"}, **keys).choices:
        assert choice.message.content.startswith("{")


def test_log_probabilities_are_the_encoders(lm, client):
    prompt = lm.tokenizer.prompt(HI)
    for ask in (chat, streamed):
        (choice,) = ask(client, seed=2, logprobs=True, top_logprobs=3, extra_body=AR).choices
        scores = log_softmax(lm.encoder_logits(prompt + choice.token_ids)[len(prompt) - 1 : -1], -1)
        entries = choice.logprobs.content
        np.testing.assert_allclose(
            [one.logprob for one in entries], scores[range(len(scores)), choice.token_ids], atol=1e-4
        )
        tops = [[other.logprob for other in one.top_logprobs] for one in entries]
        np.testing.assert_allclose(tops, -np.sort(-scores)[:, :3], atol=1e-4)
        assert bytes(b for one in entries for b in one.bytes).decode(errors="replace") == lm.tokenizer.spell(
            choice.token_ids
        )
    entries = streamed(client, seed=2, logprobs=True).choices[0].logprobs.content
    assert [one.logprob for one in entries] == pytest.approx(lm.generate([HI] * 2, seed=2)[0].log_probs, abs=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's, of this endpoint
def test_completions_continue_the_text_and_can_score_it(lm, client):
    texts = ["Once upon a time, there lived in a wood a", "b"]
    ids = [lm.tokenizer.backend.encode(text) for text in texts]
    keys = {"model": "tiny", "seed": 3, "extra_body": AR}
    outputs = lm.generate(ids, seed=3, **AR)
    for prompts in (texts, ids):
        assert [one.text for one in client.completions.create(prompt=prompts, **keys).choices] == [
            output.text for output in outputs
        ]
    pieces = client.completions.create(prompt=texts[0], echo=True, stream=True, **keys)
    assert "".join(piece.choices[0].text for piece in pieces) == texts[0] + outputs[0].text
    (choice,) = client.completions.create(model="tiny", prompt=ids[0], max_tokens=0, echo=True, logprobs=1).choices
    scores = log_softmax(lm.encoder_logits(ids[0][:-1]), -1)
    first, *rest = choice.logprobs.token_logprobs
    assert first is None and rest == pytest.approx(scores[range(len(scores)), ids[0][1:]], abs=1e-4)
    assert [max(top.values()) for top in choice.logprobs.top_logprobs[1:]] == pytest.approx(scores.max(1), abs=1e-4)
    assert [choice.text[start] for start in choice.logprobs.text_offset[1:]] == list(texts[0])


def test_a_thought_and_a_tool_call_come_back_into_the_conversation(lm, client):
    tools = [tool("now")]
    tokenizer = lm.tokenizer.for_thinking(True).with_tools(tools)
    tokens = tokenizer.reply(HI, "", "Ask é.", [call("", "now", zone="CET")])
    keys = {"tools": tools, "max_tokens": len(tokens)}
    keys["extra_body"] = {"mode": "recite", "mode_args": {"tokens": tokens}, "think": True}
    (choice,) = chat(client, **keys).choices
    (called,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Ask é.")
    assert (called.function.name, json.loads(called.function.arguments)) == ("now", {"zone": "CET"})
    deltas = [piece.choices[0].delta for piece in chat(client, stream=True, **keys)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Ask é."
    assert deltas[-1].tool_calls[0].function.arguments == called.function.arguments
    assert not any(delta.content for delta in deltas)
    later = [*HI, choice.message, {"role": "tool", "tool_call_id": called.id, "content": "noon"}]
    ours = [*HI, choice.message.model_dump(exclude_none=True) | {"content": ""}, later[-1]]
    usage = chat(client, later, tools=tools, max_tokens=1).usage
    assert usage.prompt_tokens == len(lm.tokenizer.with_tools(tools).prompt(ours))


def picture(seed):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def showing(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


@pytest.mark.extended
def test_images_are_seen_and_the_prefix_cache_tells_them_apart(lm, client):
    outputs = [lm.generate([showing(picture(seed))] * 2, **AR)[0] for seed in (0, 1)]
    assert outputs[0].log_probs != outputs[1].log_probs
    for seed in (0, 1, 0):
        (choice,) = chat(client, showing(picture(seed)), seed=0, logprobs=True, extra_body=AR).choices
        assert [one.logprob for one in choice.logprobs.content] == pytest.approx(outputs[seed].log_probs, abs=1e-4)


REFUSED = [
    ({"model": "other"}, 404, "'tiny'"),
    ({"frequency_penalty": 0.5}, 400, "frequency_penalty is not implemented"),
    ({"max_step": 3}, 400, "Did you mean 'max_steps'"),
    ({"temperature": 0.7}, 400, "temperature does not apply in diffusion mode"),
    ({"mode": ["ar"]}, 400, "mode must be text"),
    ({"max_steps": 10**6}, 400, "at most 256"),
    ({"n": "2"}, 400, "n: "),
    ({"max_tokens": 250}, 400, "context of 256"),
    ({"tool_choice": "required"}, 400, "tool_choice"),
    ({"tools": [{"function": {"name": "f", "strict": True}}]}, 400, "strict"),
    ({"logprobs": True, "top_logprobs": 2}, 400, "set mode to ar"),
    ({"response_format": {"type": "json_schema"}}, 400, "json_schema"),
    ({"messages": []}, 400, "messages"),
    ({"messages": [{"role": "user", "content": "a" * 9000}]}, 400, "context of 256"),
    ({"messages": [{"role": "user", "content": "a" * 300}]}, 400, "server's context of 256"),
    ({"messages": [{"role": "user", "content": [{"type": "image", "path": __file__}]}]}, 400, "'image'"),
    ({"messages": showing(__file__)}, 400, "opens no file"),
    ({"messages": showing("data:,é")}, 400, "base64"),
    ({"messages": showing("data:image/png;base64,AAAA")}, 400, "is not JPEG"),
    ({"user": "a" * 50_000}, 413, "50,000 bytes"),
    ('{"messages": "\\ud800"}', 400, "JSON"),
    ("[" * 10_000, 400, "JSON"),
    (iter([b" " * 30_000] * 2), 413, "50,000 bytes"),
]


def test_what_cannot_be_done_is_refused_in_openais_format(client):
    def refusal(body, *path, **headers):
        response = send(client, {"messages": HI} | body if isinstance(body, dict) else body, *path, **headers)
        response = response.getresponse()
        error = json.load(response)["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        return response.status, error["message"]

    own_url = ({"messages": showing(f"{client.base_url}models")}, 400, "fetches nothing")
    for body, status, saying in [*REFUSED, own_url]:
        found, message = refusal(body)
        assert found == status and saying in message, (body, message)
    assert refusal({}, "/v1/embeddings")[0] == 404
    assert refusal({}, Authorization="Bearer secre")[0] == refusal(None, "/v1/models", Authorization="é")[0] == 401
    assert refusal({}, Origin="null")[0] == 403
    assert refusal({}, **{"Content-Type": "text/plain"})[0] == 415
    with pytest.raises(openai.BadRequestError, match="logit_bias"):
        chat(client, logit_bias={"1": 5})
    earlier = {"role": "assistant", "content": "{}", "parsed": {}, "annotations": [], "refusal": None}
    assert chat(client, [*HI, earlier, *HI], presence_penalty=0, user="me", stop="", seed=None).choices


def test_without_a_key_only_this_machines_names_are_answered(lm, cli):
    with serving(lm) as url:
        client = openai.OpenAI(base_url=url, api_key="none")
        statuses = [send(client, None, "/v1/models", Host=host).getresponse().status for host in ("localhost:1", "a.b")]
        assert statuses == [200, 403]
        cli.refuses("serve", "--checkpoint=x", f"--port={urlsplit(url).port}", saying="Cannot listen")
    cli.refuses("serve", "--checkpoint=x", "--host=0.0.0.0", saying="needs a key")


def test_a_full_queue_refuses_and_clients_that_leave_free_their_places(client):
    with contextlib.ExitStack() as connections:
        for number in range(12):
            body = {"messages": HI, "mode": "stall", "stream": number % 2 == 0}
            connections.enter_context(contextlib.closing(send(client, body)))
        wait_for(client, running=2, waiting=10)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            chat(client)
    wait_for(client, running=0, waiting=0)
    assert chat(client).choices


@pytest.mark.exhaustive
def test_the_command_serves_a_run_with_its_flags_as_defaults_until_it_is_interrupted(tiny_run):
    flags = [f"--checkpoint={tiny_run}", "--port=0", "--batch_size=1", "--max_new_tokens=5", "--json"]
    with subprocess.Popen([sys.executable, "-m", "diffusiongemma_jax", "serve", *flags], stdout=subprocess.PIPE) as run:
        try:
            started = json.loads(run.stdout.readline())
            client = openai.OpenAI(base_url=started["url"], api_key="none")
            (choice,) = client.chat.completions.create(model=started["model"], messages=HI, seed=0).choices
        finally:
            run.send_signal(signal.SIGINT)
    assert started["url"].startswith("http://127.0.0.1:") and run.returncode == 0
    assert choice.token_ids == dg.load(tiny_run).generate([HI], max_new_tokens=5)[0].tokens
