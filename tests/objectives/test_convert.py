"""`convert`: its packed rows, its loss against a plain loop over examples, and whole runs."""

import dataclasses
import itertools
import json
import shutil

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import diffusiongemma_jax as dg
from diffusiongemma_jax.cli.main import main
from diffusiongemma_jax.core.settings import DataSettings, LoraSettings, Settings
from diffusiongemma_jax.data.batches import Example
from diffusiongemma_jax.data.packing import Packing, pack
from diffusiongemma_jax.diffusion import Masked
from diffusiongemma_jax.model import Transformer, abstract_params
from diffusiongemma_jax.model.lora import abstract_adapters
from diffusiongemma_jax.model.weights import join_params
from diffusiongemma_jax.objectives.conversion import modes
from diffusiongemma_jax.objectives.conversion.loss import Conversion
from diffusiongemma_jax.objectives.conversion.objective import ConvertObjective
from tests.support import DENSE, backend, config_flags, metrics_of, random_params
from tests.tiny_checkpoints import LLAMA_CONFIG, write_model

SHIFTED = dataclasses.replace(DENSE, canvas_length=3, shifted=True, decoder_rank=2)
MASK = SHIFTED.vocab_size


def random_examples(seed, count, prefix=(5, 6, 7), longest=7):
    rng = np.random.default_rng(seed)

    def tokens():
        return rng.integers(MASK, size=rng.integers(1, longest + 1)).tolist()

    return [Example([*prefix, *tokens()], tokens()) for _ in range(count)]


@pytest.mark.parametrize("seed", range(10))
def test_packing_keeps_every_example_and_puts_canvases_inside_replies(seed):
    examples = random_examples(seed, 60, prefix=range(seed % 4), longest=5 + 4 * seed)
    packing = Packing.of(examples, 32)
    rows = list(packing.rows(examples))
    assert packing.prefix == tuple(range(seed % 4))
    assert sorted(example for row in rows for example in row) == sorted(examples)

    batch = pack(rows, packing, 24, 4, np.zeros((len(rows), 0)), np.random.default_rng(seed))
    for index, row in enumerate(rows):
        predicted = batch.predictors[index][batch.is_predictor[index]] + 1
        assert batch.tokens[index, predicted].tolist() == [token for example in row for token in example.reply]
        places, starts = (array[index][batch.in_canvas[index]] for array in (batch.canvas_places, batch.canvas_starts))
        assert {*starts, *places, *(places + 1)} <= set(predicted)
        assert (batch.example_starts[index, places + 1] == batch.example_starts[index, starts]).all()
        assert len(set(zip(starts, places, strict=True))) == len(places) and (places - starts < 4).all()


def test_one_very_long_example_does_not_set_the_rows_and_short_ones_fill_long_rows():
    examples = [*random_examples(0, 600), Example([5, 6, 7, 8], [1] * 2000)]
    packing = Packing.of(examples, 400)
    rows = list(packing.rows(examples))
    assert (packing.row_tokens, packing.left_out, sum(map(len, rows))) == (400, 1, 600)
    assert len(rows) * 400 < 1.2 * sum(len(prompt) - 3 + len(reply) for prompt, reply, _ in examples[:-1])


def test_a_canvas_reaches_each_slot_with_the_chance_that_decay_gives():
    rows = [[Example([1], range(4000))]]
    batch = pack(rows, Packing.of(rows[0], 1), 16_000, 4, np.zeros((1, 0)), np.random.default_rng(0), decay=0.5)
    slots = (batch.canvas_places - batch.canvas_starts)[batch.in_canvas]
    np.testing.assert_allclose(np.bincount(slots) / 4000, [1, 0.5, 0.25, 0.125], atol=0.03)


