import json

import pytest

from diffusiongemma_jax import Output
from diffusiongemma_jax.cli.watch import frame
from diffusiongemma_jax.sampling.generation import Snapshot
from diffusiongemma_jax.sampling.streaming import chunks
from diffusiongemma_jax.text.byte_tokenizer import ByteTokenizer
from diffusiongemma_jax.text.hub_tokenizer import HubTokenizer
from tests.support import MOE, random_lm, random_tokens

C, BYTES = MOE.canvas_length, ByteTokenizer()


@pytest.mark.parametrize(
    ("options", "sizes"),
    [({"max_steps": 3}, [C, C, 2]), pytest.param({"mode": "ar"}, [1] * (2 * C + 2), marks=pytest.mark.extended)],
)
def test_a_stream_gives_the_plain_reply_piece_by_piece(options, sizes):
    lm, prompt, options = random_lm(), random_tokens(9), options | {"max_new_tokens": 2 * C + 2, "seed": 4}
    pieces, (whole,) = list(lm.stream(prompt, **options)), lm.generate([prompt], **options)
    assert [len(piece.tokens) for piece in pieces] == sizes
    assert [token for piece in pieces for token in piece.tokens] == whole.tokens
    assert [piece.output for piece in pieces] == [None] * (len(sizes) - 1) + [whole]


@pytest.mark.parametrize(("size", "exported"), [(1, False), (2, False), (5, False), (2, True)])
def test_pieces_add_up_wherever_characters_and_thoughts_are_cut(tmp_path, size, exported):
    BYTES.save(tmp_path)
    tokenizer = HubTokenizer(tmp_path, (1,)) if exported else BYTES
    tokens = BYTES.reply("", "naïve\n日本\n", "" if exported else "é\n😀")[:-1]

    def snapshot(end):
        thought, text = tokenizer.split(tokens[:end], end < len(tokens))
        return Snapshot(Output(text, tokens[:end], [], 0, "length", thought), end >= len(tokens), 0, [], [], [])

    pieces = list(chunks(map(snapshot, range(size, len(tokens) + size, size))))
    assert "".join(piece.text for piece in pieces) == "naïve\n日本\n"
    assert "".join(piece.thought for piece in pieces) == ("" if exported else "é\n😀")


def test_an_answer_is_whole_after_a_thought_that_was_never_opened():
    replies = Output("Let me see", [1], [], 0, "length"), Output("Yes", [1, 2], [], 0, "stop", "Let me see")
    *_, last = chunks(Snapshot(reply, reply.finish_reason == "stop", 0, [], [], []) for reply in replies)
    assert (last.text, last.thought) == ("Yes", "Let me see")


def test_stream_and_watch_print_what_the_plain_command_does(cli, tiny_run, tmp_path):
    (tmp_path / "prompts.txt").write_text("1234\n0000\n")
    command = "sample", f"--checkpoint={tiny_run}", f"--prompts={tmp_path}/prompts.txt", "--max_new_tokens=40"
    code, plain, _ = cli(*command, "--batch_size=1")
    assert code == 0 and cli(*command, "--stream")[1] == plain
    _, out, err = cli(*command, "--watch")
    assert out == plain and "0 tokens, step 2" in err
    lines = [json.loads(line) for line in cli(*command, "--stream", "--json")[1].splitlines()]
    assert [line for line in lines if "chunk" not in line] == cli.json(*command, "--batch_size=1")
    assert (
        "".join(line["chunk"]["text"] for line in lines[:-1] if line.get("chunk", {}).get("index")) == lines[-1]["text"]
    )
    cli.refuses(*command, "--stream", "--batch_size=2", saying="does not apply")


def test_a_frame_is_coloured_by_confidence_and_holds_no_markup_or_control_code():
    tokens, so_far = BYTES.document("[b]\x1b\n").tolist(), Output("", [101], [], 0, "length")
    text = frame(Snapshot(so_far, False, 2, tokens, [0.1, 0.2, 0.6, 0.95, 1.0], []), BYTES.spell, 9)
    assert text.plain == "1 tokens, step 2\na[b]\\x1b↵"
    styled = [(text.plain[span.start : span.end], span.style) for span in text.spans[1:]]
    assert BYTES.spell([101, 300]) == "a<300>"
    assert styled == [("[b", "red"), ("]", "yellow"), ("\\x1b↵", "green")]
