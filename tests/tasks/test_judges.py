"""Each task's verdicts, which are also its reward's, on replies that are ordinary, odd and hostile."""

import json
import os
import random
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest

from diffusiongemma_jax import rewards
from diffusiongemma_jax.rewards.calls import Attempt, call_within, checked_reward
from diffusiongemma_jax.tasks import Countdown, Gsm8k, Math, MultipleChoice, Problem, Sudoku, symbolic
from diffusiongemma_jax.tasks.code import submission
from diffusiongemma_jax.tasks.letters import chosen_letter

# A stored answer, the replies that are right, and those that are wrong.
NUMBERS = [
    (
        "3 × 4800 = 14400\n#### 14,400",
        [
            *(r"They pay $14{,}400$.", r"\boxed{14,\!400}", r"\boxed{14\,400}", "It is 14 400 euros.", "14\u202f400"),
            *(r"\boxed{\$14,400.00}", r"\boxed{\textbf{14400}}", r"\boxed{1.44 \times 10^{4}}", r"\fbox{14400}"),
            *(r"\boxed{120^2}", r"\boxed{3 \times 4800 = 14400}", "**14,400**", r"\boxed{14.4 \text{ thousand}}"),
        ],
        [r"\boxed{14}", r"\boxed{400}", r"\boxed{14, 400}", "14.400", r"\boxed{14400 \text{ million}}"],
    ),
    (
        "#### 24",
        [
            *(r"\boxed{24 \text{ cm}^2}", "The area is 24 cm^2.", "So 24 m².", r"It is $24\,\mathrm{m}^2$", "24 m$^2$"),
            *(r"\boxed{24^\circ}", r"\boxed{24\%}", r"\boxed{24 red hats}", r"\boxed{\text{He has 24 hats}}", "２４"),
            *(r"\boxed{x = 24}", r"\boxed{24}, not 9", r"\boxed{9}. No: \boxed{24}", "#### 24 hats\nNext, 3 more"),
            *("Answer: 24\n\nThat took 3 steps.", "The answer is 24, because 4 times 6.", r"\boxed{\sqrt{576}}"),
            *(
                "<answer>\n6 bags of 4 are 24 hats\n</answer> 1",
                r"It is 24. \boxed{...}",
                r"\boxed{4!}",
                "It is 24!",
                "<answer>boxed{24}</answer>",
                "\\boxed{24\n</answer>",
                r"\boxed{24m}",
                r"\boxed{24^{\text{th}}}",
                r"\boxed{24 \frac{\text{km}}{\text{h}}}",
            ),
            *("#### 2. Add\nThat is 24", r"\[ 4 \times 6 = \$24 \]", "From $5 up to $24.", r"\boxed{24 \text{ km/h}}"),
            *("Answer: 4 bags of 6 make 24.", r"\boxed{24} and so \boxed{24}", r"\boxed{4(6)}", r"$\boxed{24}$ in 2"),
            *(
                r"\boxed{\approx 24}",
                "Answer:\n1. Multiply.\nWe get 24",
                r"\boxed{\frac{48}{2}}",
                r"\boxed{24\text{m}}",
            ),
        ],
        [
            *(r"\boxed{9}, not 24", r"\boxed{\sqrt{24}}", r"It is $\sqrt{24}$.", "It is √24", "It is sqrt(24)", "2^24"),
            *(r"\boxed{24\pi}", r"It is 24\pi.", r"\boxed{24x}", r"\boxed{24ab}", r"\boxed{24^2}", r"\boxed{24!}"),
            *(r"\boxed{24 + 1}", r"\boxed{24 \text{ or } 25}", r"\boxed{9} or \boxed{24}", r"\boxed{x=9, y=24}", "-24"),
            *(r"\boxed{24 \text{ h } 30 \text{ min}}", r"\boxed{x < 24}", r"\boxed{\text{not } 24}", "So it is 3,24"),
            *(r"\boxed{20(4)}", r"\boxed{20 4}", "Then we take 3 + 24", r"\boxed{24\frac{1}{2}}", "", r"\boxed{24 i}"),
            *(
                r"\boxed{\frac{x}{24}}",
                r"\boxed{24 \text{ and a half}}",
                r"\boxed{\pm 24}",
                "It opens at 9:24",
                "It is 23 or 24.",
                "It is not 24.",
                "It is log 24",
                "It is 24x",
            ),
        ],
    ),
    (
        "#### 4.25",
        [r"\boxed{4\frac{1}{4}}", r"\boxed{4 \tfrac14}", "It takes 4 1/4 hours.", "4¼", r"\boxed{4{,}25}", "17/4"],
        [r"\boxed{\frac{1}{4}}", "4.3", r"\boxed{4}"],
    ),
    (
        "#### 36",
        [
            *(
                "The final answer is $36 for the 4 pens.",
                "The answer is 36 dollars, after 4 days.",
                "Answer: 36 (9 * 4)",
            ),
            *("The answer is 36 (9 * 4).", "**Answer:** 36 dollars per day from 4 pens", "**Final Answer:**\n- 36"),
            *(r"\boxed{4}. Wait, that is wrong. The final answer is 36.", "#### 4\nOops, the answer is 36, not 4."),
            *(r"\boxed{36}. Wait, if the answer is 4, it fails.", r"\boxed{36}. Wait, yes, the answer is right."),
            *(
                "The answer is 9 * 4 = 36 pens in 4 boxes.",
                "Answer: 4 boxes with 9 each make 36",
                "It rose from 4 to 36",
            ),
            *(
                "The answer is 4 (5 + 4) = 36",
                "Answer:\n- 4 boxes\n- 36 pens",
                "The answer is 4 at first, but then 36.",
            ),
            *(r"The answer is $\mathbf{36}$ km over 4 days.", "Answer: 4 pens per box are sold.\nThat is 36."),
        ],
        [
            *("It is between 35 and 36", "It is between $35.50 and $36.", "It takes 35 to 36 days", "She earns $36k"),
            *("The answer is 36, or 37.", "The answer is 36 to 40.", "The answer is 36 hours 5 minutes", "So $36M."),
            *(
                "The answer is 36 + 4.",
                "The answer is 36, 37",
                r"\boxed{36}. Actually, the answer is 4.",
                "Answer: - 36",
            ),
        ],
    ),
    (
        "#### 45000",
        [
            "She earns $45k.",
            "Answer: 45,000 dollars a year for 2 jobs",
            "The answer is 45000 every 2 years.",
            r"\boxed{\$45K}",
            "The answer is $45k after 2 years.",
        ],
        ["45", "$45M"],
    ),
    ("#### 10.25", [r"\boxed{\dfrac{41}{4}}"], [r"\boxed{4\frac{1}{4}}"]),
    ("-2.5", [r"\boxed{-2\frac12}", r"\boxed{-\$2.50}", r"\boxed{\frac{-5}{2}}", r"\boxed{- 2.5}", "$−2.5$"], ["2.5"]),
    ("1/3", ["0.333333", r"\boxed{\frac13}"], ["0.33", "3"]),
    ("0.30000000000000004", ["0.3"], ["0.31"]),
    ("0.0000002", ["2e-7"], ["0.0000001", r"\boxed{0}"]),
    ("40%", ["40", "0.4", r"\boxed{40\%}"], ["0.4%"]),
    ("3 x 4 = <<3*4=12>>12", ["12", "3/25 or 12%"], ["4"]),
    (r"The sum is $5 + 7 = 12$.", ["12"], ["7"]),
    ("x = 12", ["12 hats"], [r"\boxed{y = 12}"]),
    ("minus 12", ["-12"], ["12"]),
    ("2 750", ["2750"], ["750"]),
    ("$1.2 million", ["1,200,000"], ["1.2"]),
    ("She had 9, and ate 2, so 7 are left.", ["7"], ["9"]),
    (r"3\sqrt{5}", [r"\boxed{3\sqrt5}", r"\boxed{\sqrt{45}}", "It is 3√5.", r"So $3 \sqrt{5}$ cm."], ["5", "3", "6.7"]),
]
FORMULAS = [
    (r"So $x$ is $\boxed{\frac{\pi}{4}}$ in all 3 cases.", [r"\boxed{\pi/4}", r"It is \(\frac14 \pi\)."], ["4"]),
    ("(x+1)(x-3)", [r"\boxed{x^2 - 2x - 3}", "The answer is x^2-2x-3."], [r"\boxed{x^2+2x-3}"]),
    ("4,-1", [r"\boxed{-1, 4}", r"$\boxed{4}$ and $\boxed{-1}$", r"\boxed{4 \text{ or } -1}"], [r"\boxed{-1}"]),
    (r"\left( 5, \frac{1}{2} \right)", [r"\boxed{(5, 0.5)}"], [r"\boxed{(0.5, 5)}"]),
    (r"(-\infty, 3]", [r"\boxed{\left(-\infty,3\right]}", r"\boxed{x \le 3}"], [r"\boxed{(-\infty, 3)}"]),
    (
        r"\begin{pmatrix} 1/2 \\ 3 \end{pmatrix}",
        [r"\boxed{\begin{bmatrix} 0.5 \\ 3 \end{bmatrix}}"],
        [r"\boxed{\begin{pmatrix} 3 \\ 1/2 \end{pmatrix}}"],
    ),
    (r"\text{Odd}", [r"\boxed{odd}", "odd", "The answer is odd."], [r"\boxed{\text{even}}", r"\boxed{dod}"]),
    (r"\text{(D)}", [r"\boxed{D}"], [r"\boxed{A}"]),
    ("y = 3x - 1", [r"\boxed{y = -1 + 3x}"], [r"\boxed{y = 3x}"]),
    ("north", [r"\boxed{\text{North}}"], [r"\boxed{thorn}"]),
    ("no", [r"\boxed{No}", r"\boxed{no}. Wait, yes, the answer is right."], [r"\boxed{on}"]),
    ("PQRS", [r"\boxed{\text{PQRS}}"], [r"\boxed{SRQP}"]),
    ("north, west", [r"\boxed{\text{west and north}}"], [r"\boxed{thorn, stew}"]),
    ("ab", [r"\boxed{ba}", r"\boxed{b \cdot a}"], [r"\boxed{a}"]),
    ("xyz", [r"\boxed{zxy}"], [r"\boxed{xy}"]),
    ("3,3,5", [r"\boxed{5, 3, \frac{6}{2}}"], [r"\boxed{3,5}", r"\boxed{3,5,5}", r"\boxed{\{3,5\}}"]),
    ("3,5,5", [r"\boxed{3}, \boxed{5} and \boxed{5}"], [r"\boxed{3} and \boxed{5}"]),
    ("3,5", [r"\boxed{5,3}"], [r"\boxed{3,3,5}"]),
    ("-7,250", [r"\boxed{-7, 250}", r"\boxed{250, -7}", r"\boxed{-7250}"], [r"\boxed{7, 250}", r"\boxed{250}"]),
    (r"7,\!250", [r"\boxed{7250}"], [r"\boxed{7, 250}"]),
    (r"\emptyset", [r"\boxed{\varnothing}", r"\boxed{∅}", r"\boxed{\{\}}"], [r"\boxed{0}"]),
    (r"\text{7:15 p.m.}", [r"\boxed{7:15 \text{ p.m.}}", r"\boxed{07:15 PM}"], [r"\boxed{7:15 \text{ a.m.}}"]),
    (r"7:15 \text{ p.m.}", [r"\boxed{\text{7:15 pm}}"], [r"\boxed{7:15 \text{ a.m.}}", r"\boxed{14:30 \text{ p.m.}}"]),
    ("x=7", [r"\boxed{7}", "So it is 7."], [r"\boxed{8}"]),
    (r"\sin^2 x", [r"\boxed{1 - \cos^2 x}"], [r"\boxed{\cos^2 x}"]),
    (r"\frac{1}{2^{70}}", [r"\boxed{4^{-35}}"], [r"\boxed{2^{-71}}"]),
    ("ab + bc + 2", [r"\boxed{2 + b(a + c)}"], ["2"]),
    ("3m", [r"\boxed{m \cdot 3}"], [r"\boxed{3}"]),
    ("132_4", [r"\boxed{132_{4}}", r"\boxed{132}"], [r"\boxed{132_5}"]),
    (r"2\sqrt{2} \text{ cm}", [r"\boxed{\sqrt{8}}"], [r"\boxed{2}"]),
    (r"2 \pm \sqrt{3}", [r"\boxed{2-\sqrt3, 2+\sqrt3}"], [r"\boxed{2+\sqrt3}"]),
]


