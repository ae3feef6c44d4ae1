"""A GPU image often lacks the libraries that only training needs."""

import json
import subprocess
import sys

from tests.tiny_checkpoints import MOE_CONFIG, write_model

WITHOUT_TRAINING_LIBRARIES = """
import sys

sys.modules.update(grain=None, tensorboardX=None, ml_collections=None)  # Importing any of them now fails.

import diffusiongemma_jax.profiling.plan  # `bench` takes its FLOPs from it.
from diffusiongemma_jax.cli.main import main

sys.exit(main(sys.argv[1:]))
"""


def test_sample_runs_without_grain_tensorboardx_or_ml_collections(tmp_path):
    flags = [f"--checkpoint={write_model(tmp_path, MOE_CONFIG)}", "--prompt=Hi", "--max_steps=2", "--max_new_tokens=4"]
    command = [sys.executable, "-c", WITHOUT_TRAINING_LIBRARIES, "sample", *flags, "--json"]
    output = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert output["prompt"] == "Hi" and output["tokens"]
