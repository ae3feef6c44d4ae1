import csv
import gzip
import io
import json
import random

import pyarrow.parquet
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.data.columns import Columns
from diffusiongemma_jax.data.files import find_files
from diffusiongemma_jax.data.notes import Notes
from diffusiongemma_jax.data.reader import Reader
from diffusiongemma_jax.data.records import Record
from diffusiongemma_jax.tasks import ExactMatch

PAIRS, PROMPTS = Reader("pairs"), Reader("eval")
PIECES = ["0042", "NA", "1.50", "é", "“q”", '"', ",", ";", "\t", "\n", " ", "=1+1", "a", "\\", "[", "}"]


def read(tmp_path, name, content, reader=PAIRS, notes=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    records = reader.read(str(tmp_path / name), Notes() if notes is None else notes)
    return [tuple(record.problem) if isinstance(record, Record) else "".join(record.chunks) for record in records]


def saved(rng, header, rows):
    """A file's name and content, in any format, and as any program might have written it; and its reader."""
    extension = rng.choice(["csv", "CSV", "tsv", "jsonl", "json", "parquet", "arrow", "JSONL "])
    records = [{"id": 1, **dict(zip(header, row, strict=True))} for row in rows]
    if extension == "parquet":
        stream = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), stream, row_group_size=rng.randint(1, 7))
        return "data.parquet", stream.getvalue(), PAIRS
    if extension == "arrow":
        table, stream = pyarrow.Table.from_pylist(records), io.BytesIO()
        with rng.choice([pyarrow.ipc.new_stream, pyarrow.ipc.new_file])(stream, table.schema) as writer:
            writer.write_table(table, rng.randint(1, 7))
        return "data.arrow", stream.getvalue(), PAIRS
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
    reader = Reader("pairs", encoding=encoding) if encoding in ("utf-16-be", "cp1252") else PAIRS  # They have no mark.
    return f"data.{extension}{packing}", pack(content), reader


def zstd(content):
    """In two frames, as a parallel compressor writes."""
    return b"".join(pyarrow.compress(part, "zstd", asbytes=True) for part in (content[:9], content[9:]))


def cell(rng):
    return "x" + "".join(rng.choices(PIECES, k=rng.randint(0, 200 if rng.random() < 0.2 else 5)))


@pytest.fixture
def small_chunks(monkeypatch):
    """So that chunks end inside characters, line endings and records."""
    monkeypatch.setattr("diffusiongemma_jax.data.files.CHUNK_CHARACTERS", 7)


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
    assert read(tmp_path, *saved(rng, ("url", " Text"), [("a", text) for text in texts])) == texts


@pytest.mark.parametrize("pack", [gzip.compress, zstd])
@pytest.mark.parametrize("lost", [1, 9, 300])
def test_a_truncated_archive_is_refused(tmp_path, pack, lost):
    content = "".join(json.dumps({"prompt": str(n * n), "response": "b"}) + "\n" for n in range(900))
    with pytest.raises(dg.UsageError, match="truncated"):
        read(tmp_path, "a.jsonl", pack(content.encode())[:-lost])


def found(folder, names, pattern="", for_training=True):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    notes = Notes()
    files = find_files(str(folder / pattern), notes, for_training)
    return [file.removeprefix(f"{folder}/") for file in files], " ".join(notes)


def test_a_folder_gives_its_data_files_in_order_and_names_the_others(tmp_path):
    names = ("b/1.CSV", "a.jsonl.gz", "README.txt", ".hidden.csv", "~$a.csv", "notes.md", "c[1].parquet")
    assert found(tmp_path, names) == (["a.jsonl.gz", "b/1.CSV", "c[1].parquet"], "not read as data: notes.md")
    assert found(tmp_path, [], "c[1].parquet") == found(tmp_path, [], "**/*.parquet")
    with pytest.raises(dg.UsageError, match="No file matches"):
        found(tmp_path, [], "*.tsv")
    assert found(tmp_path / "prose", ["a.md", "b.txt", "README.md"]) == (["a.md", "b.txt"], "")