def misjudged(task, name, stored, right, wrong):
    problem, reward = task.read(Problem("How much?", stored)), checked_reward(name)
    verdicts = {reply: task.is_correct(problem, reply) for reply in [stored, *right, *wrong]}
    assert all(reward("How much?", reply, {"response": stored}) == verdicts[reply] for reply in verdicts)
    return [reply for reply in verdicts if verdicts[reply] == (reply in wrong)]


@pytest.mark.parametrize("row", NUMBERS, ids=lambda row: row[0][-12:])
def test_numbers(row):
    assert misjudged(Gsm8k(), "final_number", *row) == []
    assert misjudged(Gsm8k(), "gsm8k", *row) == misjudged(Math(), "math", *row) == []


@pytest.mark.parametrize("row", FORMULAS, ids=lambda row: row[0][-12:])
def test_formulas(row):
    assert misjudged(Math(), "math", *row) == []


def test_any_spelling_of_a_number_has_its_value():
    rng = random.Random(0)
    frames = [r"\boxed{%s}", r"So $%s$ it is.", r"After 2 days: \(\boxed{%s \text{ kg}}\), of 9", "#### %s", "Thus %s."]
    for _ in range(400):
        whole, bottom, sign = rng.randrange(1, 10 ** rng.randint(1, 9)), rng.choice([2, 4, 5, 8]), rng.choice([1, -1])
        part = Fraction(rng.randrange(1, bottom), bottom)
        tails = [rf"\frac{{{part.numerator}}}{{{part.denominator}}}", f" {part}", str(float(part))[1:]]
        digits = f"{whole:,}".replace(",", rng.choice(["", ",", "{,}", r",\!", r"\,", " "]))
        reply = rng.choice(frames) % (rng.choice("-−") * (sign < 0) + digits + rng.choice(tails))
        value = sign * (whole + part)
        verdicts = [Gsm8k().is_correct(Problem("?", str(one)), reply) for one in (value, -value, sign * whole, part)]
        assert verdicts == [True, False, False, False], reply


