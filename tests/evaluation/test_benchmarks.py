import itertools
import json
import math

import numpy as np
import pytest
from scipy import stats

import diffusiongemma_jax as dg
from diffusiongemma_jax.core.settings import DataSettings, EvalSettings
from diffusiongemma_jax.evaluation import intervals
from diffusiongemma_jax.evaluation.problems import open_problems
from diffusiongemma_jax.evaluation.text import unigram_entropy
from diffusiongemma_jax.sampling.outputs import Timing
from diffusiongemma_jax.tasks import Gsm8k, MultipleChoice, Problem
from diffusiongemma_jax.tasks.code import submission
from tests.support import MOE


class Scripted:
    config = MOE

    def __init__(self, *replies):
        self.replies = replies

    def generate_timed(self, prompts):
        assert len(prompts) == len(self.replies)
        return [dg.Output(text, [4, 1], [len(text)], len(text), "stop") for text in self.replies], Timing(0, 0, 1)


def problems(tmp_path, name, text, **settings):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return open_problems(EvalSettings(data=str(tmp_path / name), **settings), DataSettings())


def test_the_mean_interval_of_one_seed_is_students():
    values = np.random.default_rng(0).normal(size=9)
    assert intervals.mean_interval(values) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    assert intervals.mean_interval([3.0]) is None and intervals.mean_interval([2, 2]) == [2, 2]


@pytest.mark.parametrize("between_seeds", [0, 0.05, 0.5])
def test_intervals_over_seeds_and_problems_cover_the_truth(between_seeds):
    rng = np.random.default_rng(1)
    tables = (
        rng.normal(size=60) + between_seeds * rng.normal(size=(3, 1)) + rng.normal(size=(3, 60)) for _ in range(600)
    )
    assert 0.91 < np.mean([low < 0 < high for low, high in map(intervals.mean_interval, tables)]) < 0.995


def test_the_ratio_interval_covers_the_truth():
    rng = np.random.default_rng(2)
    found = [intervals.ratio_interval(rng.poisson(3 * size), size) for size in rng.integers(1, 30, (500, 50))]
    assert 0.92 < np.mean([low < 3 < high for low, high in found]) < 0.98


def test_agreeing_on_a_few_problems_is_not_certainty():
    assert intervals.accuracy_gain_interval([0] * 30) == pytest.approx([-0.1, 0.1])


@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_counts_subsets(k):
    chances = [np.mean([min(some) < right for some in itertools.combinations(range(5), k)]) for right in (0, 2, 5)]
    assert intervals.pass_at_k([0, 2, 5], 5, k) == pytest.approx(np.mean(chances))


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("So she has $1,200.", True),
        ("#### 1200\nNext, 7 more", True),
        ("\\boxed{1{,}200} in 3 days", True),
        ("#### 1. Add up\nThat is 1200.00", True),
        ("1200 less 5 is 1195", False),
        ("-1200", False),
        ("", False),
    ],
)
def test_gsm8k_reads_the_final_number(reply, right):
    assert Gsm8k().is_correct(Problem("?", "2 * 600 = <<2*600=1200>>1200\n#### 1,200"), reply) == right


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("A cat is not a dog. Answer: C", "C"),
        ("Answer: A. No, the answer is **(B)**.", "B"),
        ("\\boxed{\\text{D}}", "D"),
        ("B) the second", "B"),
        ("A guess is all that I have", None),
        ("The answer I prefer is unclear", None),
    ],
)
def test_multiple_choice_reads_the_last_stated_letter(reply, letter):
    assert [one for one in "ABCDI" if MultipleChoice().is_correct(Problem("?", one), reply)] == list(letter or "")


def test_gpqas_right_answer_is_shuffled_among_the_others(tmp_path):
    header = "Pre-Revision Question,Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Incorrect Answer 3\n"
    rows = "".join(f'old,"What is\n{number}?",right,no,never,nope\n' for number in range(200))
    asked = [case.problem for case in problems(tmp_path, "a.csv", header + rows, task="multiple_choice").cases]
    assert all(one.prompt.startswith("What is\n") and f"\n{one.answer}) right\n" in one.prompt for one in asked)
    assert stats.chisquare([sum(one.answer == letter for one in asked) for letter in "ABCD"]).pvalue > 0.001


@pytest.mark.parametrize("task", ["gsm8k", "multiple_choice", "livecodebench"])
def test_an_empty_question_is_refused(tmp_path, task):
    row = {"question": " ", "question_content": " ", "question_id": 1, "choices": ["a", "b"], "answer": "1"}
    with pytest.raises(dg.UsageError, match=r"line 1.*question"):
        problems(tmp_path, "a.jsonl", json.dumps(row), task=task)


def test_the_shuffle_does_not_depend_on_how_a_question_was_saved():
    row = {"correct_answer": "a", **{f"incorrect_answer_{number}": number for number in range(20)}}
    asked = (MultipleChoice().read_row(Problem(text), row) for text in ("A café?", "A\xa0cafe\u0301? "))
    assert len({one.prompt.partition("\n")[2] for one in asked}) == 1


