"""Against `transformers`, in float32, with every tensor random, odd sizes, and lengths beyond the window."""

import functools
import json

import jax
import numpy as np
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.checkpoints.hub.released import CONFIG_26B
from tests import reference
from tests.parity import oracle
from tests.support import assert_trees_close, random_tokens
from tests.tiny_checkpoints import text_tensors

pytestmark = pytest.mark.oracle

tokens = functools.partial(random_tokens, vocab=oracle.TEXT["vocab_size"])
assert_close = functools.partial(np.testing.assert_allclose, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def theirs():
    return oracle.diffusion_gemma()


@pytest.fixture(scope="module")
def ours(theirs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    theirs.save_pretrained(folder)
    return dg.load(folder, dtype="float32")


@pytest.mark.parametrize("length", [1, 5, 6, 7, 41])
def test_encoder_logits(ours, theirs, length):
    context = tokens(length)
    context[length // 2] = 0  # The pad id is an ordinary token.
    assert_close(ours.encoder_logits(context), oracle.encoder_logits(theirs, context))


@pytest.mark.parametrize(("context_length", "canvas_length"), [(1, 11), (5, 11), (6, 11), (29, 11), (29, 3)])
def test_decoder_logits_with_and_without_self_conditioning(ours, theirs, context_length, canvas_length):
    context, canvas = tokens(context_length), [0, *tokens(canvas_length - 1, seed=1)]
    first = oracle.decoder_logits(theirs, context, canvas)
    second = oracle.decoder_logits(theirs, context, canvas, first)
    assert np.abs(first - second).max() > 0.1
    assert_close(ours.decoder_logits(context, canvas), first)
    assert_close(ours.decoder_logits(context, canvas, first), second)


def test_a_canvas_of_one_repeated_token(ours, theirs):
    assert_close(ours.decoder_logits([7] * 9, [7] * 11), oracle.decoder_logits(theirs, [7] * 9, [7] * 11))


def test_the_streamed_path_over_consecutive_steps(ours, theirs):
    context, belief, tempered = tokens(19), None, None
    for step, temperature in enumerate([0.8, 0.7, 0.55, 0.4]):
        canvas = tokens(11, seed=step + 1)
        tempered = oracle.decoder_logits(theirs, context, canvas, tempered) / temperature
        belief = ours.belief(context, canvas, previous=belief, temperature=temperature)
        assert_close(belief.entropy, reference.entropy(tempered))
        np.testing.assert_array_equal(belief.argmax, tempered.argmax(-1))


def test_generate_equals_a_plain_loop_over_their_logits(tmp_path):
    theirs = oracle.diffusion_gemma()
    # At full strength, random self-conditioning multiplies a rounding error at each step, until it flips a token.
    theirs.state_dict()["model.decoder.self_conditioning.down_proj.weight"].mul_(0.3)
    theirs.save_pretrained(tmp_path)
    ours = dg.load(tmp_path, dtype="float32")
    prompts = [tokens(3), tokens(17, seed=1)]
    options = {"max_new_tokens": 30, "max_steps": 4, "entropy_bound": 2.0, "stop_entropy": 0.005}
    decoder = functools.partial(oracle.decoder_logits, theirs)
    for index, output in enumerate(ours.generate(prompts, seed=5, **options)):
        draws = reference.Draws(ours.config, 5, index)
        assert (output.tokens, output.steps) == reference.generate(
            decoder, draws, prompts[index], stop_tokens=[1], **options
        )


def test_greedy_ar_equals_their_encoder(ours, theirs):
    prompt = tokens(9)
    (output,) = ours.generate([prompt], mode="ar", max_new_tokens=20)
    assert output.tokens == oracle.encoder_logits(theirs, prompt + output.tokens)[8:-1].argmax(-1).tolist()
    assert (len(output.tokens), output.forwards, output.steps) == (20, 20, [])


@pytest.mark.extended
def test_many_files_in_bfloat16_load_straight_onto_a_mesh(tmp_path):
    sizes = {"vocab_size": 1024, "intermediate_size": 18, "num_experts": 4, "moe_intermediate_size": 6}
    model = oracle.diffusion_gemma(**sizes)
    with oracle.torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.copy_(tensor.bfloat16())
    context, canvas = random_tokens(13), random_tokens(11, seed=1)
    expected = oracle.decoder_logits(model, context, canvas)
    model.bfloat16().save_pretrained(tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2

    sharded = dg.load(tmp_path, dtype="float32", mesh={"tensor": 2, "expert": 2})
    assert sharded.params["layer_0"]["experts"]["up"].addressable_shards[0].data.shape == (2, 26, 3)
    assert_trees_close(sharded.params, dg.load(tmp_path, mesh={"fsdp": 2}).params, 0)
    assert_close(sharded.decoder_logits(context, canvas), expected)

    narrow = dg.load(tmp_path, dtype="bfloat16")
    assert {str(weight.dtype) for weight in jax.tree.leaves(narrow.params) if weight.ndim > 1} == {"bfloat16"}
    assert np.median(np.abs(narrow.decoder_logits(context, canvas) - expected)) < 0.1 * expected.std()
    assert len(narrow.generate([context], max_steps=2, max_new_tokens=12)[0].tokens) == 12


def test_the_released_config_names_exactly_their_text_tensors():
    with oracle.torch.device("meta"):
        config = oracle.transformers.DiffusionGemmaConfig(text_config=dict(CONFIG_26B["text_config"]), vision_config={})
        model = oracle.transformers.DiffusionGemmaForBlockDiffusion(config)
    expected = {
        name: tuple(tensor.shape)
        for name, tensor in model.state_dict().items()
        if name.startswith("model.decoder.") or ("language_model" in name and name.endswith("layer_scalar"))
    }
    assert text_tensors(CONFIG_26B) == text_tensors(json.loads(config.to_json_string())) == expected


@pytest.mark.exhaustive
def test_bench_times_the_same_model_and_the_same_loss_on_both_sides(cli, tmp_path):
    oracle.diffusion_gemma(moe_intermediate_size=8, hidden_size=24).save_pretrained(tmp_path)
    (found,) = cli.json("bench", f"--checkpoint={tmp_path}", "--transformers", "--jobs=train", "--repeats=1")
    assert found["transformers"]["largest_logit_difference"] < 1e-3 and found["transformers"]["loss_difference"] < 1e-3
