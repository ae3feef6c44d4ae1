import csv
import os
from pathlib import Path

import pytest

pytestmark = pytest.mark.extended
NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))


@pytest.fixture(scope="module")
def execute(tmp_path_factory):
    if not os.environ.get("CI"):
        pytest.importorskip("nbclient")
    import nbclient
    import nbformat

    folder = tmp_path_factory.mktemp("notebooks")

    def run(*cells, path=None):
        book = (
            nbformat.read(path, 4) if path else nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
        )
        environment = os.environ | {"DIFFUSIONGEMMA_SMALL": "1", "JAX_NUM_CPU_DEVICES": "1"}
        nbclient.NotebookClient(book, resources={"metadata": {"path": folder}}).execute(env=environment)
        return [output for cell in book.cells for output in cell.get("outputs", ())], folder

    return run


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_and_draws_a_plot(execute, path):
    outputs, folder = execute(path=path)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    for table in folder.glob("runs/*/results.csv"):
        assert {row["status"] for row in csv.DictReader(table.read_text().splitlines())} == {"done"}


def test_editing_a_part_in_a_cell_changes_its_identity(execute):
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