@pytest.mark.parametrize("pattern", ["", "*", "**/*.csv"])
@pytest.mark.parametrize(
    ("kept", "left_out"),
    [
        ("train.csv", "held-out.csv"),
        ("latest.csv", "test1.csv"),
        ("sft.csv", "val.csv"),
        ("TrainSet.csv", "myTestSet.csv"),
        ("qa_eval_train.csv", "qa_eval_dev.csv"),
        ("train_test_split_train.csv", "train_test_split_test.csv"),
        ("train.csv", "testmini.csv"),
        ("GSM8KTrain.csv", "GSM8KTest.csv"),
        ("part-0.csv", "holdout-00000-of-00001.csv"),
    ],
)
def test_training_leaves_out_test_files_and_names_them(tmp_path, kept, left_out, pattern):
    files, notes = found(tmp_path, [kept, left_out], pattern)
    assert files == [kept] and left_out in notes


@pytest.mark.parametrize("pattern", ["", "test*/*.csv"])
def test_a_files_own_name_outranks_its_folders(tmp_path, pattern):
    assert found(tmp_path, ["test_data/train.csv", "test_data/test.csv"], pattern)[0] == ["test_data/train.csv"]


def test_a_test_file_is_trained_on_only_if_it_is_asked_for_and_is_never_scored_with_a_training_file(tmp_path):
    with pytest.raises(dg.UsageError, match="only test or validation data"):
        found(tmp_path, ["test.csv"])
    assert found(tmp_path, [], "*test*") == found(tmp_path, [], "test.csv") == found(tmp_path, [], "", False)
    with pytest.raises(dg.UsageError, match="more than one split"):
        found(tmp_path, ["train.csv"], "*.csv", False)
    for column in ("split", "Subset"):
        content = f"prompt,response,{column}\na,b,train\nc,d,Test\n"
        assert read(tmp_path, "a.csv", content) == [("a", "b")]
        with pytest.raises(dg.UsageError, match=r"line 3: .* as training and as test data"):
            read(tmp_path, "a.csv", content, PROMPTS)
    assert read(tmp_path, "a.csv", "prompt,response,subset\na,b,unit_tests\n") == [("a", "b")]


@pytest.mark.extended  # lm-eval brings the library.
def test_a_folder_that_the_datasets_library_saved_gives_its_training_shards(tmp_path):
    import datasets

    def squad(*numbers):
        answers = [{"text": [f"a{number}"] * 2, "answer_start": [0, 0]} for number in numbers]
        return datasets.Dataset.from_dict({"question": [f"q{number}" for number in numbers], "answers": answers})

    datasets.DatasetDict(train=squad(1, 2, 3), test=squad(4)).save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path)["train"].map(lambda row: {"question": "changed"})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    records = Reader("pairs", Columns(response="answers.text")).read(str(tmp_path), notes := Notes())
    assert [record.problem for record in records] == [("q1", "a1"), ("q2", "a2"), ("q3", "a3")]
    assert "answers.answer_start" in " ".join(notes) and "test/data" in " ".join(notes)


def test_a_task_that_words_its_own_questions_gets_every_column_in_any_format(tmp_path):
    class Sums(ExactMatch):
        def question_in(self, row):
            return f"{row['left']}+{row['right']}"

    record = {"left": 1, "right": 2, "answer": "3"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), stream := io.BytesIO())
    for name, content in ("a.parquet", stream.getvalue()), ("a.jsonl", json.dumps(record)):
        assert read(tmp_path, name, content, Reader("eval", task=Sums()), notes := Notes()) == [("1+2", "3")]
        assert not notes


def test_json_numbers_stay_as_written(tmp_path):
    assert read(tmp_path, "a.jsonl", '{"question": 1.50, "answer": 1e3}') == [("1.50", "1e3")]


