import csv
import json
import os
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))

# Run before a notebook's own cells. The models learn nothing, but every line is executed.
SHRINK = """
import diffusiongemma_jax as dg

def train(config, workdir, full=dg.train):
    if not config.init:
        config.model.num_layers = 1
    config.train.update(steps=2, batch_size=2, eval_examples=0)
    return full(config, workdir)

def evaluate(src, full=dg.evaluate, **options):
    return full(src, **options | {"limit": 8})

def sweep(config, workdir, full=dg.sweep):
    config.eval.limit = 8
    return full(config, workdir)

dg.train, dg.evaluate, dg.sweep = train, evaluate, sweep
"""


def code_cells(path):
    return [cell for cell in json.loads(path.read_text(encoding="utf-8"))["cells"] if cell["cell_type"] == "code"]


@pytest.fixture(scope="module")
def execute(tmp_path_factory):
    if not os.environ.get("CI"):
        pytest.importorskip("nbclient")
    import nbclient
    import nbformat

    folder = tmp_path_factory.mktemp("notebooks")

    def run(*cells):
        book = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
        nbclient.NotebookClient(book, resources={"metadata": {"path": folder}}).execute(env=environment)
        return [output for cell in book.cells for output in cell.outputs], folder

    return run


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_is_stored_with_the_outputs_of_one_whole_run(path):
    cells = code_cells(path)
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any(output["output_type"] == "error" for output in outputs)


@pytest.mark.extended
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_and_draws_a_plot(execute, path):
    outputs, folder = execute(SHRINK, *("".join(cell["source"]) for cell in code_cells(path)))
    assert any("image/png" in output.get("data", {}) for output in outputs)
    for table in folder.glob("runs/*/results.csv"):
        assert {row["status"] for row in csv.DictReader(table.read_text().splitlines())} == {"done"}


@pytest.mark.extended
def test_editing_a_component_in_a_cell_changes_its_identity(execute):
    cell = """
import dataclasses
from diffusiongemma_jax.core import registry

@registry.register("schedule", "mine")
@dataclasses.dataclass
class Mine:
    power: float = 2.0
    def __call__(self, t):
        return 1 - t**self.power

print(registry.source_fingerprint("schedule", "mine"))
"""
    outputs, _ = execute(cell, cell + "# again", cell.replace("2.0", "3.0"), cell.replace("1 - t", "(1 - t)"))
    first, again, *edited = (output["text"] for output in outputs)
    assert first == again and len({first, *edited}) == 3
