import os

# Before JAX starts: eight simulated devices, and no LLVM optimisation, as compiling takes longer than running.
PLATFORM = os.environ["JAX_PLATFORMS"] = os.environ.get("DIFFUSIONGEMMA_TEST_PLATFORM", "cpu")
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if PLATFORM != "cpu":
    # The workers share one accelerator, a resumed run is compared bit for bit, and the references need full float32.
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_deterministic_ops=true"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"

import json
from pathlib import Path

import jax
import pytest

from diffusiongemma_jax import UsageError
from diffusiongemma_jax.cli.main import main
from diffusiongemma_jax.parallel.mesh import Backend
from diffusiongemma_jax.parallel.runtime import AUTOMATIC_DTYPES, cache_compilations

pytest.register_assert_rewrite("tests.support")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("exhaustive"):
            item.add_marker(pytest.mark.extended)


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """One cache for all the workers, and never the user's own. It starts empty, unless one is named to be shared."""
    base = tmp_path_factory.getbasetemp()
    fresh = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    os.environ["XDG_CACHE_HOME"] = os.environ.get("DIFFUSIONGEMMA_TEST_CACHE", str(fresh))
    cache_compilations()


@pytest.fixture(scope="module", autouse=True)
def few_memory_maps():
    """Each loaded program maps some memory, and XLA crashes at Linux's default limit of 65,530 maps in a process."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()


@pytest.fixture(scope="session", autouse=PLATFORM != "cpu")
def on_an_accelerator():
    """Keeps the tests in float32, which their tolerances assume, and skips those that need more devices."""
    create = Backend.create

    def create_or_skip(*arguments):
        try:
            return create(*arguments)
        except UsageError as error:
            pytest.skip(str(error))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Backend, "create", create_or_skip)
        patch.setitem(AUTOMATIC_DTYPES, jax.default_backend(), "float32")
        yield


@pytest.fixture
def compilations():
    """Collects an entry for each program that JAX lowers, whether or not the disk cache has it."""
    events = []

    def listen(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


class Cli:
    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *arguments):
        self.capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        return code, *self.capsys.readouterr()

    def json(self, *arguments):
        code, out, err = self(*arguments, "--json")
        assert code == 0, err
        return [json.loads(line) for line in out.splitlines()]

    def refuses(self, *arguments, saying):
        code, out, err = self(*arguments)
        message = err.splitlines()[-1] if err else ""
        assert (code, out) == (2, ""), err
        assert message.startswith("error: ") and saying in message and len(message) < 600, err


@pytest.fixture
def cli(capsys):
    return Cli(capsys)


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """Six steps of a tiny MoE model on 4×4 Sudoku. Copy it before changing it."""
    from tests.support import tiny_train_flags

    workdir = tmp_path_factory.mktemp("tiny") / "run"
    assert main([*tiny_train_flags(workdir), "--json"]) == 0
    return workdir


@pytest.fixture(scope="session")
def stage_two_flags(tmp_path_factory, tiny_run):
    from tests.support import RL, STAGE_TWO_CONFIG, config_flags

    config = tmp_path_factory.mktemp("config") / "mine.py"
    config.write_text(STAGE_TWO_CONFIG)

    def make(workdir, changes=RL):
        return ["train", f"--config={config}", f"--workdir={workdir}", *config_flags({"init": tiny_run} | changes)]

    return make


@pytest.fixture(scope="session")
def stage_two_run(tmp_path_factory, stage_two_flags):
    """Four steps of SD·RL from `tiny_run`, with a user's reward."""
    workdir = tmp_path_factory.mktemp("stage_two") / "run"
    assert main([*stage_two_flags(workdir), "--json"]) == 0
    return workdir
