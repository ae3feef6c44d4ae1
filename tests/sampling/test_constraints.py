"""Schemas, regular expressions, stop strings and the repetition penalty, on untrained models."""

import dataclasses
import functools
import json
import random
import re

import jsonschema
import numpy as np
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.sampling.grammar import Grammar
from diffusiongemma_jax.sampling.monitoring import Reply
from diffusiongemma_jax.sampling.vocabulary import Vocabulary
from diffusiongemma_jax.text.byte_tokenizer import ByteTokenizer
from tests.support import DENSE, exhaustive, random_lm
from tests.tiny_checkpoints import write_model

PLAIN = dataclasses.replace(DENSE, vocab_size=ByteTokenizer.VOCAB_SIZE, num_layers=1, layer_types=("full",))
SHIFTED = dataclasses.replace(PLAIN, tie_embeddings=False, shifted=True, decoder_rank=3)
PROMPTS = ["One", "Another prompt", "Hm?", "Four"]
LIMIT = 128
MODES = [
    (PLAIN, {"mode": "diffusion", "max_steps": 3}),
    (PLAIN, {"mode": "ar", "temperature": 1.0}),
    pytest.param(PLAIN, {"mode": "hybrid", "temperature": 1.0, "max_steps": 2}, marks=pytest.mark.extended),
    pytest.param(SHIFTED, {"mode": "diffusion", "temperature": 1.0, "confidence": 0.0}, marks=pytest.mark.extended),
    exhaustive(SHIFTED, {"mode": "hybrid", "temperature": 1.0}),
]


@functools.cache
def untrained(config=PLAIN):
    defaults = SamplerSettings(max_new_tokens=LIMIT)
    if config.shifted:
        defaults = dataclasses.replace(defaults, corruption="masked", corruption_args={"mask_token": config.vocab_size})
    lm = random_lm(config, ByteTokenizer.stop_tokens)
    return dataclasses.replace(lm, tokenizer=ByteTokenizer(), sampler_defaults=defaults)