@pytest.mark.parametrize(("prefix", "loss"), [((5, 6, 7), "cross_entropy"), ((), "kl")])
def test_the_loss_equals_a_plain_loop_over_unpacked_examples(prefix, loss):
    """The sliding window is shorter than a row, so a wrong distance to the shared prefix would show."""
    model = Transformer(SHIFTED, backend())
    rng = np.random.default_rng(0)
    shapes = abstract_adapters(abstract_params(model), LoraSettings(rank=2))
    base = random_params(model)
    params = join_params(base, jax.tree.map(lambda factor: rng.normal(size=factor.shape).astype("f"), shapes))
    lm, parent = dg.LanguageModel(model, params), dg.LanguageModel(model, base)

    examples = random_examples(1, 5, prefix)
    packing = Packing.of(examples, 32)
    rows = list(packing.rows(examples))
    text = rng.integers(MASK, size=(len(rows), 4))
    batch = pack(rows, packing, 64, 3, text, rng)  # There is room for every canvas.
    objective = Conversion(Masked(MASK), trains_encoder=True, denoising_loss=loss, kl_weight=3.0)
    total, found = jax.jit(objective.loss, static_argnums=1)(
        params, model, batch, objective.totals(batch), jax.random.key(0)
    )

    def kl(teacher, student):
        return (np.exp(teacher) * (teacher - student)).sum(-1)

    next_token, denoising = [], []
    for prompt, reply, _ in examples:
        encoder = log_softmax(lm.encoder_logits(prompt + reply), -1)[len(prompt) - 1 :]
        next_token += [-encoder[index, token] for index, token in enumerate(reply)]
        for known in range(len(reply)):
            canvas = log_softmax(lm.decoder_logits(prompt + reply[:known], [MASK] * 4), -1)
            for ahead in range(1, min(4, len(reply) - known)):
                exact = kl(encoder[known + ahead], canvas[ahead])
                denoising.append(exact if loss == "kl" else -canvas[ahead, reply[known + ahead]])
    forgotten = [kl(*(log_softmax(one.encoder_logits(row), -1) for one in (parent, lm))) for row in text]
    expected = {
        "encoder_loss": np.mean(next_token),
        "denoising_loss": np.mean(denoising),
        "parent_kl": np.mean(forgotten),
    }
    assert jax.device_get(found) == pytest.approx(expected, rel=1e-4)
    assert total == pytest.approx(sum(expected.values()) + 2 * expected["parent_kl"], rel=1e-4)


@pytest.mark.parametrize(("enough", "chosen"), [(0.0, 0.5), (0.75, 0.8), (0.98, 0.98), (0.99, 0.995)])
def test_the_lowest_confidence_within_the_tolerance_is_chosen(monkeypatch, enough, chosen):
    def score(self, mode, confidence=None):
        return modes.Score(0.7 if mode == "ar" else 0.69 if confidence >= enough else 0.6, 1, 1)

    monkeypatch.setattr(modes.Scorer, "_score", score)
    assert modes.Scorer(None, [None] * 50, None, []).choose(0.02) == {"confidence": chosen}


@pytest.mark.parametrize(("examples", "ar", "diffusion"), [(29, 1.0, 1.0), (99, 0.0, 0.0), (99, 0.9, 0.8)])
def test_hybrid_mode_is_chosen_where_no_confidence_is_shown_to_be_safe(monkeypatch, examples, ar, diffusion):
    monkeypatch.setattr(modes.Scorer, "_score", lambda _, mode, *rest: modes.Score(diffusion if rest else ar, 1, 1))
    assert modes.Scorer(None, [None] * examples, None, []).choose(0.02) == {"mode": "hybrid"}


@pytest.mark.parametrize(
    ("record", "replies"),
    [({"prompt": "a"}, "parent"), ({"prompt": "a", "response": "b"}, "data"), ({"text": "a"}, "data")],
)
def test_the_file_says_whose_replies_are_learnt(tmp_path, record, replies):
    (tmp_path / "data.jsonl").write_text(json.dumps(record))
    settings = Settings(init="parent", data=DataSettings(path=str(tmp_path / "data.jsonl")))
    assert ConvertObjective().configure(settings).convert.replies == replies


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("convert")
    write_model(folder / "parent", LLAMA_CONFIG)
    prompts = ["".join(letters) for letters in itertools.product("abcd", repeat=3)]
    (folder / "prompts.txt").write_text("\n".join(prompts))
    (folder / "replies.csv").write_text("prompt,response\n" + "".join(f"{one},Hello you\n" for one in prompts))
    return folder


