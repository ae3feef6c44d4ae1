"""The cost that is read from HLO, against closed forms: in hand-written text, and in small compiled programs."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from diffusiongemma_jax.profiling.cost import Operation, count_unknown_loops, program_cost, turn_cost
from diffusiongemma_jax.profiling.traffic import Routing

COMBINERS = """
%add (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  %b = f32[] parameter(1)
  ROOT %sum = f32[] add(%a, %b)
}
%overwrite (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  ROOT %b = f32[] parameter(1)
}
"""
INPUTS = """
  %table = f32[1000,10]{1,0} parameter(0)
  %rows = f32[3,10]{1,0} parameter(1)
  %ids = s32[3,1]{1,0} parameter(2)
  %at = s32[] parameter(3)
"""
TABLE, ROWS, IDS, AT = 40_000, 120, 12, 4


def computation(name, body):
    return f"{name} () -> () {{\n{body}\n}}\n"


def entry(body):
    return computation("ENTRY %main", body)


KERNELS = {
    "an operand that is read twice counts once": ("ROOT %r = f32[1000,10] add(%table, %table)", 2 * TABLE),
    "a slice": ("ROOT %r = f32[3,10] dynamic-slice(%table, %at, %at)", 2 * ROWS + AT),
    "a gather": ("ROOT %r = f32[3,10] gather(%table, %ids), slice_sizes={1,10}", 2 * ROWS + IDS),
    "an update": ("ROOT %r = f32[1000,10] dynamic-update-slice(%table, %rows, %at, %at)", 2 * ROWS + AT),
    "a scatter": ("ROOT %r = f32[1000,10] scatter(%table, %ids, %rows), to_apply=%overwrite", 2 * ROWS + IDS),
    "a scatter that adds": ("ROOT %r = f32[1000,10] scatter(%table, %ids, %rows), to_apply=%add", 3 * ROWS + IDS),
    "a reduction": ("ROOT %r = f32[10] reduce(%table, %at), to_apply=%add", TABLE + AT + 40),
    "a workspace": (
        'ROOT %r = (f32[3,1000], s8[4194304]{0}) custom-call(%rows, %table), custom_call_target="__cublas$lt$matmul"',
        ROWS + TABLE + 12_000,
    ),
}
FUSIONS = {
    "a slice of what is converted": (
        """%flat = f32[10000] bitcast(%table)
        %narrow = bf16[10000] convert(%flat)
        ROOT %r = bf16[30] slice(%narrow), slice={[0:30]}""",
        ROWS + 60,
    ),
    "a slice beside a whole read": (
        """%part = f32[3,10] slice(%table), slice={[0:3], [0:10]}
        %all = f32[1000,10] negate(%table)
        ROOT %r = (f32[3,10], f32[1000,10]) tuple(%part, %all)""",
        2 * TABLE + ROWS,
    ),
    "an update of a new array writes all of it": (
        """%new = f32[1000,10] negate(%table)
        ROOT %r = f32[1000,10] dynamic-update-slice(%new, %rows, %at, %at)""",
        2 * TABLE + ROWS + AT,
    ),
    "an update of what it slices": (
        """%old = f32[3,10] dynamic-slice(%table, %at, %at)
        %new = f32[3,10] add(%old, %rows)
        %updated = f32[1000,10] dynamic-update-slice(%table, %new, %at, %at)
        ROOT %r = f32[10000] bitcast(%updated)""",
        3 * ROWS + AT,
    ),
    "a product with a slice": (
        """%part = f32[3,10] slice(%table), slice={[0:3], [0:10]}
        %both = (f32[3,3], s8[4096]) custom-call(%rows, %part), custom_call_target="__cublas$gemm"
        %product = f32[3,3] get-tuple-element(%both), index=0
        %scratch = s8[4096] get-tuple-element(%both), index=1
        ROOT %r = (f32[3,3], s8[4096]) tuple(%product, %scratch)""",
        2 * ROWS + 36,
    ),
}


@pytest.mark.parametrize("case", KERNELS)
def test_an_unfused_kernel_moves_what_it_touches(case):
    line, expected = KERNELS[case]
    cost = program_cost(COMBINERS + entry(f"{INPUTS}  {line}"))
    assert (cost.launches, cost.bytes_moved, cost.host_syncs) == (1, expected, 0)


@pytest.mark.parametrize("case", KERNELS | FUSIONS)
def test_a_fusion_moves_what_it_touches(case):
    lines, expected = (KERNELS | FUSIONS)[case]
    call = "  ROOT %f = f32[1000,10] fusion(%table, %rows, %ids, %at), kind=kLoop, calls=%fused"
    cost = program_cost(COMBINERS + computation("%fused", f"{INPUTS}  {lines}") + entry(INPUTS + call))
    assert (cost.launches, cost.bytes_moved) == (1, expected)


@pytest.mark.parametrize(
    ("target", "scope", "touched"),
    [
        ("mosaic_gpu_v2", "jit(run)/layer_0/experts/kernel", 0.25),
        ("mosaic_gpu_v2", "jit(run)/transpose(jvp(experts))/kernel", 0.25),
        ("mosaic_gpu_v2", "jit(run)/layer_0/pre_experts_norm/kernel", 1),
        ("__cublas$lt$matmul", "jit(run)/layer_0/experts/dot_general", 1),
    ],
)
def test_only_an_experts_kernel_skips_the_experts_that_are_not_touched(target, scope, touched):
    text = entry(f"""
      %tiles = bf16[12,4,64]{{2,1,0}} parameter(0)
      %codes = s4[8,32,64]{{2,1,0:E(4)}} parameter(1)
      %scales = bf16[8,1,32]{{2,1,0}} parameter(2)
      %sizes = s32[8]{{0}} parameter(3)
      ROOT %k = bf16[12,4,32]{{2,1,0}} custom-call(%tiles, %codes, %scales, %sizes), \