def test_millions_are_a_unit_only_where_the_question_counts_in_them():
    questions = ["Of $9 million, 3 million are spent. What is left?", "What is 9 - 3?"]
    assert [Gsm8k().is_correct(Problem(one, "6"), "$6 million") for one in questions] == [True, False]


@pytest.mark.parametrize(
    "stored",
    [
        *("3,75", "#### 3,75", "It costs 3,75 euros.", "1.250,50", "(12)", "The change is (12).", "12-", "3-5", "9:30"),
        *("#VALUE!", "#N/A", "#DIV/0!", "#####", "Err:502", "NaN", "2031-04-05", "4/5/2031", "5-Apr", "1/0", "12k"),
        *(
            "4 or 5",
            "2 hours 15 minutes",
            "12 34",
            "many",
            "\frac{1}{2}",
            "=B2+1",
            "Add 2 and 3.\n#### unknown",
            "",
            None,
        ),
    ],
)
def test_a_stored_number_that_would_be_a_guess_is_refused(stored):
    with pytest.raises(ValueError, match="answer"):
        Gsm8k().read(Problem("?", stored))
    with pytest.raises(ValueError, match="answer"):
        rewards.final_number("?", "5", {"response": stored})


@pytest.mark.parametrize(
    ("reply", "is_right"),
    [
        ("<answer>\n\\boxed{(9 - 3) \\times 7}\n</answer>", True),
        (r"So $\boxed{7 \cdot \left(9-3\right) = 42}$ works." + "\nDone.", True),
        (r"\boxed{7(9-3)}", True),
        ("\\[\n[9 - 3] × 7 = 42\n\\]", True),
        (r"(9-3)*7 = \boxed{42}", True),
        ("<answer>\n(9-3)*7 = \\boxed{42}\n</answer>", True),
        ("**Answer:** `42 = (9-3)*7`.", True),
        (r"\boxed{(9-3)*7}, or rather \boxed{9*3+7}", False),
        (r"\boxed{9 + 3 \times 7 = 42}", False),
        (r"\boxed{6 \times 7}", False),
        (r"\boxed{42}", False),
        ("(9-3)*7=42\nDone!", True),
        ("So (9-3)*7 is 42.\n\nThat uses 9, 7 and 3.\nThe result is 42.", True),
        ("(9-3)*7=42\n9*3+7 is 42\nDone!", False),
        ("(9-3)*7=42\n9^3+7=42", False),
        ("(9-3)*7=42\n\\boxed{no solution}", False),
    ],
)
def test_countdown_in_latex_and_markdown(reply, is_right):
    assert Countdown().is_correct(Problem("9,7,3=42"), reply) == rewards.countdown("9,7,3=42", reply, {}) == is_right


