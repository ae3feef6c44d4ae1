import csv
import gzip
import io
import json
import random

import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.data import text_files
from diffusiongemma_jax.data.records import Columns, read_prompts

PAIRS = Columns(needs_response=True)
PIECES = ["0042", "NA", "1.50", "é", "“q”", '"', ",", ";", "\t", "\n", " ", "=1+1", "a", "\\", "[", "}"]


def read(tmp_path, name, content, columns=PAIRS):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(record.prompt, record.response) for record in read_prompts(str(tmp_path / name), columns)]


@pytest.mark.parametrize("seed", range(60))
def test_records_survive_however_they_are_saved(tmp_path, seed):
    rng = random.Random(seed)
    rows = [tuple("x" + "".join(rng.choices(PIECES, k=rng.randint(0, 5))) for _ in "pr") for _ in range(6)]
    header = rng.choice(
        [("prompt", "response"), ("Question", "ANSWER"), ("Puzzle ", "Solution"), ("prompt", "completion")]
    )
    extension = rng.choice(["csv", "CSV", "tsv", "jsonl", "json"])
    records = [{"id": 1, **dict(zip(header, row, strict=True))} for row in rows]
    if extension == "json":
        text = json.dumps(records, ensure_ascii=False, indent=rng.choice([None, 2]))
    elif extension == "jsonl":
        text = rng.choice(["\n", "\n\n"]).join(json.dumps(record, ensure_ascii=False) for record in records)
    else:
        stream = io.StringIO()
        delimiter = "\t" if extension == "tsv" else rng.choice(",;")
        writer = csv.writer(
            stream, delimiter=delimiter, lineterminator="\n", quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        )
        title = rng.choice([[], [["My data"], []], [["Prompt"]]])
        writer.writerows([*title, header, *rows[:3], *rng.choice([[], [[]], [["", ""]], [header]]), *rows[3:]])
        text = stream.getvalue()
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
    assert (
        read(tmp_path, f"data.{extension}", text.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(encoding))
        == rows
    )


def test_json_numbers_stay_as_written(tmp_path):
    assert read(tmp_path, "a.jsonl", '{"question": 1.50, "answer": 1e3}') == [("1.50", "1e3")]


def test_an_instruction_is_joined_to_its_input(tmp_path):
    records = [
        {"instruction": "Add.", "input": "1 2", "output": "3"},
        {"instruction": "Hi", "input": "", "output": "Ho"},
    ]
    assert read(tmp_path, "a.json", json.dumps(records)) == [("Add.\n\n1 2", "3"), ("Hi", "Ho")]


def test_columns_can_be_named(tmp_path):
    assert read(tmp_path, "a.csv", "prompt,En,De\nx,one,eins\n", Columns("en", "DE")) == [("one", "eins")]


def test_text_has_one_prompt_a_line_unless_it_is_a_spreadsheets_table(tmp_path):
    assert read(tmp_path, "a.txt", "a, b\r\n\r\n 007\u2028x\r\n", Columns()) == [("a, b", None), (" 007\u2028x", None)]
    assert read(tmp_path, "a.txt", "Prompt\tResponse\r\na\tb\r\n".encode("utf-16"), Columns()) == [("a", "b")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a", "response": "b"}\n\n{"prompt": "a"', "line 3: this record is not valid JSON"),
        ("a.jsonl", '{"prompt": "a", "response": "b"}\n{"prompt": "a"}', "line 2: expected a prompt column"),
        ("a.jsonl", '{"prompt": "a", "response": null}', "line 1: response must be text"),
        ("a.jsonl", '{"prompt": "a", "Prompt": "b"}', "two values"),
        ("a.jsonl", '{"prompt": "\\ud83d", "response": "b"}', "surrogate"),
        ("a.json", '[{"prompt": "a", "response": "b"},', "truncated"),
        ("a.jsonl", '{"input": "a", "output": "b"}\n{"instruction": "a", "output": "b"}', "line 1: .* lacks"),
        ("a.jsonl", '{"messages": []}', "not a conversation"),
        ("a.json", "[]", "no records"),
        ("a.json", "[\n1]", "line 2: a record is a JSON object"),
        ("a.csv", 'prompt,response\n"a\nb",c\nd,e,f\n', "line 4: more cells"),
        ("a.csv", "prompt,response\na\n", "line 2: expected"),
        ("a.csv", 'prompt,response\na,"b\nc,d\n', "line 2"),
        ("a.csv", "prompt,response,Prompt\na,b,c\n", "two columns"),
        ("a.csv", "x,y\n1,2\n", "found the header 'x,y'"),
        ("a.csv", " \n", "empty"),
        ("a.txt", "é\n".encode() + b"\xff", "line 2: this is not valid utf-8"),
        ("a.txt", b"\x00\x00\x01", "NUL"),
        ("a.jsonl", gzip.compress(b"{}", mtime=0), "gzip"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, name, content, message):
    with pytest.raises(dg.UsageError, match=message):
        read(tmp_path, name, content)


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_FILE_BYTES", 10)
    with pytest.raises(dg.UsageError, match="larger than the limit"):
        read(tmp_path, "a.txt", "x" * 11)


@pytest.mark.parametrize("cell", ["Here:\ninput | output | note\n0 | 1 | x", "a; input; output; b"])
def test_a_table_inside_a_cell_is_not_the_header(tmp_path, cell):
    assert read(tmp_path, "a.csv", f'prompt,response\nx,"{cell}"\n') == [("x", cell)]
    assert read(tmp_path, "a.csv", f'prompt\n"{cell}"\n', Columns()) == [(cell, None)]


def test_columns_that_are_not_read_are_named(tmp_path, monkeypatch):
    notes = []
    monkeypatch.setattr("diffusiongemma_jax.data.records.log.info", notes.append)
    read(tmp_path, "a.jsonl", '{"instruction": "Who?", "input": "", "context": "Bob did.", "response": "Bob"}')
    assert [note.split(": ")[-1] for note in notes] == ["'context'."]
