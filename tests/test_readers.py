import csv
import gzip
import io
import json
import random

import pyarrow.parquet
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.data import text_files
from diffusiongemma_jax.data.files import find_files
from diffusiongemma_jax.data.notes import Notes
from diffusiongemma_jax.data.records import Columns, Record, read_file, read_prompts

PAIRS = Columns(needs_response=True)
PIECES = ["0042", "NA", "1.50", "é", "“q”", '"', ",", ";", "\t", "\n", " ", "=1+1", "a", "\\", "[", "}"]


def read(tmp_path, name, content, columns=PAIRS):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    path = str(tmp_path / name)
    records = read_file(path, columns, Notes()) if columns.needs_response else read_prompts(path, columns)
    return [tuple(record[1:3]) if isinstance(record, Record) else "".join(record.chunks) for record in records]


def saved(rng, header, rows):
    """A file's name and content, in any format, and as any program might have written it."""
    extension = rng.choice(["csv", "CSV", "tsv", "jsonl", "json", "parquet", "JSONL "])
    records = [{"id": 1, **dict(zip(header, row, strict=True))} for row in rows]
    if extension == "parquet":
        stream = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), stream, row_group_size=rng.randint(1, 7))
        return "data.parquet", stream.getvalue()
    if extension == "json":
        text = json.dumps(records, ensure_ascii=False, indent=rng.choice([None, 2]))
    elif extension.lower().startswith("jsonl"):
        text = rng.choice(["\n", "\n\n"]).join(json.dumps(record, ensure_ascii=False) for record in records)
    else:
        stream = io.StringIO()
        delimiter = "\t" if extension == "tsv" else rng.choice(",;")
        quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        writer = csv.writer(stream, delimiter=delimiter, lineterminator="\n", quoting=quoting)
        title = rng.choice([[], [["My data"], []], [["Prompt"]]])
        rows = [[cell if isinstance(cell, str) else json.dumps(cell) for cell in row] for row in rows]
        writer.writerows([*title, header, *rows[:3], *rng.choice([[], [[]], [["", ""]], [header]]), *rows[3:]])
        text = stream.getvalue()
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
    content = text.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(encoding)
    packing, pack = rng.choice([("", bytes), ("", bytes), (".gz", gzip.compress), (".zst", zstd)])
    return f"data.{extension}{packing}", pack(content)


def zstd(content):
    """In two frames, as a parallel compressor writes."""
    return b"".join(pyarrow.compress(part, "zstd", asbytes=True) for part in (content[:9], content[9:]))


def cell(rng):
    return "x" + "".join(rng.choices(PIECES, k=rng.randint(0, 200 if rng.random() < 0.2 else 5)))


@pytest.fixture
def small_chunks(monkeypatch):
    """So that chunks end inside characters, line endings and records."""
    monkeypatch.setattr(text_files, "CHUNK_BYTES", 7)


@pytest.mark.parametrize("seed", range(100))
def test_records_survive_however_they_are_saved(tmp_path, small_chunks, seed):
    rng = random.Random(seed)
    rows = [(cell(rng), cell(rng)) for _ in range(6)]
    header = rng.choice(
        [("prompt", "response"), ("Question", "ANSWER"), ("Puzzle ", "Solution"), ("prompt", "completion")]
    )
    assert read(tmp_path, *saved(rng, header, rows)) == rows


@pytest.mark.parametrize("seed", range(40))
def test_conversations_survive_however_they_are_saved(tmp_path, small_chunks, seed):
    rng = random.Random(seed)
    roles = (["system"] * rng.randint(0, 1) + ["user", "assistant"] * rng.randint(2, 3) for _ in range(4))
    chats = [[{"role": role, "content": cell(rng)} for role in chat] for chat in roles]
    expected = [
        (chat[:turn] if turn > 1 else chat[0]["content"], message["content"])
        for chat in chats
        for turn, message in enumerate(chat)
        if message["role"] == "assistant"
    ]
    assert read(tmp_path, *saved(rng, ("Messages", "topic"), [(chat, "a") for chat in chats])) == expected


