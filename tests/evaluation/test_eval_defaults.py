import dataclasses
import json
import shutil

import pytest

from diffusiongemma_jax.checkpoints.sources import open_source
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.settings import DataSettings, EvalSettings
from diffusiongemma_jax.data.datasets import DatasetBuilder
from diffusiongemma_jax.evaluation.benchmarks import open_benchmark
from diffusiongemma_jax.model import ModelConfig
from diffusiongemma_jax.tasks import Sudoku
from diffusiongemma_jax.tasks.task import nth_problem
from diffusiongemma_jax.text.byte_tokenizer import ByteTokenizer

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


@pytest.mark.parametrize("is_stored", [True, False])
def test_eval_counts_the_puzzles_that_the_runs_generator_could_have_made(cli, run, tmp_path, is_stored):
    stored = run / "trained_on.npz"
    stored.rename(stored if is_stored else tmp_path / "elsewhere")
    puzzles = [nth_problem(Sudoku(4, 4, 11), split, index).prompt for split in ("train", "test") for index in range(4)]
    too_hard = nth_problem(Sudoku(4, 12, 12), "train", 0).prompt
    (tmp_path / "a.txt").write_text("\n".join([*puzzles, too_hard]).replace("0", "."))
    assert "4 of the 9 are among" in cli("eval", f"--checkpoint={run}", f"--data={tmp_path}/a.txt")[1]
    assert open_benchmark(EvalSettings(limit=20), open_source(run)).trained_on == 0


@pytest.mark.parametrize(("task", "column"), [("exact_match", "question"), ("text", "text")])
def test_eval_counts_what_was_trained_on_without_the_training_file(run, tmp_path, task, column):
    def records(*texts):
        return [{column: text} | ({} if task == "text" else {"answer": "1"}) for text in texts]

    data = DataSettings(write(tmp_path / "a.jsonl", records("one", "two", "three")), heldout_fraction=0.0)
    DatasetBuilder(data, ByteTokenizer(), ModelConfig(), 0, 0).build().trained_on.save(run)
    settings = EvalSettings(task, data=write(tmp_path / "a.jsonl", records("two ", "four", "one", "five", "six")))
    assert open_benchmark(settings, open_source(run)).trained_on == 2


def test_a_reasoning_task_gets_room_unless_the_run_chose_a_length_for_it(tiny_run, tmp_path):
    settings = EvalSettings("gsm8k", data=write(tmp_path / "a.jsonl", [{"question": "1 + 1?", "answer": "2"}]))

    def limit(context=8192, trained_for="", own=256):
        source = open_source(tiny_run)
        config = dataclasses.replace(source.config, max_context=context)
        changes = {"data": DataSettings(task=trained_for), "sampler": SamplerSettings(max_new_tokens=own)}
        benchmark = open_benchmark(settings, dataclasses.replace(source, config=config, **changes))
        return benchmark.sampler_defaults.get("max_new_tokens", own)

    assert limit() == limit(trained_for="gsm8k") == limit(own=64) == 1024
    assert limit(trained_for="gsm8k", own=64) == 64 and limit(own=4096) == 4096 and 560 < limit(context=600) <= 592


def test_an_expected_response_is_compared_without_its_thought(tiny_run, tmp_path):
    class Thinking(ByteTokenizer):
        def thought_in(self, response):
            return response.partition("|")[::2]

    settings = EvalSettings("exact_match", data=write(tmp_path / "a.jsonl", [{"prompt": "?", "answer": "Hmm.|2"}]))
    (case,) = open_benchmark(settings, dataclasses.replace(open_source(tiny_run), tokenizer=Thinking())).cases
    assert case.problem.answer == "2"