custom_call_target="{target}", metadata={{op_name="{scope}"}}""")
    rows, weights = 2 * 12 * 4 * (64 + 32) + 4 * 8, 8 * 32 * 64 // 2 + 2 * 8 * 32
    cost = program_cost(text, Routing(experts=8, touched=0.25))
    assert cost.operations == [Operation("k", scope, rows + touched * weights, 1, target)]


def loops(inner):
    """A loop of unknown length around a conditional, whose costlier branch holds the loop `inner`."""
    x = "  %x = f32[100] parameter(0)\n"
    return "".join(
        [
            computation("%test", x + '  ROOT %go = pred[] custom-call(), custom_call_target="test"'),
            computation("%tile", x + "  ROOT %y = f32[100] negate(%x)"),
            computation("%idle", x + "  %a = f32[1] slice(%x)\n  ROOT %b = f32[1] copy(%a)"),
            computation("%busy", x + f"  ROOT %tiles = f32[100] while(%x), condition=%test, body=%tile{inner}"),
            computation("%step", x + "  ROOT %c = f32[100] conditional(%x), branch_computations={%idle, %busy}"),
            entry(x + "  %once = f32[100] copy(%x)\n  ROOT %w = f32[100] while(%once), condition=%test, body=%step"),
        ]
    )


def test_a_turn_has_its_own_test_the_costlier_branch_and_every_turn_of_a_counted_loop():
    text = loops(', backend_config={"known_trip_count":{"n":"7"}}')
    turn = turn_cost(text)
    assert [(one.name, one.count) for one in turn.operations] == [("go", 1), ("w", 1), ("c", 1), ("y", 7)]
    assert (turn.host_syncs, turn.launches, turn.bytes_moved, turn.unknown_loops) == (2, 8, 1 + 7 * 800, 0)
    assert program_cost(text).bytes_moved == turn.bytes_moved + 800
    assert count_unknown_loops(text) == 1


def test_a_loop_of_unknown_length_in_a_step_counts_as_one_turn_and_is_reported():
    turn = turn_cost(loops(""))
    assert (turn.host_syncs, turn.launches, turn.bytes_moved, turn.unknown_loops) == (3, 3, 2 + 800, 1)
    assert count_unknown_loops(loops("")) == 2


def test_an_asynchronous_pair_is_one_launch_and_a_callback_is_a_wait():
    text = entry("""
      %x = bf16[4,8]{1,0} parameter(0)
      %start = (bf16[4,8]{1,0}, /*index=1*/bf16[32,8]{1,0}) all-gather-start(%x), dimensions={0}
      %done = bf16[32,8]{1,0} all-gather-done(%start)
      ROOT %print = () custom-call(), custom_call_target="xla_ffi_python_gpu_callback" """)
    cost = program_cost(text)
    assert (cost.launches, cost.bytes_moved, cost.host_syncs) == (1, 64 + 512, 1)


def test_text_that_has_no_step_is_refused():
    with pytest.raises(ValueError, match="no ENTRY"):
        program_cost(jax.jit(jnp.negative).lower(1.0).as_text())
    with pytest.raises(ValueError, match="no loop"):
        turn_cost(entry("  ROOT %x = f32[] parameter(0)"))


def closed_forms(place):
    """Compiles small programs for `place`, and checks each. Scalars and indices take the tolerance."""

    def compiled(function, *shapes):
        arguments = (jax.ShapeDtypeStruct(shape, jnp.float32, sharding=place) for shape in shapes)
        return jax.jit(function, donate_argnums=0).lower(*arguments).compile().as_text()

    def about(size):
        return pytest.approx(size, rel=0.001)

    square, size = (512, 512), 4 * 512 * 512
    fused = program_cost(compiled(lambda x, y: jnp.sin(x) * y + 1, square, square))
    assert (fused.launches, fused.bytes_moved, fused.host_syncs) == (1, 3 * size, 0)

    def scan(x, layers):
        return jax.lax.scan(lambda x, layer: (jnp.sin(x) + layer, None), x, layers)[0]

    text = compiled(scan, square, (5, *square))
    scanned = program_cost(text)
    assert (scanned.bytes_moved, scanned.host_syncs, count_unknown_loops(text)) == (about(5 * 3 * size), 0, 0)

    def write(cache, new, at):
        return jax.lax.dynamic_update_index_in_dim(cache, new, at.astype(int), 0)

    assert program_cost(compiled(write, (64, *square), square, ())).bytes_moved == about(2 * size)

    text = compiled(lambda x, n: jax.lax.fori_loop(0, n.astype(int), lambda _, x: jnp.sin(x), x), square, ())
    turn = turn_cost(text)
    assert (turn.bytes_moved, turn.host_syncs, count_unknown_loops(text)) == (about(2 * size), 1, 1)


def test_programs_compiled_for_this_device():
    closed_forms(jax.sharding.SingleDeviceSharding(jax.devices()[0]))


@pytest.mark.compiler
@pytest.mark.slow
def test_programs_compiled_for_an_h100():
    if not (os.environ.get("CI") or importlib.util.find_spec("jax_cuda13_plugin")):
        pytest.skip("needs the `cuda` or the `plan` extra")
    script = """
import jax
from diffusiongemma_jax.profiling.hardware import Hardware
from tests.profiling.test_cost import closed_forms

closed_forms(jax.NamedSharding(jax.sharding.Mesh(Hardware("h100", 1).devices(), ["one"]), jax.P()))
"""
    environment = os.environ | {"XLA_FLAGS": "", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[2], check=True)