def test_a_problem_has_the_generators_prompt_however_it_is_written():
    task = Countdown()
    for seed in range(20):
        made = task.generate(random.Random(seed))
        numbers, target = made.prompt.split("=")
        row = {"nums": [int(number) for number in reversed(numbers.split(","))], "target": int(target)}
        worded = task.read(task.read_row(Problem("Reach it in 2 steps."), row))
        assert task.canonical(worded) == task.question_in(row) == made.prompt and task.can_generate(worded)
        assert task.read_row(Problem(made.prompt, target), row) == Problem(made.prompt)
    assert task.question_in({"nums": [1, 2]}) is None
    puzzle = Sudoku().generate(random.Random(0)).prompt
    listed = Problem(f"p7 {puzzle.replace('0', '.')} 2.5")
    assert Sudoku().canonical(listed) == puzzle and Sudoku().can_generate(listed)


def test_countdown_divides_in_latex_and_reads_a_problem_in_words():
    problem = Countdown().read(Countdown().read_row(Problem("Make 5."), {"nums": [2, 8, 18], "target": 5}))
    assert problem.prompt == "Make 5.\n\n18,8,2=5"
    replies = [r"\boxed{\dfrac{18-8}{2}}", r"\boxed{(18-8) \div 2}", r"\boxed{\frac{2}{18-8}}"]
    assert [Countdown().is_correct(problem, reply) for reply in replies] == [True, True, False]
    assert Countdown().can_generate(problem) and not Countdown(largest=10).can_generate(problem)


