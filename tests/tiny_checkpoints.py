"""Writes small Hugging Face folders without PyTorch."""

import importlib.util
import json
import os
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import save_file

from diffusiongemma_jax.checkpoints.hub.config import family_of, model_config
from diffusiongemma_jax.checkpoints.hub.names import EXTRA, TensorNames
from diffusiongemma_jax.model import Transformer, abstract_params

SPECIALS = ["<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>", "<|channel>", "<channel|>"]
END_OF_TURN = SPECIALS.index("<turn|>")
CONFIG = {
    "model_type": "diffusion_gemma",
    "canvas_length": 6,
    "eos_token_id": [1, END_OF_TURN],
    "text_config": {
        "vocab_size": 264,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "global_head_dim": 16,
        "sliding_window": 16,
        "max_position_embeddings": 512,
    },
}
_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
_ONE_LAYER = CONFIG["text_config"] | {"num_hidden_layers": 1}
MOE_CONFIG = CONFIG | {"text_config": _ONE_LAYER | _EXPERTS}
GEMMA4_CONFIG = {
    "model_type": "gemma4",
    "eos_token_id": END_OF_TURN,
    "text_config": _ONE_LAYER | _EXPERTS | {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0},
}
_GEMMA_ONLY = ("global_head_dim", "sliding_window")
LLAMA_CONFIG = {key: value for key, value in _ONE_LAYER.items() if key not in _GEMMA_ONLY}
LLAMA_CONFIG |= {"model_type": "llama", "eos_token_id": 1}
# Gemma's turn format. Some revisions of its template end the prompt with an empty thought.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ m.content | trim }}<turn|>\n{% endfor %}{% if add_generation_prompt %}<|turn>model\nTHOUGHT{% endif %}"
)


def text_tensors(config):
    """Tensor names and shapes for a Hugging Face config, with nothing allocated."""
    locations = TensorNames(family_of(config)).locate(abstract_params(Transformer(model_config(config))))
    return {location.name: location.shape for location in locations.values()}


def write_checkpoint(folder, edit=lambda tensors: None, seed=0, config=CONFIG):
    rng = np.random.default_rng(seed)
    tensors = {
        name: (rng.normal(0, shape[-1] ** -0.5, shape) if len(shape) > 1 else np.ones(shape)).astype(np.float32)
        for name, shape in text_tensors(config).items()
        if not name.startswith(EXTRA)
    }
    edit(tensors)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_tokenizer(folder, thought="", template=TEMPLATE, specials=SPECIALS):
    """A byte-level tokenizer that, like Gemma's, adds BOS unless told not to."""
    vocabulary = specials + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<bos>", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if template:
        (folder / "chat_template.jinja").write_text(template.replace("THOUGHT", thought), encoding="utf-8")
    return tokenizer


def write_model(folder, config=CONFIG, seed=0, **tokenizer):
    write_tokenizer(write_checkpoint(folder, seed=seed, config=config), **tokenizer)
    return folder


def published_template(name):
    """A chat template as its model's makers ship it, from the copies in TRL. Only its files are used."""
    package = importlib.util.find_spec("trl")
    if package is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("The published chat templates come with trl.")
    return (Path(package.origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")