def test_samples_give_pass_at_k_and_a_split_by_difficulty(tmp_path):
    text = "prompt,answer,Level\na,yes,10\nb,yes,9\nc,yes,10\n"
    benchmark = problems(tmp_path, "a.csv", text, task="exact_match", samples=2, difficulty_column="level")
    scores, replies, _, each = benchmark.run(Scripted("yes", "no", "yes", "no", "no", "yes"))
    assert (scores["n"], scores["accuracy"], scores["pass_at_2"], each) == (3, 0.5, 2 / 3, [0.5, 0, 1])
    split = [(one["difficulty"], one["n"], one["accuracy"], one["effective_steps"]) for one in scores["by_difficulty"]]
    assert split == [(9, 1, 0, 2), (10, 2, 0.75, 2.75)]
    assert [(one["problem"], one["sample"], one["correct"]) for one in replies[2:4]] == [(2, 0, True), (0, 1, False)]


def test_a_users_verifier_sees_the_record_and_its_failure_is_no_wrong_answer(tmp_path):
    dg.register("reward", "long_enough")(lambda prompt, reply, record: len(reply) >= int(record["least"]))
    benchmark = problems(tmp_path, "a.csv", "prompt,least\na,2\nb,5\n", verifier="long_enough")
    assert benchmark.run(Scripted("abc", "abc")).each == [1, 0]
    with pytest.raises(dg.UsageError, match=r"ValueError.*line 3"):
        problems(tmp_path, "b.csv", "prompt,least\na,2\nb,many\n", verifier="long_enough").run(Scripted("a", "b"))


def test_partial_credit_is_not_a_right_answer(tmp_path):
    dg.register("reward", "as_told")(lambda prompt, reply, record: float(reply))

    def run(*replies, **settings):
        return problems(tmp_path, "a.txt", "a\nb\nc\n", verifier="as_told", **settings).run(Scripted(*replies))

    assert run("1", "0.5", "0").each == run("5", "0", "-1").each == [1, 0, 0]
    assert run("1", "0.5", "0", verifier_threshold=0.0).each == [1, 1, 0]
    assert run("1", "0.5", "0").scores["mean_score"] == 0.5 and "mean_score" not in run("1", "1", "0").scores
    with pytest.raises(dg.UsageError, match="--verifier_threshold"):
        run("7", "2", "0")


@pytest.mark.parametrize("task", ["", "gsm8k"])
def test_a_task_is_a_verifier_by_its_name(tmp_path, task):
    benchmark = problems(tmp_path, "a.csv", "prompt,answer\na,18\nb,18\n", verifier="gsm8k", task=task)
    assert benchmark.run(Scripted("So 18.", "\\boxed{7}, not 18")).each == [1, 0]


def test_a_generator_that_fails_fails_the_evaluation(tmp_path):
    with pytest.raises(AssertionError):
        problems(tmp_path, "a.csv", "prompt,answer\na,b\n", task="exact_match").run(Scripted())


def test_code_is_saved_for_livecodebench_and_never_run(tmp_path):
    rows = [{"question_id": name, "question_content": "Print it.", "starter_code": ""} for name in ("b", "a")]
    benchmark = problems(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows)), task="livecodebench", samples=2)
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    found = benchmark.run(
        Scripted(f"```\nold\n```\nBetter:\n```python\n{code}```", "none", "```py\ncut off", "```\nx\n```")
    )
    expected = [{"question_id": "a", "code_list": ["", "x\n"]}, {"question_id": "b", "code_list": [code, ""]}]
    assert submission(found.replies) == expected and found.scores["accuracy"] is None
    assert not (tmp_path / "ran").exists()


def test_unigram_entropy():
    assert (unigram_entropy([7] * 9), unigram_entropy([1, 1, 2, 3])) == pytest.approx((0, 1.5 * math.log(2)))


@pytest.mark.slow
def test_eval_saves_the_replies_that_python_gives(cli, tiny_run, tmp_path):
    flags = ["eval", f"--checkpoint={tiny_run}", "--limit=3", "--samples=2", f"--replies={tmp_path}/a.jsonl"]
    (scores,), found = cli.json(*flags), dg.evaluate(tiny_run, limit=3, samples=2)
    saved = list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))
    assert saved == found["replies"] and saved[0]["tokens"] != saved[3]["tokens"] and scores["n"] == 3
    cli.refuses(*flags, saying="nothing is overwritten")
    cli.refuses(*flags[:2], "--task=livecodebench", saying="--submission")


@pytest.mark.slow
def test_text_scores_each_byte_once_and_judges_samples_beside_their_entropy(cli, tiny_run, tmp_path):
    text = "Naïve 12 café"
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    flags = ["eval", f"--checkpoint={tiny_run}", "--task=text", f"--data={tmp_path}/a.txt", f"--judge={tiny_run}"]
    (scores,) = cli.json(*flags, '--task_args={"window_tokens": 6, "draws": 2}')
    lm = dg.load(tiny_run)
    tokens = lm.tokenizer.for_plain_text(True).prompt(text)
    logits = np.asarray(lm.encoder_logits(tokens), float)[:-1]
    nats = (np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), tokens[1:]]).sum()
    assert scores["n"] == 3 and scores["ar_bits_per_byte"] == pytest.approx(nats / math.log(2) / 15, rel=1e-4)
    assert {"bits_per_byte_ci95", "sample_perplexity", "sample_entropy", "reference_entropy"} <= scores.keys()