@pytest.mark.parametrize(
    ("letter", "replies"),
    [
        (
            "C",
            [
                *("Answer: C\nAnswer A ignores friction.", "Answer: C\n\nOne might say the answer is A.", "answer: c"),
                *(
                    r"Answer: \text{C}",
                    r"$\boxed{\textbf{(C)}}$",
                    "**Answer:** (c) the moon",
                    "<answer>C</answer>",
                    "c",
                ),
                *("Answer: A\nWait, that is wrong. The answer is C.", "Answer: A\nAnswer: C", "Final answer:\n\n**C**"),
                *("The answer is C. If the answer is B, it would sink.", "Answer: C, and D is too small", "Answer：Ｃ"),
                *("Answer: C. The answer is a bit odd.", "The correct option is C", "A) no\nB) no\nC is correct."),
                *(
                    "Let me see.\nC",
                    "C) the moon",
                    "Answer: C\n\nThe wrong answer: B",
                    "Answer: C, I think",
                    "Answer C",
                    "Answer: C\nAnswer: D would be wrong.",
                    "Answer:\nA) no\nB) no\nThe answer is C",
                    r"Answer: C, as \boxed{x = 3}",
                    "Option C",
                    *(
                        "The answer is the moon (C).",
                        "Answer: The moon (C)",
                        "Answer: It is C",
                        "Answer: I think it is C",
                    ),
                    *(
                        "Answer: A moon (C), not the sun (D)",
                        "Answer: Start with (A).\nThe answer is C",
                        "Answer:\n- C",
                    ),
                    *("Answer: A\nAnswer: the moon (option C)", "Answer: C\nFinal answer: 5 volts (V)"),
                ),
                "Answer: C\nA) is too small, and B) too large.",
            ],
        ),
        ("A", ["Answer: A because it floats", "The answer is a.", "Answer: A (a trout)", "A. A trout"]),
        (
            None,
            [
                *(
                    "Answer: A or C",
                    "Answer: (A) or (C)",
                    "The answer is A, C",
                    r"\boxed{A} or \boxed{C}",
                    "Answer: A/C",
                ),
                *(
                    "Answer: B and D",
                    r"\boxed{\text{A or C}}",
                    "Answer: A cat",
                    "The answer is not B",
                    "Answer: I forget",
                ),
                *(
                    "A) one\nB) two",
                    "Answer: C++",
                    "A or C",
                    "A) or C)",
                    "Answer: Both",
                    "Answer: A) tin or C) zinc",
                    "A or C is correct",
                    *("Answer: the sun (B) or the moon (C)", "The answer is not the sun (B).", "Answer: It is not B"),
                    *("Answer: I think it is B or C", "Answer: the sun (B) is wrong", "Answer: the value of f(B)"),
                    "A is correct. B is correct.",
                ),
            ],
        ),
    ],
)
def test_the_chosen_letter(letter, replies):
    assert [reply for reply in replies if chosen_letter(reply) != letter] == []
    for reply in replies:
        assert [one for one in "ABCD" if rewards.multiple_choice("?", reply, {"response": one})] == list(letter or "")


