import linecache
import os
import py_compile
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.core import identity, registry
from diffusiongemma_jax.rewards import calls
from diffusiongemma_jax.studies.folder import StudyFolder
from diffusiongemma_jax.studies.inputs import Inputs

PLUGIN = """
import json, numpy
import diffusiongemma_jax as dg
{top}

@dg.register("reward", "mine")
def mine(prompt, reply, record):
    {body}
"""
FILES = {
    "leaf.py": "VALUE = 1\n",
    "middle.py": "from leaf import VALUE\n",
    "kit/__init__.py": "",
    "kit/relative.py": "def value():\n    from .deep.end import VALUE\n    return VALUE\n",
    "kit/deep/end.py": "VALUE = 1\n",
    "kit/unused.py": "VALUE = 1\n",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_COMPONENTS", {kind: dict(parts) for kind, parts in registry._COMPONENTS.items()})
    monkeypatch.syspath_prepend(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    yield tmp_path
    for name in list(sys.modules):
        if name.partition(".")[0] in ("leaf", "middle", "kit"):
            del sys.modules[name]


def edit_unseen_by_bytecode(path):
    """The size and the time stay, and they are all that Python checks."""
    py_compile.compile(path)
    before = path.stat()
    path.write_text(path.read_text().replace("1", "2"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("top", "body", "edited"),
    [
        ("import leaf", "return leaf.VALUE", "leaf.py"),
        ("from middle import VALUE", "return VALUE", "leaf.py"),
        ("", "import middle; return middle.VALUE", "leaf.py"),
        ("", "from kit import relative; return relative.value()", "kit/deep/end.py"),
        ("import importlib", "return importlib.import_module('leaf').VALUE", "leaf.py"),
        ("found = __import__('le' + 'af')", "return found.VALUE", "leaf.py"),
    ],
)
def test_a_parts_fingerprint_follows_the_code_that_runs(project, top, body, edited):
    (project / "plugin.py").write_text(PLUGIN.format(top=top, body=body))

    def load():
        registry.run_user_file(project / "plugin.py")
        fingerprint = registry.source_fingerprint("reward", "mine")
        value = registry.lookup("reward", "mine")("", "", {})
        assert registry.source_fingerprint("reward", "mine") == fingerprint  # A lazy import has now been made.
        return fingerprint, value

    first, value = load()
    edit_unseen_by_bytecode(project / "kit/unused.py")
    assert value == 1 and load() == (first, 1)
    edit_unseen_by_bytecode(project / edited)
    assert registry.source_fingerprint("reward", "mine") == first  # The old code is still the one that is loaded.
    second, value = load()
    assert value == 2 and second != first


def scored(project, study):
    """The score of the plugin in `project`, newly loaded, with the `Inputs` of a point and their record."""
    registry.run_user_file(project / "plugin.py")
    (score,) = calls.call(registry.lookup("reward", "mine"), [calls.Attempt('["", {}]', "")])
    folder = StudyFolder(study)
    folder.begin({})
    inputs = Inputs([("reward", "mine")], folder)
    return score, inputs, inputs.record()


@pytest.mark.parametrize(
    ("top", "body"),
    [
        ("from leaf import PATH; VALUE = int(PATH.read_text())", "return VALUE"),
        ("import leaf", "return float(numpy.loadtxt(leaf.PATH))"),
        ("import leaf", "return leaf.read_once()"),
        ("", "import middle; return middle.VALUE"),
    ],
)
def test_a_points_inputs_are_the_files_that_its_parts_read(project, tmp_path_factory, top, body):
    (project / "plugin.py").write_text(PLUGIN.format(top=top, body=body))
    (project / "middle.py").write_text("import leaf\nVALUE = int(leaf.PATH.read_text())\n")
    (project / "leaf.py").write_text(
        "import functools, pathlib\n"
        "PATH = pathlib.Path(__file__).with_suffix('.txt')\n"
        "read_once = functools.cache(lambda: int(PATH.read_text()))\n"
    )
    (project / "leaf.txt").write_text("1")
    score, inputs, first = scored(project, project / "study")
    code = registry.source_fingerprint("reward", "mine")
    assert score == 1 and list(first["files"]) == [str(project / "leaf.txt")] and inputs.are_as(first)
    assert registry.has_read_files("reward", "mine")
    (project / "leaf.txt").write_text("22")
    assert not inputs.are_as(first)
    score, inputs, second = scored(project, project / "study")
    assert score == 22 and inputs.are_as(second)
    assert registry.source_fingerprint("reward", "mine") == code  # It is what a run needs to resume.
    copy = shutil.copytree(project, tmp_path_factory.mktemp("copy") / "project")
    assert not scored(copy, copy / "study")[1].are_as(second)


def test_a_score_from_a_files_old_content_is_never_current(project):
    (project / "plugin.py").write_text(PLUGIN.format(top="import leaf", body="return leaf.VALUE"))
    (project / "leaf.py").write_text(f"import pathlib\nVALUE = int(pathlib.Path(r'{project}/value').read_text())\n")
    (project / "value").write_text("1")
    _, inputs, _ = scored(project, project / "study")
    (project / "value").write_text("22")
    assert not inputs.are_as(inputs.record())


@pytest.mark.parametrize(
    "write",
    [
        "CACHE.write_text(text)",
        "NEW.write_text(text); NEW.replace(CACHE)",
        "thread = threading.Thread(target=lambda: CACHE.write_text(text)); thread.start(); thread.join()",
    ],
)
def test_a_cache_that_another_worker_writes_is_no_input(project, write):
    top = "import pathlib, threading\nCACHE = pathlib.Path(__file__).with_name('cache'); NEW = CACHE.with_name('new')"
    body = f"text = CACHE.read_text() + '!'\n    if text == 'miss!': {write}\n    return 1"
    (project / "plugin.py").write_text(PLUGIN.format(top=top, body=body))
    (project / "cache").write_text("hit")
    _, inputs, of_reader = scored(project, project / "study")
    (project / "cache").write_text("miss")
    assert not inputs.are_as(of_reader)
    _, _, of_writer = scored(project, project / "study")
    assert of_writer == {} and inputs.are_as(of_reader)


def test_a_partial_counts_the_file_that_gave_its_arguments(project):
    (project / "leaf.py").write_text("def scaled(prompt, reply, record, by):\n    return by\n")
    found = set()
    for by in (1, 2):
        (project / "plugin.py").write_text(
            "import functools, leaf, diffusiongemma_jax as dg\n"
            f"dg.register('reward', 'mine')(functools.partial(leaf.scaled, by={by}))\n"
        )
        registry.run_user_file(project / "plugin.py")
        found.add(registry.source_fingerprint("reward", "mine"))
    assert len(found) == 2


def test_a_notebooks_part_counts_what_it_uses_from_other_cells(project, monkeypatch):
    notebook = types.ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", notebook)

    def run(cell):
        name = f"<cell {hash(cell)}>"
        monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(True), name))
        exec(compile(cell, name, "exec"), vars(notebook))
        return "mine" in registry.names("reward") and registry.source_fingerprint("reward", "mine")

    run("LIMIT = 1\ndef short(reply):\n    import leaf\n    return len(reply) < LIMIT\n")
    first = run(PLUGIN.format(top="", body="return short(reply)"))
    assert run("unrelated = 3") == first
    changed = [run("LIMIT = 2")]
    edit_unseen_by_bytecode(project / "leaf.py")
    changed += [run(""), run("def short(reply):\n    return True\n")]
    assert len({first, *changed}) == 4


def test_bytecode_that_ran_in_place_of_an_edit_is_refused(project):
    edit_unseen_by_bytecode(project / "leaf.py")
    (project / "script.py").write_text(PLUGIN.format(top="import leaf", body="return leaf.VALUE"))
    environment = os.environ | {"PYTHONPATH": str(Path(dg.__file__).parent.parent)}
    done = subprocess.run([sys.executable, project / "script.py"], capture_output=True, text=True, env=environment)
    assert done.returncode and "predates the last edit of" in done.stderr


def test_the_packages_fingerprint_follows_its_code_and_not_its_place(tmp_path, monkeypatch):
    here = identity.package_fingerprint.__wrapped__()
    copy = shutil.copytree(identity._ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(identity, "_ROOT", copy)
    assert identity.package_fingerprint.__wrapped__() == here
    with (copy / "sampling/rules.py").open("a") as file:
        file.write("LIMIT = 1\n")
    assert identity.package_fingerprint.__wrapped__() != here
