import json
import random
import signal
import subprocess
import sys
import time

import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.sampling.generation import Generator
from diffusiongemma_jax.tasks import Sudoku
from diffusiongemma_jax.tasks.task import nth_problem

pytestmark = pytest.mark.slow

TASK = Sudoku(4, 4, 11)


@pytest.fixture
def commands(tiny_run, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(nth_problem(TASK, "test", index).prompt for index in range(20)))
    shared = [f"--checkpoint={tiny_run}", "--max_steps=3", "--json"]
    return {
        "sample": ["sample", f"--prompts={tmp_path}/a.txt", *shared],
        "eval": ["eval", f"--data={tmp_path}/a.txt", "--limit=10", "--samples=2", *shared],
    }


@pytest.fixture
def stop_after(monkeypatch):
    """Interrupts generation after some replies, and lists those that were generated."""
    as_finished, generated = Generator.as_finished, []

    def set_limit(count):
        def limited(*arguments):
            for index, output in as_finished(*arguments):
                if len(generated) == count:
                    raise KeyboardInterrupt
                generated.append(index)
                yield index, output

        monkeypatch.setattr(Generator, "as_finished", limited)
        return generated

    return set_limit


@pytest.mark.parametrize("name", ["sample", "eval"])
def test_a_stopped_command_generates_only_what_is_missing_and_gives_the_same_file(
    cli, commands, stop_after, tmp_path, name
):
    flags, file, journal = commands[name], tmp_path / "out.jsonl", tmp_path / "out.jsonl.unfinished"
    assert cli(*flags, f"--replies={tmp_path}/whole.jsonl")[0] == 0
    for count in sorted(random.Random(name).sample(range(1, 20), 3)):
        generated = stop_after(count)
        assert cli(*flags, f"--replies={file}")[0] == 130 and len(file.read_text().splitlines()) == count
        for cut in (file, journal):  # as when a process dies in the middle of a write
            cut.write_bytes(cut.read_bytes() + cut.read_bytes().splitlines()[-1][:30])
    kept = file.read_bytes()
    cli.refuses(*flags, f"--replies={file}", "--seed=1", saying="differs in the sampler")
    assert file.read_bytes() == kept
    file.write_text("My own notes")
    cli.refuses(*flags, f"--replies={file}", saying="nothing is overwritten")
    assert file.read_text() == "My own notes"
    file.write_bytes(kept)
    journal.write_bytes(journal.read_bytes().replace(b'"forwards": ', b'"forwards": 1', 1).replace(b"date", b"gate", 1))
    stop_after(None)
    code, _, err = cli(*flags, f"--replies={file}")
    assert code == 0 and "damaged" in err and "20 of 20 replies" in err
    assert len(generated) == 21 and file.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.txt", "out.jsonl", "whole.jsonl"]


def test_sample_resumes_without_a_file_and_says_what_was_cut(cli, commands, stop_after):
    flags = [*commands["sample"], "--max_new_tokens=3"]
    _, whole, err = cli(*flags)
    cut = sum(json.loads(line)["finish_reason"] == "length" for line in whole.splitlines())
    assert f"{cut} of 20 replies were cut off" in err
    generated = stop_after(13)
    _, partial, _ = cli(*flags)
    stop_after(None)
    assert partial and whole.startswith(partial) and cli(*flags)[1] == whole and sorted(generated) == list(range(20))


def test_replies_outlast_a_verifier_that_fails(cli, commands, stop_after, tmp_path):
    dg.register("reward", "fragile")(lambda prompt, reply, record: 1 / 0)
    flags = [*commands["eval"], "--verifier=fragile", f"--replies={tmp_path}/out.jsonl"]
    cli.refuses(*flags, saying="ZeroDivisionError")
    assert [json.loads(line)["correct"] for line in (tmp_path / "out.jsonl").open()] == [None] * 20
    dg.register("reward", "fragile")(lambda prompt, reply, record: 1)
    stop_after(0)
    (scores,) = cli.json(*flags)
    assert scores["accuracy"] == 1 and scores["tokens_per_second"] > 0


@pytest.mark.extended
def test_a_killed_process_resumes(cli, commands, tmp_path):
    flags, file = [*commands["eval"], "--samples=60"], tmp_path / "out.jsonl"
    assert cli(*flags, f"--replies={tmp_path}/whole.jsonl")[0] == 0
    command = [sys.executable, "-m", "diffusiongemma_jax", *flags, f"--replies={file}"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (file.exists() and file.stat().st_size):
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert cli(*flags, f"--replies={file}")[0] == 0 and file.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