def random_schema(rng, depth=2):
    low = rng.randint(-200, 200)
    leaves = [
        {"type": "boolean"},
        {"type": ["null", "integer"], "minimum": low, "maximum": low + rng.randint(0, 500)},
        {"type": "number", "exclusiveMinimum": low, "maximum": low + 1.5, "multipleOf": 0.25},
        {"type": "string", "minLength": 1, "maxLength": rng.randint(1, 4)},
        {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
        {"type": "string", "format": "date"},
        {"enum": ["naïve", 'a "b"', "a", 7, None, [1]]},
        {"$ref": "#/$defs/unit"},
    ]
    kind = rng.choice(["object", "object", "array", "anyOf", "leaf"]) if depth else "leaf"
    if kind == "leaf":
        return rng.choice(leaves)
    children = {key: random_schema(rng, depth - 1) for key in rng.sample(["a", "b c", "é", "id"], rng.randint(1, 3))}
    if kind == "anyOf":
        return {"anyOf": list(children.values())}
    if kind == "array":
        return {"type": "array", "items": children.popitem()[1], "minItems": rng.randint(0, 2), "maxItems": 2}
    required = [key for key in children if rng.random() < 0.7]
    return {"type": "object", "properties": children, "required": required, "additionalProperties": False}


@pytest.mark.parametrize(("config", "options"), MODES)
def test_every_finished_reply_is_valid(config, options):
    finished = 0
    for seed in range(12):
        schema = random_schema(random.Random(seed)) | {"$defs": {"unit": {"enum": ["°C", "K"]}}}
        for output in untrained(config).generate(PROMPTS, json_schema=schema, seed=seed, **options):
            if output.finish_reason == "stop":
                jsonschema.validate(json.loads(output.text), schema)
                finished += 1
    assert finished >= 40

    for regex in (r"(yes|no|peut-être)", r"\d{3}-[A-F]{2,9}\n?", r"[^a]{3}/é"):
        for output in untrained(config).generate(PROMPTS, regex=regex, **options):
            assert output.finish_reason == "stop" and re.fullmatch(regex, output.text), output


def test_a_constrained_reply_is_that_of_a_plain_loop_over_the_allowed_bytes():
    lm = untrained()
    digits = np.array([ord(digit) + ByteTokenizer.FIRST_BYTE for digit in "0123456789"])
    for prompt, output in zip(PROMPTS, lm.generate(PROMPTS, regex=r"\d{9}", mode="ar"), strict=True):
        tokens = lm.tokenizer.prompt(prompt)
        for _ in range(9):
            tokens.append(digits[np.argmax(lm.encoder_logits(tokens)[-1, digits])])
        assert output.tokens == [*tokens[-9:], ByteTokenizer.EOS]


@pytest.mark.parametrize("config", [pytest.param(PLAIN, marks=pytest.mark.extended), exhaustive(SHIFTED)])
def test_hybrid_mode_gives_the_constrained_reply_of_ar_mode(config):
    options = {"regex": r"[a-c]{4}: [a-z ]{10,30}\.", "temperature": 1.0}
    hybrid, ar = (untrained(config).generate(PROMPTS, mode=mode, **options) for mode in ("hybrid", "ar"))
    assert [output.tokens for output in hybrid] == [output.tokens for output in ar]


def test_a_thought_is_free_and_the_answer_after_it_is_not():
    tokenizer = ByteTokenizer()
    grammar = Grammar("regex", "yes|no", Vocabulary.of(tokenizer, tokenizer.stop_tokens, tokenizer.VOCAB_SIZE))

    def review(think, answer):
        monitor = grammar.monitor(tokenizer.for_thinking(think).prompt("Well?"))
        return monitor.review(Reply(tokenizer.reply("", answer, "Hm."), is_done=True, cached=0, furthest=0))

    assert review(True, "yes") is None
    assert review(True, "yeah").kept == len("<Hm.>ye")
    assert review(False, "yes").kept == 0


@pytest.mark.parametrize(("config", "options"), MODES[:2])
def test_a_stop_string_cuts_the_reply_that_there_would_have_been(config, options):
    lm = untrained(config)
    whole = lm.generate(PROMPTS, **options)
    stops = [pair for output in whole for pair in re.findall("[ -~]{2}", output.text)[2:3]]
    assert stops
    for plain, output in zip(whole, lm.generate(PROMPTS, stop_strings=stops, **options), strict=True):
        first = min((plain.text.find(stop) for stop in stops if stop in plain.text), default=None)
        assert output.text == plain.text[:first]
        assert output.tokens == plain.tokens[: len(output.tokens)]
        assert output.finish_reason == (plain.finish_reason if first is None else "stop")


@pytest.mark.extended
def test_a_stream_shows_nothing_of_a_stop_string_and_equals_the_whole_reply():
    lm = untrained()
    options = {"mode": "ar", "temperature": 1.0}
    (plain,) = lm.generate(PROMPTS[:1], **options)
    assert len(plain.text) > 8
    for constraint in ({"stop_strings": [plain.text[5:8]]}, {"regex": "é[a-z]{5}"}):
        (whole,) = lm.generate(PROMPTS[:1], **options, **constraint)
        pieces = list(lm.stream(PROMPTS[0], **options, **constraint))
        assert "".join(piece.text for piece in pieces) == whole.text != plain.text
        assert pieces[-1].output == whole


@pytest.mark.parametrize("mode", [pytest.param("ar", marks=pytest.mark.extended), exhaustive("hybrid")])
def test_the_repetition_penalty_is_that_of_a_plain_loop(mode):
    lm = untrained()
    tokens = lm.tokenizer.prompt("Hello")
    (output,) = lm.generate([tokens], mode=mode, repetition_penalty=1.7, max_new_tokens=16)
    for token in output.tokens:
        logits = np.array(lm.encoder_logits(tokens)[-1])
        logits[tokens] = np.where(logits[tokens] < 0, logits[tokens] * 1.7, logits[tokens] / 1.7)
        assert token == logits.argmax()
        tokens.append(token)
    assert output.tokens != lm.generate([tokens[:7]], mode=mode, max_new_tokens=16)[0].tokens


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ({"json_schema": '{"type": "object"}'}, "must be a dict"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "nothing is fetched"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "cannot be enforced"),
        ({"json_schema": {"type": "object", "minProperties": 2}}, "minProperties"),
        ({"json_schema": {"const": 2**60}}, "exactly"),
        ({"json_schema": {"description": "x" * 300_000}}, "too large"),
        ({"regex": "(a"}, "regex cannot be enforced"),
        ({"regex": r"(a)\1"}, "regex cannot be enforced"),
        ({"regex": "a", "stop_strings": ["b"]}, "Leave one out"),
        ({"regex": "a", "fixed": ["a"] * 4}, "fixed does not apply"),
        ({"stop_strings": "END"}, "list of strings"),
        ({"stop_strings": [""]}, "length of a stop string"),
        ({"repetition_penalty": 1.2}, "repetition_penalty"),
    ],
)
def test_what_cannot_be_enforced_is_refused(options, saying):
    with pytest.raises(dg.UsageError, match=saying):
        untrained().generate(PROMPTS, **options)


@pytest.mark.extended
def test_the_command_takes_a_schema_file_for_a_hugging_face_model(cli, tmp_path):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    (tmp_path / "schema.json").write_text(json.dumps(schema), encoding="utf-8-sig")
    model = write_model(tmp_path / "model", thought="<|channel>thought\n<channel|>")
    command = "sample", f"--checkpoint={model}", "--prompt=Well?", "--max_steps=2", "--max_new_tokens=32"
    (reply,) = cli.json(*command, f"--json_schema={tmp_path}/schema.json")
    jsonschema.validate(json.loads(reply["text"]), schema)
    (tmp_path / "test.jsonl").write_text(json.dumps({"prompt": "Well?", "response": reply["text"]}))
    scoring = "eval", command[1], *command[3:], f"--data={tmp_path}/test.jsonl", "--task=exact_match"
    assert cli.json(*scoring, f"--json_schema={json.dumps(schema)}")[0]["accuracy"] == 1
    cli.refuses(*command, f"--json_schema={tmp_path}/absent.json", saying="Cannot read --json_schema")
    cli.refuses(*command, "--json_schema={type: object}", saying="--json_schema is not JSON")