def flags(folder, workdir, data, changes=None):
    keys = {"init": folder / "parent", "data.path": folder / data, "data.heldout_fraction": 0.1}
    keys |= {"model.decoder_rank": 8, "model.canvas_length": 3, "convert.row_tokens": 32, "convert.canvas_tokens": 32}
    keys |= {"optimizer.learning_rate": 0.03, "train.steps": 60, "train.log_every": 1, "train.eval_examples": 3}
    keys |= {"train.checkpoint_every": 40, "train.eval_every": 0}
    return ["train", "--config=convert", f"--workdir={workdir}", *config_flags(keys | (changes or {}))]


def resumes_to_the_same_losses(workdir, arguments):
    def losses():
        return [(line["step"], line["loss"]) for line in metrics_of(workdir)]

    unbroken = losses()
    shutil.rmtree(workdir / "checkpoints" / "60")
    return main(arguments) == 0 and losses() == unbroken


@pytest.mark.slow
def test_with_replies_every_mode_learns_them(cli, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(modes, "_LEAST_EXAMPLES", 3)
    arguments = flags(folder, tmp_path / "run", "replies.csv", {"convert.kl_weight": 0.01})
    code, _, log = cli(*arguments)
    assert code == 0 and "tokens per forward" in log and "Forgotten: AR loss" in log
    lm = dg.load(tmp_path / "run")
    assert lm.sampler_defaults.mode == "diffusion"
    assert f"diffusion, confidence={lm.sampler_defaults.confidence} " in log
    for mode in ("ar", "diffusion", "hybrid"):
        (output,) = lm.generate(
            ["dcb"], mode=mode, max_new_tokens=12, **{"confidence": 0.0} if mode == "diffusion" else {}
        )
        assert output.text == "Hello you" and (mode == "ar" or output.forwards < len(output.tokens))
    assert resumes_to_the_same_losses(tmp_path / "run", arguments)


@pytest.mark.extended
def test_with_prompts_alone_ar_mode_is_the_parents_and_hybrid_mode_is_faster(cli, folder, tmp_path):
    arguments = flags(folder, tmp_path / "run", "prompts.txt", {"convert.parent_tokens": 12})
    code, _, log = cli(*arguments)
    assert code == 0 and "Forgotten: nothing" in log
    assert json.loads((tmp_path / "run/config.json").read_text())["convert"]["replies"] == "parent"
    lm, parent = dg.load(tmp_path / "run"), dg.load(folder / "parent")
    np.testing.assert_array_equal(lm.encoder_logits([3, 9, 27]), parent.encoder_logits([3, 9, 27]))
    (ours,), (theirs,) = (one.generate(["dcb"], max_new_tokens=12) for one in (lm, parent))
    assert ours.tokens == theirs.tokens and ours.forwards < theirs.forwards
    assert resumes_to_the_same_losses(tmp_path / "run", arguments)


@pytest.mark.parametrize(
    ("data", "changes", "saying"),
    [
        ("replies.csv", {"init": ""}, "Give one with --config.init"),
        ("replies.csv", {"data.path": ""}, "Give a file"),
        ("replies.csv", {"lora.rank": 0}, "lora.rank must be above 0"),
        ("replies.csv", {"convert.parent_tokens": 9}, "does not apply to data with replies"),
        ("replies.csv", {"sft.encoder_weight": 2}, "does not apply with objective=convert"),
        ("replies.csv", {"objective": "sft", "convert.row_tokens": 256, "convert.canvas_tokens": 128}, "shifted model"),
        ("prompts.txt", {"convert.kl_weight": 2}, "AR mode is not trained"),
        ("prompts.txt", {"convert.canvas_tokens": 0}, "must be above 0"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(cli, folder, tmp_path, data, changes, saying):
    cli.refuses(*flags(folder, tmp_path / "run", data, changes), saying=saying)
    assert not (tmp_path / "run").exists()