@pytest.mark.parametrize("seed", range(40))
def test_documents_survive_however_they_are_saved(tmp_path, small_chunks, seed):
    rng = random.Random(seed)
    texts = [cell(rng) for _ in range(6)]
    name, content = saved(rng, ("url", " Text"), [("a", text) for text in texts])
    (tmp_path / name).write_bytes(content)
    assert ["".join(document.chunks) for document in read_file(str(tmp_path / name), PAIRS, Notes())] == texts


@pytest.mark.parametrize("pack", [gzip.compress, zstd])
@pytest.mark.parametrize("lost", [1, 9, 300])
def test_a_truncated_archive_is_refused(tmp_path, pack, lost):
    content = "".join(json.dumps({"prompt": str(n * n), "response": "b"}) + "\n" for n in range(900))
    with pytest.raises(dg.UsageError, match="truncated"):
        read(tmp_path, "a.jsonl", pack(content.encode())[:-lost])


def test_a_folder_gives_its_data_files_in_order_and_never_a_mix_of_splits(tmp_path):
    for name in ("b/1.CSV", "a.jsonl.gz", "README.txt", ".hidden.csv", "~$a.csv", "notes.md", "c[1].parquet"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_files(str(tmp_path)) == [str(tmp_path / name) for name in ("a.jsonl.gz", "b/1.CSV", "c[1].parquet")]
    assert find_files(f"{tmp_path}/c[1].parquet") == find_files(f"{tmp_path}/**/*.parquet")
    with pytest.raises(dg.UsageError, match="No file matches"):
        find_files(f"{tmp_path}/*.tsv")
    (tmp_path / "train-0.csv").touch(), (tmp_path / "test-0.csv").touch()
    with pytest.raises(dg.UsageError, match="more than one split"):
        find_files(str(tmp_path))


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
        ("a.jsonl", '{"prompt": "a", "Prompt": "b", "response": "c"}', "two values"),
        ("a.jsonl", '{"prompt": "\\ud83d", "response": "b"}', "surrogate"),
        ("a.json", '[{"prompt": "a", "response": "b"},', "truncated"),
        ("a.jsonl", '{"input": "a", "output": "b"}\n{"instruction": "a", "output": "b"}', "line 1: .* lacks"),
        ("a.jsonl", '{"messages": []}', "must be a list of messages"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "line 1: this conversation has no reply"),
        ("a.jsonl", '{"messages": [{"role": "tool", "content": "a"}]}', "line 1, message 1: the role must be"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "audio"}]}]}', "only text"),
        ("a.jsonl", '{"text": "a"}\n{"prompt": "a", "response": "b"}', "line 1: this record has only text"),
        ("a.parquet", b"PAR1\x15 and no more", "cannot read this Parquet file"),
        ("a.json", "[]", "no records"),
        ("a.json", "[\n1]", "line 2: a record is a JSON object"),
        ("a.csv", 'prompt,response\n"a\nb",c\nd,e,f\n', "line 4: more cells"),
        ("a.csv", "prompt,response,notes\nCapital?,Paris, France,\na,b,\n", "line 2: more cells"),
        ("a.txt", "привет".encode() + b"\xff", "not valid utf-8"),
        ("a.csv", "prompt,response\na\n", "line 2: expected"),
        ("a.csv", 'prompt,response\na,"b\nc,d\n', "line 2"),
        ("a.csv", "prompt,response,Prompt\na,b,c\n", "two columns"),
        ("a.csv", "x,y\n1,2\n", "found the header 'x,y'"),
        ("a.csv", " \n", "empty"),
        ("a.txt", "é\n".encode() + b"\xff", "line 2: this is not valid utf-8"),
        ("a.txt", b"\x00\x00\x01", "NUL"),
        ("a.csv", b"PK\x03\x04", "a workbook"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, name, content, message):
    with pytest.raises(dg.UsageError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize("seed", range(20))
def test_a_record_past_the_limit_is_refused_in_any_format(tmp_path, small_chunks, monkeypatch, seed):
    monkeypatch.setattr(text_files, "MAX_RECORD_CHARACTERS", 1000)
    rng, header, rows = random.Random(seed), ("prompt", "response"), [("a", "b" * 100)] * 50
    assert read(tmp_path, *saved(rng, header, rows)) == rows
    with pytest.raises(dg.UsageError, match=r"(line|row) \d+: this record is larger than the limit"):
        read(tmp_path, *saved(rng, header, [*rows, ("a", "bb\n" * 400)]))


@pytest.mark.parametrize("cell", ["Here:\ninput | output | note\n0 | 1 | x", "a; input; output; b"])
def test_a_table_inside_a_cell_is_not_the_header(tmp_path, cell):
    assert read(tmp_path, "a.csv", f'prompt,response\nx,"{cell}"\n') == [("x", cell)]
    assert read(tmp_path, "a.csv", f'prompt\n"{cell}"\n', Columns()) == [(cell, None)]


ASKED = [{"role": "user", "content": "q"}]
ANSWERED = [*ASKED, {"role": "assistant", "content": "a"}]


def quoted(value):
    return '"' + json.dumps(value).replace('"', '""') + '"'


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "My FAQ\t\r\n\t\r\nQuestion\tAnswer\r\nq\ta\r\n".encode("utf-16"), [("q", "a")]),
        ("a.txt", f"Messages\n{quoted(ANSWERED)}\n", [("q", "a")]),
        ("a.txt", "Messages\nfrom the front\n", ["Messages\nfrom the front\n"]),
        ("a.csv", "prompt,response\nq,a\nresponse,prompt\nb,r\n", [("q", "a"), ("r", "b")]),
        ("a.csv", "prompt,response\nq,a,\nr,b,\n", [("q", "a"), ("r", "b")]),
        ("a.csv", f"prompt,completion\n{quoted(ASKED)},{quoted(ANSWERED[1:])}\n", [("q", "a")]),
        ("a.csv", f"prompt,completion\nq,{quoted(ASKED)}\n", [("q", json.dumps(ASKED))]),
        ("a.csv", "System Prompt,prompt,response\ns,q,a\n", [([{"role": "system", "content": "s"}, *ASKED], "a")]),
        ("a.csv", "prompt,response\n“CAFÉ”,naïve\n".encode("cp1252"), [("“CAFÉ”", "naïve")]),
        ("a.tsv", "text\nDear Sir,\nHello, world\n", ["Dear Sir,", "Hello, world"]),
        ("a.jsonl", '{"text": "abc", "meta": {"Title": "a", "title": "b"}}', ["abc"]),
    ],
)
def test_awkward_files_give_what_their_author_meant(tmp_path, name, content, expected):
    assert read(tmp_path, name, content) == expected


def test_parquet_numbers_are_as_short_as_their_type_allows(tmp_path):
    table = pyarrow.table({"question": [7], "answer": pyarrow.array([0.1], "float32")})
    pyarrow.parquet.write_table(table, stream := io.BytesIO())
    assert read(tmp_path, "a.parquet", stream.getvalue()) == [("7", "0.1")]


def test_named_columns_may_hold_a_conversation_and_a_better_last_turn(tmp_path):
    record = json.dumps({"chat": ANSWERED, "better": "b"})
    assert read(tmp_path, "a.jsonl", record, Columns("chat", "", True)) == [("q", "a")]
    assert read(tmp_path, "a.jsonl", record, Columns("chat", "better", True)) == [("q", "b")]
    with pytest.raises(dg.UsageError, match="and a response column"):
        read(tmp_path, "a.jsonl", record, Columns("better", "", True))
