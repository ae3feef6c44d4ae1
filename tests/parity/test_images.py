"""From the image file onwards, against `transformers`."""

import json

import numpy as np
import pytest
from PIL import Image

import diffusiongemma_jax as dg
from diffusiongemma_jax.checkpoints.hub.config import family_of, model_config
from diffusiongemma_jax.checkpoints.hub.names import TensorNames
from diffusiongemma_jax.checkpoints.hub.origin import Origin
from diffusiongemma_jax.checkpoints.hub.released import CONFIG_26B
from diffusiongemma_jax.model import Transformer, VisionConfig, abstract_params
from diffusiongemma_jax.sampling import generation
from diffusiongemma_jax.text.images import token_grid
from tests.parity import oracle
from tests.parity.oracle import torch, transformers
from tests.support import TINY_MODEL, config_flags
from tests.tiny_checkpoints import SPECIALS, published_template, write_tokenizer

MARKS = ["<|image|>", "<|image>", "<image|>"]
IDS = dict(zip(("image_token_id", "boi_token_id", "eoi_token_id"), range(len(SPECIALS), 99), strict=False))
TOWER = {
    "model_type": "gemma4_vision",
    "hidden_size": 14,
    "intermediate_size": 9,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "patch_size": 2,
    "position_embedding_size": 256,
    "standardize": True,
}


def save(folder, family, both_ways="vision"):
    text = oracle.TEXT | {"use_bidirectional_attention": both_ways, "num_hidden_layers": 2}
    text |= {
        "layer_types": oracle.TEXT["layer_types"][1:],
        "num_experts": 3,
        "top_k_experts": 2,
        "moe_intermediate_size": 5,
    }
    if family == "diffusion_gemma":
        config = transformers.DiffusionGemmaConfig(text_config=text, vision_config=dict(TOWER), canvas_length=11, **IDS)
        model = transformers.DiffusionGemmaForBlockDiffusion(config)
    else:
        text |= {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        config = transformers.Gemma4Config(text_config=text, vision_config=dict(TOWER), **IDS)
        model = transformers.Gemma4ForConditionalGeneration(config)
    oracle.randomise(model).save_pretrained(folder)
    transformers.Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=70).save_pretrained(folder)
    write_tokenizer(folder, template=published_template("diffusion_gemma"), specials=SPECIALS + MARKS)
    return model


@pytest.fixture
def messages(tmp_path):
    rng, exif = np.random.default_rng(0), Image.Exif()
    exif[0x0112] = 6  # It was taken with the camera on its side.
    Image.fromarray(rng.integers(0, 256, (90, 131, 3), np.uint8)).save(tmp_path / "turned.jpg", exif=exif)
    Image.fromarray(rng.integers(0, 256, (7, 40), np.uint8)).save(tmp_path / "grey.png")
    first, second = ({"type": "image", "image": str(tmp_path / name)} for name in ("turned.jpg", "grey.png"))
    content = [first, {"type": "text", "text": "or "}, second, {"type": "text", "text": "Which?"}]
    return [{"role": "user", "content": content}]


def their_inputs(folder, messages):
    """As `Gemma4Processor` makes them. It cannot be built without torchvision."""
    images = [transformers.image_utils.load_image(part["image"]) for part in messages[0]["content"] if "image" in part]
    inputs = dict(transformers.Gemma4ImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text, *rest = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False).split(MARKS[0])
    for count, after in zip(inputs.pop("num_soft_tokens_per_image"), rest, strict=True):
        text += MARKS[1] + MARKS[0] * int(count) + MARKS[2] + after
    ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
    return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == tokenizer.convert_tokens_to_ids(MARKS[0])).long()}


@torch.no_grad()
def their_encoder_logits(model, inputs):
    if model.config.model_type == "gemma4":
        return model(**inputs).logits[0].numpy()
    return (30 * torch.tanh(model.lm_head(model.model.encoder(**inputs).last_hidden_state) / 30))[0].numpy()


@pytest.mark.parametrize(
    ("family", "both_ways"),
    [("diffusion_gemma", "vision"), ("gemma4", "vision"), pytest.param("gemma4", None, marks=pytest.mark.extended)],
)
def test_logits_agree(tmp_path, messages, family, both_ways):
    theirs, inputs = save(tmp_path / "model", family, both_ways), their_inputs(tmp_path / "model", messages)
    ours = dg.load(tmp_path / "model", "float32")
    np.testing.assert_allclose(ours.encoder_logits(messages), their_encoder_logits(theirs, inputs), atol=1e-3)
    if family == "diffusion_gemma":
        with torch.no_grad():
            expected = theirs(**inputs, decoder_input_ids=torch.arange(11)[None]).logits[0]
        np.testing.assert_allclose(ours.decoder_logits(messages, range(11)), expected, atol=1e-3)


