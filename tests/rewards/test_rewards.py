"""The built-in rewards, and what happens when a reward of the user's fails."""

import ast
import json
import random
import threading
import time
from fractions import Fraction

import numpy as np
import pytest

from diffusiongemma_jax import UsageError, load_config, register, rewards
from diffusiongemma_jax.core.registry import run_user_file
from diffusiongemma_jax.core.settings import DataSettings, RewardSettings
from diffusiongemma_jax.data.prompts import Prompt
from diffusiongemma_jax.rewards.calls import RewardError
from diffusiongemma_jax.rewards.scorer import Scorer
from diffusiongemma_jax.tasks import Countdown, Problem
from diffusiongemma_jax.tasks.countdown import calculate

PLUGIN = """
import os, threading, time
import diffusiongemma_jax as dg
from diffusiongemma_jax.rewards import batched

LOCK = threading.Lock()  # It cannot be pickled.

@dg.register("reward", "moody")
def moody(prompt, reply, record):
    with LOCK:
        print("chatter")
        record["Bonus Points"].append(1)
    if reply == "raise":
        return 1 / 0
    while reply == "hang":
        try:
            time.sleep(10)
        except Exception:
            pass
    if reply == "crash":
        os._exit(7)
    odd = {"nan": float("nan"), "none": None, "text": "1", "huge": 10**400}
    return odd.get(reply, len(reply) + sum(record["bonus_points"]))

@dg.register("reward", "moody_batch")
@batched
def moody_batch(prompts, replies, records):
    return list(map(moody, prompts, replies, records))
"""
PROMPTS = [Prompt(f"line {n}", np.ones(1), json.dumps([f"p{n}", {"bonus_points": [10 * n]}])) for n in range(3)]


@pytest.fixture
def scorer(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    run_user_file(tmp_path / "mine.py")
    made = []

    def make(weights, **options):
        made.append(Scorer(RewardSettings(weights, **options)))
        return made[-1]

    yield make
    for one in made:
        one.close()


def by_pythons_parser(node):
    if isinstance(node, ast.Constant):
        return Fraction(node.value)
    if isinstance(node, ast.UnaryOp):
        return -by_pythons_parser(node.operand)
    left, right = by_pythons_parser(node.left), by_pythons_parser(node.right)
    return (
        left / right
        if isinstance(node.op, ast.Div)
        else {ast.Add: left + right, ast.Sub: left - right, ast.Mult: left * right}[type(node.op)]
    )


def test_arithmetic_agrees_with_pythons_parser():
    rng = random.Random(0)

    def expression(depth):
        if not depth or rng.random() < 0.2:
            return str(rng.randint(0, 12))
        form = rng.choice(["{} + {}", "{}-{}", "{}*{}", "{} / {}", "({}-{})", "-({}+{})"])
        return form.format(expression(depth - 1), expression(depth - 1))

    for text in (expression(4) for _ in range(500)):
        try:
            expected = by_pythons_parser(ast.parse(text, mode="eval").body)
        except ZeroDivisionError:
            expected = None
        found = calculate(text)
        assert (found and found.value) == expected, text


@pytest.mark.parametrize(
    "text", ["", "9**9**9", "1+", "(1", "1)", "1 2", "1.5", "1//2", "２", "2²", "(" * 5000, "__import__('os')", "2(3)"]
)
def test_anything_but_arithmetic_is_no_answer(text):
    assert calculate(text) is None


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("30-(100-93)", 1),
        ("30+100-93=37\n93 + 30 − 100 = 23\n", 1),
        ("So <answer>1</answer>, no: <answer> 93+30-100 </answer>\nDone.", 1),
        ("30+100-93=23", 0),
        ("93+30-100=23\n30+100-93=37", 0),
        ("23", 0),
        ("93+30-100+30-30", 0),
    ],
)
def test_countdown_checks_the_last_answer_in_each_form_of_record(reply, score):
    assert rewards.countdown("100,93,30=23", reply, {}) == score
    assert rewards.countdown("30,100,93", reply, {"response": "23"}) == score
    assert rewards.countdown("Make 23.", reply, {"nums": [30, 100, 93], "target": 23}) == score
    assert rewards.countdown("Make 23.", reply, {"nums": "[30, 100, 93]", "target": "23"}) == score