def test_an_instruction_is_joined_to_its_input(tmp_path):
    records = [
        {"instruction": "Add.", "input": "1 2", "output": "3"},
        {"instruction": "Hi", "input": "", "output": "Ho"},
    ]
    assert read(tmp_path, "a.json", json.dumps(records)) == [("Add.\n\n1 2", "3"), ("Hi", "Ho")]


def test_columns_can_be_named(tmp_path):
    assert read(tmp_path, "a.csv", "prompt,En,De\nx,one,eins\n", Reader("eval", Columns("en", "DE"))) == [
        ("one", "eins")
    ]


def test_text_has_one_prompt_a_line_unless_it_is_a_spreadsheets_table(tmp_path):
    assert read(tmp_path, "a.txt", "a, b\r\n\r\n 007\u2028x\r\n", PROMPTS) == [("a, b", None), (" 007\u2028x", None)]
    assert read(tmp_path, "a.txt", "Prompt\tResponse\r\na\tb\r\n".encode("utf-16"), PROMPTS) == [("a", "b")]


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
        ("a.jsonl", '{"messages": [{"role": "critic", "content": "a"}]}', "line 1, message 1: the role must be"),
        ("a.jsonl", '{"messages": [{"role": "tool", "content": "a"}]}', "line 1: this conversation has no reply"),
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
        ("a.csv", "x,y\n1,2\n", "header: expected .* found 'x,y'"),
        ("a.csv", "prompt,response\nq,a\nда,нет\n".encode("cp1251"), r"line 3: .* not valid utf-8.* data\.encoding"),
        ("a.csv", "prompt,response\nq,a\n".encode("utf-16-le"), r"line 1: .*NUL.* data\.encoding"),
        ("a.tsv", 'prompt\tresponse\nq\ta\n"Open\tb\n\nr\t12"\n', "line 3: a quote joins 3 lines"),
        ("a.csv", "```csv\nprompt,response\nq,a\n```\n", "line 4: this is a Markdown code fence"),
        ("a.txt", '```json\n{"prompt": "q", "response": "a"}\n```\n', "line 1: this record is not valid JSON"),
        ("a.csv", "prompt,response\nq,1\nr,2\nGrand total:,3\n\n", "line 4: the last row looks like a total"),
        ("a.csv", "prompt,response\nq,#REF!\n", "line 2: response is #REF!"),
        ("a.csv", "prompt,completion,label\nq,a,0\n", "a completion to avoid"),
        ("a.csv", "prompt,response,train\nq,a,TRUE\nr,b,FALSE\n", "line 3: train may say"),
        ("a.jsonl", '{"prompt": "q", "response": "a", "loss_mask": [0, 1]}', "loss_mask may say"),
        ("a.jsonl", '{"question": "Which?", "options": ["cat", "dog"], "answer": 1}', "without its options"),
        ("a.yml", "- prompt: q\n  response: a\n", "Save them as JSONL"),
        ("a.arrow", b"\xff\xff\xff\xff and no more", "cannot read this Arrow file"),
        ("a.jsonl", '{"question": "q", "text": "a"}', "could be its response or a whole document"),
        ("a.jsonl", '{"prompt": "q", "completion": "a", "label": false}', "a completion to avoid"),
        ("a.jsonl", '{"question": "q", "answer": "a", "context": "x", "passage": "y"}', "could each be the passage"),
        ("a.jsonl", '{"question": "q", "answer": "a", "context": {"title": "x"}}', "context is not text"),
        ("a.jsonl", '{"prompt": "q", "output": "a", "system": "x", "system_prompt": "y"}', "two different system"),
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
    monkeypatch.setattr("diffusiongemma_jax.data.files.MAX_RECORD_CHARACTERS", 1000)
    rng, header, rows = random.Random(seed), ("prompt", "response"), [("a", "b" * 100)] * 50
    assert read(tmp_path, *saved(rng, header, rows)) == rows
    with pytest.raises(dg.UsageError, match=r"(line|row) \d+: this record is larger than the limit"):
        read(tmp_path, *saved(rng, header, [*rows, ("a", "bb\n" * 400)]))


