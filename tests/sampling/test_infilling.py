import dataclasses
import functools

import numpy as np
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.sampling import Belief, FixedNumber, Step
from diffusiongemma_jax.text.byte_tokenizer import ByteTokenizer
from diffusiongemma_jax.text.hub_tokenizer import HubTokenizer
from diffusiongemma_jax.text.prompts import Encoded, encode_fixed, with_fixed
from tests import reference
from tests.support import MOE, random_lm, random_tokens
from tests.tiny_checkpoints import SPECIALS, published_template, write_model, write_tokenizer

C = MOE.canvas_length
PROMPTS = [random_tokens(length, seed=length) for length in (1, 4, 13, 30)]
STOPS = tuple(range(30))  # Nearly any token would end the reply.


@pytest.mark.parametrize("seed", range(4))
def test_fixed_tokens_never_change_and_no_stop_token_cuts_them_off(seed):
    rng, lm = np.random.default_rng(seed), random_lm(MOE, STOPS)
    fixed = [[int(rng.integers(30, 38)) if rng.random() < 0.4 else None for _ in range(n)] for n in (3, C, 2 * C + 2)]
    outputs = lm.generate(PROMPTS, fixed=[*fixed, None], max_new_tokens=3 * C, max_steps=1 + seed, seed=seed)
    for output, template in zip(outputs, fixed, strict=False):
        assert all(output.tokens[place] == token for place, token in enumerate(template) if token is not None)
    assert "stop" in [output.finish_reason for output in outputs[:3]]
    assert outputs[3] == lm.generate(PROMPTS, max_new_tokens=3 * C, max_steps=1 + seed, seed=seed)[3]


def test_a_fill_is_the_decoders_best_guess_given_the_text_after_the_gap():
    lm, fills = random_lm(MOE, STOPS), set()
    for after in range(30, 38):
        template = [31, None, None, None, after, after, after]
        output = lm.generate(PROMPTS, fixed=[template] * 4, max_new_tokens=C, max_steps=1)[0]
        noise = reference.Draws(MOE, 0, 0).noise(0, 0)
        canvas = [noise[place] if token is None else token for place, token in enumerate(template)]
        allowed = lm.decoder_logits(PROMPTS[0], canvas)[1:4, len(STOPS) :]
        assert output.tokens[1:4] == (len(STOPS) + allowed.argmax(-1)).tolist()
        fills.add(tuple(output.tokens[1:4]))
    assert len(fills) > 1


def test_text_becomes_tokens_and_gaps_after_the_templates_own_opening(tmp_path):
    encode = functools.partial(encode_fixed, name="", prompt="Hi", vocab_size=999, stops=(1,))
    assert encode("a__b_", "_", tokenizer=ByteTokenizer()) == [101, None, None, 102, None]
    assert encode("_??", "??", tokenizer=ByteTokenizer()) == [99, None]
    marks = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]
    write_tokenizer(tmp_path, template=published_template("qwen3"), specials=SPECIALS[:3] + marks)
    *tokens, gap = encode("A_", "_", tokenizer=(qwen := HubTokenizer(tmp_path, (1,))))
    assert (qwen.spell(tokens), gap) == ("<think>\n\n</think>\n\nA", None)


@pytest.mark.parametrize("name", ["diffusion_gemma", "gemma4_v10"])  # Only the second writes the empty thought.
def test_fixed_text_follows_one_empty_thought_which_is_in_the_prompt(tmp_path, name):
    lm = dg.load(write_model(tmp_path, template=published_template(name)))
    text, ids, free = (
        with_fixed(Encoded(lm.tokenizer.prompt("Hi")), fixed, "_", "", "Hi", lm.tokenizer, lm.config, (1,), 12)
        for fixed in ("A_<turn|>", [9], None)
    )
    assert lm.tokenizer.spell(text.tokens).endswith("Hi<turn|>\n<|turn>model\n<|channel>thought\n<channel|>")
    assert [token and lm.tokenizer.spell([token]) for token in text.fixed] == ["A", None, *"<turn|>"]
    assert ids.tokens == free.tokens == lm.tokenizer.prompt("Hi")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixed": [[3]], "mode": "ar"}, "does not apply in ar mode"),
        ({"fixed": [[3]], "mode": "hybrid"}, "does not apply in hybrid mode"),
        ({"fixed": "a_b"}, "an entry for each"),
        ({"fixed": ["a_b"]}, "no tokenizer"),
        ({"fixed": [[None] * 5]}, "Raise max_new_tokens"),
        ({"fixed": [[38]]}, "outside the vocabulary"),
        ({"fixed": [[1, None]]}, "after a stop token"),
        ({"gap": "?"}, "only with fixed"),
    ],
)
def test_a_bad_request_is_refused(options, message):
    with pytest.raises(dg.UsageError, match=message):
        dataclasses.replace(random_lm(), stop_tokens=(1,)).generate([[2]], max_new_tokens=4, **options)


def test_the_command_line_keeps_the_fixed_text(cli, tiny_run):
    (output,) = cli.json("sample", f"--checkpoint={tiny_run}", "--prompt=0", "--fixed=é??_x", "--gap=?")
    assert ByteTokenizer().decode(output["tokens"][:2] + output["tokens"][4:6]) == "é_x"


@pytest.mark.parametrize(("count", "accepted"), [(1, [5]), (0, [4, 5])])
def test_fixed_tokens_take_none_of_a_fixed_number_a_step(count, accepted):
    zeros, pinned = np.zeros(6, int), np.arange(6) < 2
    belief = Belief(np.where(pinned, 0, 6.0 - np.arange(6)), *[zeros] * 5)
    decision = FixedNumber(count)(belief, Step(1, 2, zeros, pinned=pinned), None)
    assert np.flatnonzero(decision.accept & ~pinned).tolist() == accepted
