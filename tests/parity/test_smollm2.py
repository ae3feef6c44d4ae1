"""Real weights, with their own tokenizer and chat template."""

import os
import subprocess
import sys

import pytest

import diffusiongemma_jax as dg
from tests.parity import oracle

pytestmark = [pytest.mark.oracle, pytest.mark.extended]

# At one commit, so that an edit to the repository cannot change what is tested.
DOWNLOAD = """
from diffusiongemma_jax.checkpoints.hub.download import download
print(download("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac", weights=True))
"""
CHAT = [
    {"role": "system", "content": "You are a patient teacher."},
    {"role": "user", "content": "What is the capital of France?"},
    {"role": "assistant", "content": "Paris."},
    {"role": "user", "content": "Tell me about its history, at length."},
]


@pytest.fixture
def folder():
    # In a process of its own, as this one is kept off the network.
    online = {name: value for name, value in os.environ.items() if name not in ("HF_HUB_OFFLINE", "XDG_CACHE_HOME")}
    result = subprocess.run([sys.executable, "-c", DOWNLOAD], capture_output=True, text=True, env=online)
    if result.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"SmolLM2 did not download: {result.stderr[-300:]}")
    return result.stdout.strip()


def test_forty_greedy_tokens_of_a_chat_are_identical(folder):
    tokenizer = oracle.transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    expected = oracle.reload(folder).generate(**inputs, max_new_tokens=40, do_sample=False)[0, -40:].tolist()
    (output,) = dg.load(folder, dtype="float32").generate([CHAT], mode="ar", max_new_tokens=40)
    assert (output.tokens, output.text, output.finish_reason) == (expected, tokenizer.decode(expected), "length")
