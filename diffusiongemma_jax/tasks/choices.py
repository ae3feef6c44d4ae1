"""Reads a question's choices, and which of them is right, from the layouts in which datasets store them."""

import ast
import json
import re
import string
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

LETTERS = list(string.ascii_uppercase)

AnswerFormat = Literal["auto", "letter", "label", "text", "from_0", "from_1"]

_LISTS = ("choices", "options", "endings", "answer_choices", "candidates")
_LABELS = ("labels", "choice_labels", "option_labels", "label")
_KEYS = ("answerkey", "answer_key", "answer_letter", "answer_idx", "answer_index")  # These never hold a choice's text.
_ANSWERS = (*_KEYS, "label", "correct_answer", "correct_option", "correct", "gold", "target", "cop")
_ONE_CHOICE = re.compile(r"(|(?:option|choice|answer|ending|sol|op)_?)([a-z]|\d\d?)")
_OWN_LETTER = re.compile(r"(?:\(?([A-Za-z])\)|([A-Za-z])[.:]\s)\s*(\S.*)", re.DOTALL)
_QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
# As Python prints a list of strings, and as NumPy does, with no commas.
_PRINTED_LIST = re.compile(rf"\[\s*(?:{_QUOTED})(?:(?:,\s*(?:{_QUOTED}))++|(?:\s+(?:{_QUOTED}))++)\s*\]")


class Choices(NamedTuple):
    texts: list[str]
    labels: list[str]  # the file's own names for them, if it has any
    counts_from_0: bool = True  # False where an answer of 1 might mean the first or the second
    are_strings: bool = False  # The file has types, and no choice is stored as a number.


def read_choices(row: Mapping[str, Any]) -> Choices | None:
    """From one column that holds them all, or from a column for each. None if the row has neither."""
    for name in _LISTS:
        if name in row and row[name] not in (None, ""):
            return _from_cell(row[name], row)
    question = row.get("question")
    if isinstance(question, Mapping) and "choices" in question:  # as ARC and CommonsenseQA were first released
        return _from_cell(question["choices"], row)
    return _from_columns(row)


def right_choice(choices: Choices, answer: str | None, row: Mapping[str, Any], answer_format: AnswerFormat) -> int:
    """The place of the right choice, from 0. Raises ValueError unless the answer can mean exactly one."""
    column = "answer"
    if answer is None:
        column = next((name for name in _ANSWERS if name in row), "")
        if not column or not isinstance(row[column], str | int | float):
            raise ValueError("multiple_choice needs the right choice, in a column such as answer, answerKey or label")
        answer = str(row[column])
    readings = _readings(choices, answer.strip())
    if answer_format != "auto":
        formats: list[str] = [answer_format]
    else:
        cell = row.get(column)
        is_typed_index = choices.are_strings and type(cell) is int and str(cell) == answer  # as in MMLU
        formats = _possible_formats(choices, readings, may_be_text=not is_typed_index and column not in _KEYS)
    places = {place for name in formats for place in readings[name]}
    if len(places) == 1:
        return places.pop()
    meanings = [f"{LETTERS[place]} by {name}" for name in readings for place in readings[name]]
    problem = "is ambiguous" if places else f"is not among the {len(choices.texts)} choices"
    advice = f" It could be {' or '.join(meanings)}." if meanings else ""
    raise ValueError(
        f"the answer {answer!r:.60} {problem}.{advice} Say how answers are written with the task argument "
        "answer_format: letter, label, text, from_0 or from_1"
    )


def as_list(cell: Any) -> list[Any]:
    """A list, or a table's cell that spells one."""
    values = _parsed(cell)
    if not isinstance(values, list):
        raise ValueError(f'the choices must be a list, written in a table as ["one", "two"], not {cell!r:.60}')
    return values


def as_texts(values: list[Any]) -> list[str]:
    """The choices as the prompt shows them."""
    if not all(isinstance(value, str | int | float | None) for value in values):
        raise ValueError(f"each choice must be text or a number, and these are {values!r:.60}")
    texts = ["" if value is None or value != value else str(value).strip() for value in values]
    if not 2 <= len(texts) <= len(LETTERS) or "" in texts:
        raise ValueError("a question needs 2 to 26 choices, and none may be empty")
    return texts


def own_letters(texts: list[str]) -> tuple[list[str], list[str]]:
    """Each choice's letter, and its text without it. Choices such as `B) tin` and `A) zinc` carry their own."""
    letters = LETTERS[: len(texts)]
    matches = [match for match in map(_OWN_LETTER.fullmatch, texts) if match]
    carried = [(match[1] or match[2]).upper() for match in matches]
    if sorted(carried) != letters:  # E. coli is a name.
        return letters, texts
    return carried, [match[3] for match in matches]