@pytest.mark.parametrize("cell", ["Here:\ninput | output | note\n0 | 1 | x", "a; input; output; b"])
def test_a_table_inside_a_cell_is_not_the_header(tmp_path, cell):
    assert read(tmp_path, "a.csv", f'prompt,response\nx,"{cell}"\n') == [("x", cell)]
    assert read(tmp_path, "a.csv", f'prompt\n"{cell}"\n', PROMPTS) == [(cell, None)]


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
        ("a.csv", f"prompt,completion\nq,{quoted(ANSWERED)}\n", [("q", "a")]),
        ("a.md", "| Input | Output |\n|-|-|\n| a | b |\nProse.", ["| Input | Output |\n|-|-|\n| a | b |\nProse."]),
        ("a.txt", "Question, answer, and say why.\na, b, c", ["Question, answer, and say why.\na, b, c"]),
        ("a.csv", "prompt,response,label,choices\ncat or dog?,a,0,cat;dog\n", [("cat or dog?", "a")]),
        ("a.csv", "System Prompt,prompt,response\ns,q,a\n", [([{"role": "system", "content": "s"}, *ASKED], "a")]),
        ("a.md", '# Pairs\n| Prompt | Response |\n| :-- | --- |\n| a \\| b | "c |\n', [("a | b", '"c')]),
        ("a.md", "# Notes\n```\ncode\n```\n", ["# Notes\n```\ncode\n```\n"]),
        ("a.csv", "prompt,response\ntotal,3\nsum,a whole\n", [("total", "3"), ("sum", "a whole")]),
        ("a.csv", "prompt,response,note\nq,a,#N/A\n", [("q", "a")]),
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
    assert read(tmp_path, "a.jsonl", record, Reader("pairs", Columns("chat", ""))) == [("q", "a")]
    assert read(tmp_path, "a.jsonl", record, Reader("pairs", Columns("chat", "better"))) == [("q", "b")]
    with pytest.raises(dg.UsageError, match="and a response column"):
        read(tmp_path, "a.jsonl", record, Reader("pairs", Columns("better", "")))


@pytest.mark.parametrize("key", ["weight", "loss", "Train", "loss_weight", "loss_mask", "training", "masked"])
@pytest.mark.parametrize("values", [(0, 1), (False, True), ("0.0", "true")])
def test_a_masked_turn_is_only_context(tmp_path, key, values):
    off, on = values[::-1] if key == "masked" else values
    wrong, right = ({"role": "assistant", "content": text, key: flag} for text, flag in (("no", off), ("yes", on)))
    ((prompt, response),) = read(tmp_path, "a.jsonl", json.dumps({"messages": [*ASKED, wrong, *ASKED, right]}))
    assert ([turn["content"] for turn in prompt], response) == (["q", "no", "q"], "yes")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"skip_loss": True}, "may say what is trained on"),
        ({"weight": 0.5}, "1 or 0"),
        ({"weight": 1, "loss": 0}, "disagree"),
    ],
)
def test_a_mask_that_is_not_understood_is_refused(tmp_path, keys, message):
    with pytest.raises(dg.UsageError, match=f"message 2: .*{message}"):
        read(tmp_path, "a.jsonl", json.dumps({"messages": [*ASKED, ANSWERED[1] | keys]}))


@pytest.mark.parametrize("job", ["pairs", "prompts", "sample", "eval"])
@pytest.mark.parametrize("seed", range(25))
def test_whatever_a_record_holds_is_used_or_named_or_refused(tmp_path, job, seed):
    rng = random.Random(seed)
    names = "prompt question instruction input response answer output system context article text id history thought"
    record = {name: f"<{name}>" for name in {*rng.sample(names.split(), 5), "question", "answer"}}
    if rng.random() < 0.4:
        record["messages"] = [turn | {"name": "<name>"} for turn in ANSWERED]
    try:
        used = json.dumps(read(tmp_path, "a.jsonl", json.dumps(record), Reader(job), notes := Notes()))
    except dg.UsageError as error:
        assert "could each be the passage" in str(error) and {"context", "article"} <= record.keys()
        return
    for name in ["name" if name == "messages" else name for name in record]:
        assert f"<{name}>" in used or repr(name) in " ".join(notes), name