METALS = ["tin", "lead", "it's zinc"]


@pytest.mark.parametrize(
    ("answer", "row"),
    [
        *((answer, {"choices": METALS}) for answer in ("B", "(b)", "1", "1.0", "lead", "Lead")),
        ("2", {"choices": METALS, "labels": [1, 2, 3]}),
        (None, {"choices": {"text": METALS, "label": ["1", "2", "3"]}, "answerkey": "2"}),
        (
            None,
            {
                "choices": [{"label": label, "text": text} for label, text in zip("XYZ", METALS, strict=True)],
                "gold": "Y",
            },
        ),
        ("B", {"options": {"A": "tin", "B": "lead", "C": "it's zinc", "D": None}}),
        (None, {"endings": METALS, "label": "1"}),
        (None, {"options": METALS, "correct_answer": "lead"}),
        *(("B", {"choices": cell}) for cell in (json.dumps(METALS), repr(METALS), "['tin' 'lead'\n \"it's zinc\"]")),
        *((answer, {"choices": ["A. tin", "B. lead", "C. it's zinc"]}) for answer in ("B", "1", "lead", "B. lead")),
        *((answer, {"choices": ["(b) lead", "(c) it's zinc", "(a) tin"]}) for answer in ("B", "0", "lead")),
        ("B", {"a": "tin", "b": "lead", "c": "it's zinc", "d": ""}),
        ("lead", {"option_c": "it's zinc", "option_a": "tin", "option_b": "lead"}),
        (None, {"ending0": "tin", "ending1": "lead", "ending2": "it's zinc", "label": 1}),
    ],
)
def test_each_layout_of_choices_gives_the_same_problem(answer, row):
    problem = MultipleChoice(instruction="").read_row(Problem("Heaviest?", answer), row)
    assert problem == Problem("Heaviest?\n\nA) tin\nB) lead\nC) it's zinc", "B")