@pytest.mark.extended
def test_generation_agrees_when_a_chunk_would_cut_an_image_and_beside_text(tmp_path, messages, monkeypatch):
    monkeypatch.setattr(generation, "PREFILL_CHUNK", 100)
    theirs, inputs = save(tmp_path / "model", "gemma4"), their_inputs(tmp_path / "model", messages)
    assert inputs["mm_token_type_ids"][0, 99:101].all()
    expected = theirs.generate(**inputs, max_new_tokens=6, do_sample=False)[0, -6:].tolist()
    ours = dg.load(tmp_path / "model", "float32")
    seen, text = ours.generate([messages, "Hi"], max_new_tokens=6)
    assert (
        seen.tokens == expected
        and text.tokens
        == oracle.ar_logits(theirs, ours.tokenizer.prompt("Hi") + text.tokens)[-7:-1].argmax(-1).tolist()
    )


@pytest.mark.extended
@pytest.mark.parametrize(
    ("changes", "trains_tower"),
    [
        ({}, True),
        pytest.param({"train.freeze": "vision"}, False, marks=pytest.mark.exhaustive),
        pytest.param({"lora.rank": 2}, False, marks=pytest.mark.exhaustive),
        pytest.param(TINY_MODEL | {"init": "", "vision.max_tokens": 70}, True, marks=pytest.mark.exhaustive),
    ],
    ids=["all", "frozen", "lora", "from scratch"],
)
def test_a_run_on_images_exports_the_tower_that_it_used(cli, tmp_path, messages, changes, trains_tower):
    before = save(tmp_path / "model", "gemma4").state_dict()
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [*messages, {"role": "assistant", "content": "Both"}]}))
    keys = {"init": tmp_path / "model", "data.path": tmp_path / "a.jsonl", "mesh.data": 1, "train.steps": 2}
    keys |= {"train.batch_size": 1, "optimizer.learning_rate": 0.02, "model.canvas_length": 8} | changes
    cli.json("train", "--config=sft", f"--workdir={tmp_path}/run", *config_flags(keys))
    dg.export(tmp_path / "run", tmp_path / "out")
    theirs, name = oracle.reload(tmp_path / "out"), "model.vision_tower.encoder.layers.0.mlp.up_proj.linear.weight"
    assert torch.equal(theirs.state_dict()[name], before[name]) != trains_tower
    expected = their_encoder_logits(theirs, their_inputs(tmp_path / "out", messages))
    np.testing.assert_allclose(dg.load(tmp_path / "run").encoder_logits(messages), expected, atol=1e-3)


def test_every_tensor_of_the_released_model_has_a_place(tmp_path):
    tower = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "head_dim": 72}
    tower |= {"model_type": "gemma4_vision", "num_attention_heads": 16, "num_key_value_heads": 16, "standardize": True}
    (tmp_path / "config.json").write_text(json.dumps(config := CONFIG_26B | {"vision_config": tower}))
    weights = abstract_params(Transformer(model_config(config), vision=Origin(tmp_path, {}).vision_config()))
    names = TensorNames(family_of(config))
    ours = {location.name: location.shape for location in names.locate(weights).values()}
    with torch.device("meta"):
        model = transformers.DiffusionGemmaForBlockDiffusion(transformers.AutoConfig.from_pretrained(tmp_path))
    theirs = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    repeats = {name for name in theirs.keys() - ours.keys() if names.tied_to(name) in ours}
    assert len(ours) == 1047 and ours == {name: shape for name, shape in theirs.items() if name not in repeats}


def test_images_get_the_same_size():
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

    vision, rng = VisionConfig(patch_size=16, pool=3, max_tokens=280, max_side=10_240), np.random.default_rng(0)
    for height, width in [
        (1, 1),
        (1, 999),
        (700, 2),
        (480, 1344),
        *(2000 ** rng.random((200, 2))).astype(int).tolist(),
    ]:
        expected = get_aspect_ratio_preserving_size(height, width, 16, 2520, 3)
        assert tuple(48 * size for size in token_grid(Image.new("1", (width, height)), vision)) == expected