@pytest.mark.parametrize("job", ["pairs", "prompts", "sample", "eval"])
def test_the_passage_comes_before_its_question_in_every_command(tmp_path, job):
    def prompt(record, **columns):
        return read(tmp_path, "a.jsonl", json.dumps(record | {"answer": "a"}), Reader(job, Columns(**columns)))[0][0]

    assert prompt({"Passage": ["One.", "Two."], "question": "Why?"}) == "One.\n\nTwo.\n\nWhy?"
    assert prompt({"doc": {"body": "One."}, "question": "Why?"}, context="doc.body") == "One.\n\nWhy?"
    assert prompt({"context": "", "question": "Why?"}) == prompt({"context": "x", "question": "Why?"}, context="none")
    assert prompt({"context": "One. " * 9, "prompt": "One. " * 9 + "Why?"}) == "One. " * 9 + "Why?"
    assert prompt({"context": "Rome", "prompt": "Is Romeo from there?"}) == "Rome\n\nIs Romeo from there?"
    assert prompt({"article": "One."}, prompt="article") == "One."


def test_a_response_that_repeats_its_prompt_does_not_ask_it_twice(tmp_path):
    def pairs(prompt, chosen):
        record = json.dumps({"prompt": prompt, "chosen": chosen})
        return read(tmp_path, "a.jsonl", record, Reader("pairs", Columns(response="chosen")))

    follow_up = [*ANSWERED, {"role": "user", "content": "r"}]
    whole = [*follow_up, {"role": "assistant", "content": "b"}]
    assert pairs("q", ANSWERED) == pairs(ASKED, ANSWERED) == pairs(ASKED, ANSWERED[1:]) == [("q", "a")]
    assert pairs(follow_up, whole) == pairs("r", whole) == [(follow_up, "b")]
    with pytest.raises(dg.UsageError, match="the prompt is not its start"):
        pairs("another", ANSWERED)


def test_a_nested_column_is_read_by_its_dotted_name(tmp_path):
    answers = [{"Text": "a"}, {"Text": "b"}]
    for name, content in (
        ("a.json", json.dumps({"prompt": "q", "to": answers})),
        ("a.csv", f"prompt,to\nq,{quoted(answers)}"),
    ):
        assert read(tmp_path, name, content, Reader("pairs", Columns(response="to.text.1"))) == [("q", "b")]
        for column, message in ("to.text", "lists 2 answers"), ("to.words", "to has no 'words'"):
            with pytest.raises(dg.UsageError, match=message):
                read(tmp_path, name, content, Reader("pairs", Columns(response=column)))


def test_a_large_column_that_is_not_read_is_no_obstacle(tmp_path):
    large = "x" * 20_000_000
    assert read(tmp_path, "a.jsonl", json.dumps({"prompt": "q", "tests": large}), PROMPTS) == [("q", None)]
    with pytest.raises(dg.UsageError, match="a prompt or a response may have"):
        read(tmp_path, "a.jsonl", json.dumps({"prompt": large}), PROMPTS)


def test_an_encoding_is_the_marks_or_the_users(tmp_path):
    russian = Reader("eval", encoding="cp1251")
    assert read(tmp_path, "a.txt", "да".encode("cp1251"), russian) == [("да", None)]
    assert read(tmp_path, "a.txt", "да".encode("utf-8-sig"), russian) == [("да", None)]
    with pytest.raises(dg.UsageError, match="such as utf-16-le"):
        read(tmp_path, "a.txt", "да".encode("utf-16-le"), Reader("eval", encoding="utf-16"))
    for name in ("klingon", "rot13"):
        with pytest.raises(dg.UsageError, match="Unknown encoding"):
            Reader("eval", encoding=name)
