"""The released model's programs, compiled by XLA's own back end for GPUs that are not attached."""

import importlib.util
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from diffusiongemma_jax.profiling import hlo
from diffusiongemma_jax.profiling.cost import turn_cost

pytestmark = [pytest.mark.compiler, pytest.mark.slow]
ONE_LAYERS_MATRICES = 128 * 2816 * 704
RAGGED_DOT = """
import jax
from diffusiongemma_jax.profiling.hardware import Hardware

place = jax.NamedSharding(jax.sharding.Mesh(Hardware("h100", 1).devices(), ["one"]), jax.P())
shapes = [((2048, 2816), "bfloat16"), ((128, 2816, 704), "bfloat16"), ((128,), "int32")]
lowered = jax.jit(jax.named_scope("experts")(jax.lax.ragged_dot)).lower(
    *(jax.ShapeDtypeStruct(*shape, sharding=place) for shape in shapes)
)
print(lowered.compile().as_text())
"""


def python(*arguments):
    if not (os.environ.get("CI") or importlib.util.find_spec("jax_cuda13_plugin")):
        pytest.skip("needs the `cuda` or the `plan` extra")
    environment = os.environ | {"XLA_FLAGS": "", "JAX_PLATFORMS": "cpu"}
    return subprocess.check_output([sys.executable, *arguments], env=environment, cwd=Path(__file__).parents[2])


def shallow(hardware, job, layers, *changes):
    """The cost of a step of `diffusiongemma_26b_sudoku_lora`, with fewer layers."""
    return json.loads(python("-m", "tests.released_width", hardware, job, str(layers), *changes))


@pytest.fixture(scope="module")
def sampler(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hlo")
    flags = ["--config=diffusiongemma_26b_sudoku_lora", "--hardware=h100:1", "--job=sample", "--quantize=int8"]
    plan = json.loads(python("-m", "diffusiongemma_jax", "plan", *flags, f"--hlo={folder}", "--json"))
    return plan, (folder / "prefill.hlo").read_text(), (folder / "sampler_loop.hlo").read_text()


def test_it_fits_with_small_temporaries(sampler):
    plan, _, _ = sampler
    assert plan["fits"] and 26e9 < plan["bytes_per_device"] < 28e9 and 0 < plan["temp_bytes"] < 1e9


def test_a_step_does_not_grow_costlier(sampler):
    """The weights of 84 experts a layer and the rest are 18.5 GB, which no step can go below."""
    plan, _, _ = sampler
    assert plan["host_syncs"] <= 3 and plan["launches"] <= 700 and 18.5e9 < plan["bytes_moved"] < 27.5e9


def test_no_matrix_is_widened_or_copied(sampler):
    """The head reads the table, and its logits are the only other array as large as a layer's smallest matrices."""
    step = turn_cost(sampler[2])
    large = [one for one in step.operations if one.bytes > 3 * 2816 * 2048 and not one.kind.startswith("mosaic_gpu")]
    in_layers = [one.scope for one in large if "layer_" in one.scope and "/experts/" not in one.scope]
    assert not in_layers
    assert sum(one.bytes > 2 * 262_144 * 2816 for one in large) == 2


@pytest.mark.parametrize(("hardware", "quantize"), [("h100:1", "none"), ("a100:1", "int8")])
def test_adapters_on_the_experts_add_no_wait_to_sampling(hardware, quantize):
    plan = shallow(hardware, "sample", 1, f'lora.quantize="{quantize}"')
    assert (plan["unknown_loops"], plan["host_syncs"]) == (1, 3)


def test_a_lora_step_in_the_kernels_never_waits_on_the_host():
    plan = shallow("h100:1", "train", 1)
    assert (plan["unknown_loops"], plan["host_syncs"]) == (0, 0) and plan["kernels"] > 0


def test_a_portable_qlora_step_never_waits_and_keeps_no_widened_experts():
    plan = shallow("rtx4090:1", "train", 2, 'lora.quantize="int4"')
    assert (plan["unknown_loops"], plan["host_syncs"], plan["kernels"]) == (0, 0, 0)
    two_layers_in_bfloat16 = 2 * 3 * 2 * ONE_LAYERS_MATRICES
    assert plan["temp_bytes"] < two_layers_in_bfloat16


def test_one_loop_holds_the_model_and_the_stop_test(sampler):
    plan, _, loop = sampler
    assert plan["programs"]["sampler loop"]["unknown_loops"] == 1
    assert len(re.findall(r' while\(.*op_name="jit\(run\)/while"', loop)) == 1
    for scope in ("layer_29", "stop_rule"):
        places = re.findall(rf'op_name="(jit\(run\)[^"]*){scope}', loop)
        assert places and all(place.startswith("jit(run)/while/body/") for place in places)
    assert not re.search(r" (infeed|outfeed|send|recv)\(|custom_call_target=\S*callback", loop)


def test_experts_cost_what_is_routed_to_them(sampler):
    """The dense form copies every row for every expert, which is more than the experts' own weights."""
    assert math.prod(hlo.largest_array(python("-c", RAGGED_DOT).decode(), "experts")) > ONE_LAYERS_MATRICES
    for program in sampler[1:]:
        assert math.prod(hlo.largest_array(program, "experts")) == ONE_LAYERS_MATRICES


def test_the_hopper_kernels_run_every_layer(sampler):
    """A layer has twelve: 4 dense products, 2 of the experts, 2 to route, 2 of norms, RoPE and attention."""
    self_conditioning = 2
    assert sampler[2].count('custom_call_target="mosaic_gpu') == 30 * 12 + self_conditioning