@pytest.mark.parametrize(
    ("answer", "row", "meanings"),
    [
        ("1", {"choices": ["1", "5", "9"]}, {"text": "A", "from_0": "B", "from_1": "A"}),
        ("A", {"choices": ["O", "AB", "A"]}, {"text": "C", "letter": "A"}),
        ("2", {"choices": ["2", "4"], "labels": ["1", "2"]}, {"text": "A", "label": "B"}),
        ("1", {"choice1": "tin", "choice2": "lead"}, {"from_0": "B", "from_1": "A"}),
        ("0", {"choices": ["tin", "lead"], "labels": [1, 0], "answer": 0}, {"from_0": "A", "label": "B"}),
        ("A", {"choices": ["B) tin", "A) lead"], "labels": ["A", "B"]}, {"letter": "A", "label": "B"}),
        ("3", {"choices": METALS}, {"from_1": "C"}),
        ("0", {"choices": METALS, "labels": [1, 2, 3]}, {"from_0": "A"}),
    ],
)
def test_an_answer_that_could_mean_two_choices_needs_its_format(answer, row, meanings):
    with pytest.raises(ValueError, match="answer_format"):
        MultipleChoice().read_row(Problem("?", answer), row)
    asked = {name: MultipleChoice(answer_format=name).read_row(Problem("?", answer), row) for name in meanings}
    assert {name: problem.answer for name, problem in asked.items()} == meanings


def test_an_initial_is_no_letter_of_a_choice():
    problem = MultipleChoice(instruction="").read_row(Problem("?", "A"), {"choices": ["E. coli", "A. niger"]})
    assert problem == Problem("?\n\nA) E. coli\nB) A. niger", "A")


@pytest.mark.parametrize(
    "columns", [{"choices": METALS}, {"a": "tin", "b": "lead"}, {"correct_answer": "lead", "distractor1": "tin"}]
)
def test_the_reward_refuses_a_question_that_was_asked_without_its_choices(columns):
    record = {"response": "B", **columns}
    for prompt in ("Is tin or lead heavier?", [{"role": "user", "content": "Heaviest?"}]):
        with pytest.raises(ValueError, match=r"data\.task=multiple_choice"):
            checked_reward("multiple_choice")(prompt, "B", record)
    for prompt in ("Heaviest?\nA) tin\nB) lead", "Heaviest? A - tin, B - lead, C - it's zinc"):
        assert checked_reward("multiple_choice")(prompt, "B", record) == 1


def test_an_integer_beside_choices_that_are_strings_is_an_index():
    assert MultipleChoice().read_row(Problem("?", "1"), {"choices": ["1", "5"], "answer": 1}).answer == "B"


@pytest.mark.parametrize(
    "row",
    [
        *({"choices": cell} for cell in ("tin, lead", "['a', 'b' 'c']", "['a' ... 'z']", "[1 2]", "[print(1), 2]")),
        *({"choices": cell} for cell in ([["a"], ["b"]], ["a", None], ["a"], "[" * 100_000, 7)),
        {"choices": METALS, "labels": [1, 0, 0]},
        {"a": "tin", "b": "", "c": "zinc"},
        {"hint": "none"},
    ],
    ids=lambda row: str(row)[:40],
)
def test_choices_that_cannot_be_read_are_refused(row):
    with pytest.raises(ValueError, match="choice"):
        MultipleChoice().read_row(Problem("?", "A"), row)