def _parsed(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    try:
        if _PRINTED_LIST.fullmatch(cell.strip()):
            # One string at a time: Python would join NumPy's into one. A literal is parsed, never run.
            return [_string(quoted) for quoted in re.findall(_QUOTED, cell)]
        return json.loads(cell, parse_int=str, parse_float=str)
    except (ValueError, SyntaxError, RecursionError):
        return cell


def _string(quoted: str) -> str:
    try:
        return json.loads(quoted)
    except ValueError:
        return ast.literal_eval(quoted)


def _from_cell(cell: Any, row: Mapping[str, Any]) -> Choices:
    values = _parsed(cell)
    if isinstance(values, Mapping):
        named = {str(key).casefold(): value for key, value in values.items()}
        if "text" in named:  # ARC's {text: […], label: […]}
            labels = as_list(named["label"]) if "label" in named else []
            values = as_list(named["text"])
        else:  # {A: …, B: …}. Parquet fills in the keys that a row lacks with nulls.
            labels = [label for label in values if values[label] is not None]
            values = [values[label] for label in labels]
    elif as_list(cell) and all(isinstance(one, Mapping) and "text" in one for one in values):
        labels = [one["label"] for one in values if "label" in one]
        values = [one["text"] for one in values]
    else:
        lists = (_parsed(row[name]) for name in _LABELS if name in row)
        labels = next((one for one in lists if isinstance(one, list)), [])
    texts = as_texts(values)
    labels = [_bare(str(label)) for label in labels]
    if labels and not len(set(labels)) == len(labels) == len(texts):
        raise ValueError(
            f"the labels {labels!r:.60} must name each of the {len(texts)} choices once. "
            "If they mark the right choice, remove them and give that as the answer"
        )
    return Choices(texts, labels, are_strings=not isinstance(cell, str) and all(type(one) is str for one in values))


def _from_columns(row: Mapping[str, Any]) -> Choices | None:
    """Columns such as A, B, C, or option_a…, or ending0…"""
    families: dict[str, dict[str, str]] = {}
    for name in row:
        if match := _ONE_CHOICE.fullmatch(name):
            families.setdefault(match[1], {})[match[2]] = name
    numbers = list(map(str, range(len(LETTERS) + 1)))
    for columns in families.values():
        for suffixes in (list(string.ascii_lowercase), numbers, numbers[1:]):
            count = next((place for place, suffix in enumerate(suffixes) if suffix not in columns), len(suffixes))
            if count < 2:
                continue
            values = [row[columns[suffix]] for suffix in suffixes[:count]]
            while values and values[-1] in (None, ""):  # A table has columns for its longest question.
                values.pop()
            # Beside option1 and option2, WinoGrande counts from 1, and COPA beside choice1 and choice2 from 0.
            return Choices(as_texts(values), [], counts_from_0=suffixes[0] == "0")
    return None


def _bare(label: str) -> str:
    """`(b)` and `B.` are B, and the 2.0 that pandas makes of 2 is 2."""
    return label.strip().removesuffix(".0").removeprefix("(").rstrip(").").upper()


def _readings(choices: Choices, answer: str) -> dict[str, list[int]]:
    """The places that the answer means in each format."""

    def among(names: Any, wanted: str) -> list[int]:
        return [place for place, name in enumerate(names) if name == wanted and place < len(choices.texts)]

    count = len(choices.texts)
    letters, bare_texts = own_letters(choices.texts)
    return {
        "label": among(choices.labels, _bare(answer)),
        "letter": among(letters, _bare(answer)),
        "text": among(choices.texts, answer) or among(map(_as_value, bare_texts), _as_value(answer)),
        "from_0": among(map(str, range(count)), _bare(answer)),
        "from_1": among(map(str, range(1, count + 1)), _bare(answer)),
    }


def _as_value(text: str) -> str:
    """The same for `Paris` and `paris`, and for 2.50 and 2.5."""
    return text.rstrip("0").rstrip(".") if re.fullmatch(r"-?\d+\.\d+", text) else text.casefold()


def _possible_formats(choices: Choices, readings: dict[str, list[int]], may_be_text: bool) -> list[str]:
    formats = ["text"] if may_be_text else []
    if choices.labels == ["1", "0"]:  # These may be names, or may mark the right choice, as TruthfulQA's do.
        formats.append("from_0")
    if own_letters(choices.texts)[1] != choices.texts:
        formats.append("letter")
    if readings["label"]:
        return [*formats, "label"]
    if any(map(str.isdecimal, choices.labels)) or not (readings["from_0"] or readings["from_1"]):
        return [*formats, "letter"]
    return [*formats, "from_0"] if choices.counts_from_0 else [*formats, "from_0", "from_1"]