def test_generated_countdown_has_true_working_of_several_lengths():
    task, rng = Countdown(), random.Random(0)
    problems = [task.generate(rng) for _ in range(200)]
    for problem in problems:
        assert task.is_correct(problem, problem.answer) and task.read(problem) == problem
        for expression, value in (line.split("=") for line in problem.answer.splitlines()):
            assert by_pythons_parser(ast.parse(expression, mode="eval").body) == int(value)
    assert {len(problem.answer.splitlines()) for problem in problems} == {1, 2, 3}
    assert task.read(Problem("30, 100, 93", "23")) == Problem("100,93,30=23")


@pytest.mark.parametrize(
    ("reply", "response", "score"),
    [
        ("It costs $1,234.50.", "3 × 4\n#### 1234.5", 1),
        ("18 at first, so 20", "18", 0),
        ("pages 3-5", "5", 1),
        ("x = −5", "-5", 1),
        ("a loss of -$5", "5", 0),
        ("1,2,3", "3", 1),
        ("about .5", "1/2", 1),
        ("1/0", "0", 0),
        ("0.00001", "1e-05", 1),
        ("5", "1e-05", 0),
        (r"\boxed{-\frac{1}{2}}", "-0.5", 1),
        (r"\frac{3}{2}", r"\frac{1}{2}", 0),
        ("–5", "-5", 1),
        ("9" * 9000, "9", 0),
        ("no idea", "0", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_final_number(reply, response, score):
    assert rewards.final_number("", reply, {"response": response}) == score


def test_exact_match_and_sudoku_and_records_that_they_cannot_score():
    assert [rewards.exact_match("", reply, {"response": "a b"}) for reply in (" a b\n", "a  b")] == [1, 0]
    assert [rewards.sudoku("0234341221434321", reply, {}) for reply in ("1234341221434321", "2234341221434321")] == [
        1,
        0,
    ]
    for reward in (rewards.exact_match, rewards.final_number, rewards.sudoku, rewards.countdown):
        with pytest.raises(ValueError, match=r"needs|has|is numbers"):
            reward("Hello", "Hi", {})


@pytest.mark.parametrize("workers", [0, 2])
def test_rewards_are_weighted_and_each_call_has_its_own_record(scorer, workers, capfd):
    scores = scorer({"moody": 2, "moody_batch": -0.5, "sudoku": 0}, workers=workers).score(PROMPTS, ["", "a", "bb"] * 2)
    expected = np.array([[1, 2], [13, 11], [22, 23]])
    np.testing.assert_array_equal(scores.by_name["moody"], expected)
    np.testing.assert_array_equal(scores.total, 1.5 * expected)
    assert scores.by_name.keys() == {"moody", "moody_batch"} and capfd.readouterr().out == ""


FAILURES = {
    "raise": r"raised ZeroDivisionError at .*mine.py, line 14",
    "hang": "did not return within 0.3 s",
    "nan": "returned nan",
    "none": "returned None",
    "text": "returned '1'",
    "huge": "returned 1000",
}


@pytest.mark.parametrize("name", ["moody", "moody_batch"])
@pytest.mark.parametrize("reply", FAILURES)
def test_a_failure_names_its_example_or_drops_its_group(scorer, name, reply):
    replies = ["a", "b", "c", reply, "e", "f"]
    with pytest.raises(RewardError, match=f"line 1: the reward '{name}' {FAILURES[reply]}.*'p1'.*'{reply}'"):
        scorer({name: 1}, timeout=0.3).score(PROMPTS, replies)
    scores = scorer({name: 1}, timeout=0.3, on_error="drop").score(PROMPTS, replies)
    assert scores.counted.all(1).tolist() == [True, False, True] and scores.total.tolist() == [[2, 2], [0, 0], [22, 22]]


def test_a_worker_that_hangs_or_dies_is_replaced(scorer):
    scores = scorer({"moody": 1}, timeout=2, on_error="drop", workers=1).score(PROMPTS, ["hang", "crash", "c"])
    assert scores.total.ravel().tolist() == [0, 0, 22]
    with pytest.raises(RewardError, match=r"line 1: .* ended its process \(exit code 7\)"):
        scorer({"moody": 1}, workers=2).score(PROMPTS, ["a", "crash", "c"])


def test_a_closure_can_be_timed_outside_the_main_thread(scorer):
    bonus, results = 5, []
    register("reward", "closure")(lambda prompt, reply, record: len(reply) + bonus)
    thread = threading.Thread(target=lambda: results.append(scorer({"closure": 1}).score(PROMPTS[:1], ["ab"])))
    thread.start()
    thread.join()
    assert results[0].total.tolist() == [[7]]


def test_what_cannot_be_a_reward_is_refused(scorer):
    register("reward", "two")(lambda prompt, reply: 0)
    register("reward", "one_for_all")(rewards.batched(lambda prompts, replies, records: 1.0))
    for weights, saying in [({"two": 1}, "must take"), ({"sudok": 1}, "'sudoku'"), ({"sudoku": "a"}, "finite number")]:
        with pytest.raises(UsageError, match=saying):
            scorer(weights)
    with pytest.raises(RewardError, match="not a score for each"):
        scorer({"one_for_all": 1}).score(PROMPTS, ["a", "b", "c"])
    with pytest.raises(UsageError, match="built in"):
        register("reward", "sudoku")(lambda prompt, reply, record: 1)


def test_a_reward_cannot_turn_the_time_limit_into_a_score(scorer):
    @register("reward", "forgiving")
    def forgiving(prompt, reply, record):
        try:
            time.sleep(10)
        except BaseException:
            return 0.0

    with pytest.raises(RewardError, match="did not return"):
        scorer({"forgiving": 1}, timeout=0.05).score(PROMPTS[:1], ["a"])


def test_a_batch_that_fails_only_as_a_whole_has_still_failed(scorer):
    register("reward", "cramped")(rewards.batched(lambda prompts, replies, records: [1.0] * min(len(replies), 2)))
    register("reward", "by_index")(rewards.batched(lambda prompts, replies, records: dict(enumerate(replies))))
    with pytest.raises(RewardError, match="on 3 replies from here on, but not on fewer"):
        scorer({"cramped": 1}).score(PROMPTS, ["a", "b", "c"])
    for name in ("cramped", "by_index"):
        assert not scorer({name: 1}, on_error="drop").score(PROMPTS, ["a", "b", "c"]).counted.any()


def test_a_worker_runs_the_config_as_it_was_loaded(scorer, tmp_path):
    (path := tmp_path / "scaled.py").write_text(
        "import diffusiongemma_jax as dg\nSCALE = [1]\n"
        "@dg.register('reward', 'scaled')\ndef scaled(prompt, reply, record): return SCALE[0]\n"
        "def get_config(text):\n    SCALE[0] = int(text)\n    return dg.load_config('sdrl')\n"
    )
    load_config(f"{path}:5")
    path.write_text("This is no longer Python.")
    assert scorer({"scaled": 1}, workers=1).score(PROMPTS[:1], ["a"]).total.tolist() == [[5]]


TASK_PLUGIN = """
import dataclasses
import diffusiongemma_jax as dg

@dg.register("task", "shout")
@dataclasses.dataclass(frozen=True)
class Shout:
    end: str = "!"

    def read(self, problem):
        return problem._replace(answer=problem.answer + self.end)

    def is_correct(self, problem, reply):
        return reply == problem.answer and reply.endswith(self.end)
"""


@pytest.mark.parametrize("workers", [0, 1])
def test_any_task_is_a_reward_by_its_name(scorer, tmp_path, workers):
    (tmp_path / "shout.py").write_text(TASK_PLUGIN)
    run_user_file(tmp_path / "shout.py")
    prompts = [Prompt("line 1", np.ones(1), json.dumps([[{"role": "user", "content": "2³?"}], {"response": "8"}]))]
    scores = scorer({"shout": 1, "math": 2}, workers=workers).score(prompts, ["8!", r"\boxed{2^3}", "9^9^9^9"])
    assert scores.by_name["shout"].tolist() == [[1, 0, 0]] and scores.by_name["math"][0, 1:].tolist() == [1, 0]


def test_the_runs_own_task_rewards_with_its_arguments_and_reads_nothing_twice(scorer, tmp_path):
    (tmp_path / "shout.py").write_text(TASK_PLUGIN)
    run_user_file(tmp_path / "shout.py")
    own = Scorer(RewardSettings({"shout": 1}), DataSettings(task="shout", task_args={"end": "?"}))
    prompts = [Prompt("line 1", np.ones(1), json.dumps(["Say it.", {"response": "hi?"}]))]
    assert own.score(prompts, ["hi?", "hi??", "hi?!"]).total.tolist() == [[1, 0, 0]]
    with pytest.raises(UsageError, match="never run"):
        scorer({"livecodebench": 1})