HOSTILE = [
    *(rf"\boxed{{{formula}}}" for formula in ("9^9^9^9", "9^{9^{9^9}}", "100000!", "(9!)!", "1e999999999", "1/0")),
    *(rf"\boxed{{{opening * count}1{closing * count}}}" for opening, closing in ("()", "{}") for count in (300, 10**5)),
    *(piece * (200_000 // len(piece)) for piece in ("9", "{", " ", "\n", "1,", "1 ", "$", "\\", r"\(", r"\text{", "#")),
    *(
        piece * (200_000 // len(piece))
        for piece in (r"\boxed{", r"\boxed{1},", "<answer>", "answer: a ", "#### ", "```a")
    ),
    *(piece * (200_000 // len(piece)) for piece in ("if answer is 1 ", "answer: x y (", "1+\n", r"\boxed{1} wait ")),
    *(rf"\boxed{{2 {piece * (900 // len(piece))}#}}" for piece in ("a ", "abc ", ",000", r"\text{a}", "-")),
]


def test_no_reply_can_hang_a_judge_or_make_it_fail():
    """A judge that hung would never let this finish. None of them is in the main thread."""
    problems = [
        (Gsm8k(), Problem("?", "17")),
        (Math(), Problem("?", r"\sqrt{17}")),
        (Countdown(), Problem("9,7,3=42")),
        (MultipleChoice(), Problem("?", "B")),
        (Sudoku(), Problem("0" * 16)),
    ]
    with ThreadPoolExecutor(1) as thread:
        for task, problem in problems:
            assert not any(thread.map(task.is_correct, [problem] * len(HOSTILE), HOSTILE))
    assert set(submission([{"answer": "a", "text": reply} for reply in HOSTILE])[0]["code_list"]) == {""}


ENDLESS = r"\boxed{\binom{10^{30}}{10^{29}} + \Gamma(99999999999)}"


@pytest.mark.slow
def test_a_formula_past_the_limit_is_wrong_and_the_next_is_judged():
    with ThreadPoolExecutor(2) as threads:
        verdicts = threads.map(Math().is_correct, [Problem("?", "8")] * 2, [ENDLESS, r"\boxed{2^3}"])
    assert list(verdicts) == [False, True] and Math().is_correct(Problem("?", "8"), r"\boxed{\sqrt{64}}")


def test_an_interrupted_or_killed_comparison_spoils_no_other():
    def outcome(seconds, reply):
        return call_within(seconds, rewards.math, [Attempt(json.dumps(["?", {"response": "27"}]), reply)])

    assert "did not return" in outcome(0.05, ENDLESS)
    assert outcome(600, r"\boxed{3^3}") == [1]
    os.kill(symbolic._idle[-1].process.pid, signal.SIGKILL)
    assert outcome(600, r"\boxed{\sqrt{729}}") == [1]


WATCH_THE_COMPILER = r"""
import sys
import sympy
from diffusiongemma_jax.tasks import symbolic_worker

seen = []
sys.addaudithook(lambda event, args: event == "compile" and "73019" in str(args[0]) and seen.append(args[0]))
if sys.argv[1] == "guarded":
    symbolic_worker.forbid_evaluating_text()
for formula in ("73019", "73019.5 + 1", "73019e2", r"\variable{print(73019)}", r"\gcd(\text{print(73019)}, 2)"):
    symbolic_worker.compare("x + 1", formula)
print(len(seen))
"""


@pytest.mark.slow
def test_nothing_that_a_model_wrote_is_compiled():
    def compiled(mode):
        return int(subprocess.run([sys.executable, "-c", WATCH_THE_COMPILER, mode], capture_output=True).stdout)

    assert compiled("guarded") == 0 < compiled("as published")


@pytest.mark.parametrize("count", [4, 6])
def test_countdown_with_more_numbers_works_out_each_line_and_ends_on_the_target(count):
    task, rng = Countdown(numbers=count), random.Random(0)
    problems = [task.generate(rng) for _ in range(200)]
    for problem in problems:
        numbers, target = problem.prompt.split("=")
        lines = [line.split("=") for line in problem.answer.splitlines()]
        for expression, value in lines:
            assert eval(expression) == pytest.approx(int(value))
            assert sorted(re.findall(r"\d+", expression)) == sorted(numbers.split(","))
        assert [value == target for _, value in lines] == [False] * (len(lines) - 1) + [True]
        assert task.is_correct(problem, problem.answer) and task.can_generate(problem)
    assert {task.difficulty(problem) for problem in problems} == {"sums", "products"}
