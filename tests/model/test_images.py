"""Images as users have them. tests/parity/test_images.py has the tower."""

import base64
import functools
import io
import json
import shutil

import jax
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import diffusiongemma_jax as dg
from diffusiongemma_jax.core.settings import DataSettings
from diffusiongemma_jax.data.columns import Columns
from diffusiongemma_jax.data.datasets import DatasetBuilder
from diffusiongemma_jax.data.reader import Reader
from diffusiongemma_jax.model import ModelConfig, VisionConfig
from diffusiongemma_jax.tasks import MultipleChoice
from diffusiongemma_jax.text.byte_tokenizer import ByteTokenizer
from diffusiongemma_jax.text.images import PromptImage, content_of, to_patches, token_grid
from diffusiongemma_jax.text.messages import for_display, images_in, text_of
from tests.support import TINY_MODEL, assert_trees_close, config_flags, exhaustive, metrics_of

VISION = VisionConfig(patch_size=2, max_tokens=6)
GREY = np.random.default_rng(0).integers(0, 256, (8, 12), np.uint8)  # Exactly 2 × 3 tokens.


def read_prompts(path, task=None):
    return Reader("eval", Columns(image="image"), task=task).all_records(path)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def patches(source):
    return to_patches([[PromptImage(source, 0, *token_grid(source, VISION))]], 1, VISION)


def turned(orientation, kind="PNG"):
    """As a camera stores it."""
    (exif := Image.Exif())[0x0112] = orientation
    stored = [GREY, GREY[:, ::-1], GREY[::-1, ::-1], GREY[::-1]]
    stored += [GREY.T, np.rot90(GREY), GREY[::-1, ::-1].T, np.rot90(GREY, -1)]
    return saved(Image.fromarray(stored[orientation - 1]), kind, exif=exif)


SAME = {
    "array": lambda: GREY,
    "rgb": lambda: Image.fromarray(GREY).convert("RGB"),
    "palette": lambda: saved(Image.fromarray(GREY).convert("P"), "GIF"),
    "16 bits": lambda: saved(Image.fromarray(GREY.astype(np.uint16) * 257)),
    "cmyk": lambda: saved(Image.fromarray(GREY).convert("CMYK"), "TIFF"),
    "black ink on a clear ground": lambda: saved(Image.fromarray(np.dstack([0 * GREY, 255 - GREY]))),
    **{f"exif {number}": functools.partial(turned, number) for number in range(1, 9)},
    "exif in a tiff": functools.partial(turned, 6, "TIFF"),
    "cut exif": lambda: saved(Image.fromarray(GREY), exif=b"Exif\0\0II*\0\x08"),
    "garbled exif": lambda: saved(Image.fromarray(GREY), "WEBP", lossless=True, exif=b"Exif\0\0not a header"),
    "data url": lambda: "data:image/png;base64," + base64.b64encode(saved(Image.fromarray(GREY))).decode(),
}


@pytest.mark.parametrize("name", SAME)
def test_every_way_of_saving_a_picture_gives_its_pixels(name):
    found = patches(SAME[name]())
    assert (found.columns.item(), found.counts.item()) == (3, 6)
    for token, patch in np.ndindex(6, 4):
        top, left = token // 3 * 4 + patch // 2 * 2, token % 3 * 4 + patch % 2 * 2
        assert found.pixels[0, 0, token, patch].tolist() == GREY[top : top + 2, left : left + 2].repeat(3).tolist()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.png", "missing.png: No such file"),
        ("https://example.invalid/a.png", "never fetched"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n", "is not JPEG"),
        (saved(Image.fromarray(GREY))[:-40], "truncated"),
        (saved(Image.new("1", (101, 100))), "more than 10,000 pixels"),
        (GREY / 255, "uint8 array"),
        (None, "not None"),
    ],
    ids=range(7),
)
def test_a_bad_image_is_refused(monkeypatch, source, message):
    monkeypatch.setattr("diffusiongemma_jax.text.images.MAX_PIXELS", 10_000)
    with pytest.raises(dg.UsageError, match=message):
        patches(source)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data" / "in").mkdir(parents=True)
    Image.fromarray(GREY).save(tmp_path / "data" / "in" / "a.png")
    Image.fromarray(GREY.T[:, :5]).save(tmp_path / "data" / "b.png")
    records = [{"prompt": "What?", "response": "A", "image": ["in/a.png", "b.png"]}, {"prompt": "Hi", "response": "B"}]
    records.append({"prompt": "What?", "response": "C", "image": "b.png"})
    (tmp_path / "data" / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return tmp_path / "data"


def test_each_way_of_listing_images_gives_the_same_prompt(folder):
    names, text = ["in/a.png", "b.png"], {"type": "text", "text": "What?"}
    contents = [(folder / name).read_bytes() for name in names]
    parts = [{"type": "image", "path": names[0]}, {"type": "image_url", "image_url": {"url": names[1]}}]
    records = [
        {"messages": [{"role": "user", "content": [*parts, text]}]},
        {"messages": [{"role": "user", "content": [{"type": "image"}, {"type": "image"}, text]}], "image": names},
        {"conversations": [{"from": "human", "value": "<image>\n<image>\nWhat?"}], "image": names},
    ]
    (folder / "b.jsonl").write_text("\n".join(map(json.dumps, records)))
    (folder / "b.csv").write_text('Prompt,Image\nWhat?,"[""in\\\\a.png"", ""b.png""]"\n')
    table = pyarrow.table({"prompt": ["What?"], "image": [[{"bytes": one, "path": "x"} for one in contents]]})
    pyarrow.parquet.write_table(table, folder / "b.parquet")
    found = [one for kind in ("jsonl", "csv", "parquet") for one in read_prompts(f"{folder}/b.{kind}")]
    assert len(found) == 5
    for record in found:
        assert text_of(record.prompt[0]["content"], "*") == "**What?"
        assert list(map(content_of, images_in(record.prompt))) == contents


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "What?\n", "has no column 'image'"),
        ("a.jsonl", '{"prompt": [5, 6], "image": "b.png"}', "take no image"),
        ("a.csv", "prompt,image\n<image> What?,\n", "1 places for images, and image_column has 0"),
    ],
)
def test_an_image_is_never_silently_left_out(folder, name, content, message):
    (folder / name).write_text(content)
    with pytest.raises(dg.UsageError, match=message):
        read_prompts(f"{folder}/{name}")


def test_choices_follow_the_image_that_they_are_about(folder):
    image = SAME["data url"]()
    (folder / "b.jsonl").write_text(json.dumps({"question": "Q", "choices": ["x", "y"], "answer": 1, "image": image}))
    (record,) = read_prompts(f"{folder}/b.jsonl", MultipleChoice(instruction=""))
    prompt, answer = record.problem
    assert (text_of(prompt[0]["content"], "*"), images_in(prompt), answer) == ("*Q\n\nA) x\nB) y", [image], "B")
    assert images_in(for_display(prompt)) == ["data:…"]
    row = {"question": "Is <image> like <image>?", "choices": ["x", "y"], "answer": 1, "image": [image] * 2}
    (folder / "b.jsonl").write_text(json.dumps(row))
    (record,) = read_prompts(f"{folder}/b.jsonl", MultipleChoice(instruction=""))
    prompt, _ = record.problem
    assert text_of(prompt[0]["content"], "*") == "Is * like *?\n\nA) x\nB) y"


def test_a_dataset_follows_its_images_and_not_their_place(folder, tmp_path):
    def build(folder):
        settings = DataSettings(f"{folder}/a.jsonl", image_column="image", heldout_fraction=0.0)
        return DatasetBuilder(settings, ByteTokenizer(), ModelConfig(), 0, 0, lambda: VISION).build()

    before = build(folder)
    assert [[image[1:] for image in row[0].images] for row in before.sources[0]] == [
        [(2, 2, 3), (10, 3, 1)],
        [],
        [(2, 3, 1)],
    ]
    moved = build(folder := shutil.move(folder, tmp_path / "moved"))
    assert moved.fingerprint == before.fingerprint and "moved" in moved.sources[0][0][0].images[0].source
    Image.fromarray(GREY).save(tmp_path / "moved" / "b.png")
    changed = build(folder)
    assert changed.fingerprint != before.fingerprint and changed.sources[0][2][0].images[0][1:] == (2, 2, 3)
    (tmp_path / "moved" / "b.png").unlink()
    with pytest.raises(dg.UsageError, match="line 1: there is no image at"):
        build(folder)


def test_prompts_alone_follow_their_images_too(folder, tmp_path):
    def build(folder):
        settings = DataSettings(f"{folder}/a.jsonl", image_column="image", heldout_fraction=0.0)
        return DatasetBuilder(settings, ByteTokenizer(), ModelConfig(), 0, 0, lambda: VISION).for_prompts(99).build()

    before = build(folder)
    assert [len(prompt.images) for prompt in before.sources[0]] == [2, 0, 1] and before.vision == VISION
    folder = shutil.move(folder, tmp_path / "moved")
    assert build(folder).fingerprint == before.fingerprint
    Image.fromarray(GREY).save(tmp_path / "moved" / "b.png")
    assert build(folder).fingerprint != before.fingerprint


def test_a_model_without_a_tower_refuses_images(cli, tiny_run, folder):
    cli.refuses(
        "sample", f"--checkpoint={tiny_run}", "--prompt=1", f"--image={folder}/b.png", saying="no Gemma 4 vision"
    )


def train_flags(workdir, folder, changes):
    keys = {"data.path": folder / "a.jsonl", "mesh.data": 1, "model.canvas_length": 4, "train.steps": 2}
    keys |= {"train.batch_size": 4, "train.log_every": 1, "sft.self_conditioning_rate": 0}
    return "train", "--config=sft", f"--workdir={workdir}", *config_flags(keys | changes)


SEEING = TINY_MODEL | {"data.image_column": "image", "vision.num_layers": 1, "vision.max_tokens": 6}


@pytest.mark.exhaustive
def test_a_trained_tower_survives_a_run_on_text(cli, folder, tmp_path):
    cli.json(*train_flags(tmp_path / "first", folder, SEEING))
    cli.json(*train_flags(tmp_path / "second", folder, {"init": tmp_path / "first"}))
    first, second = (jax.device_get(dg.load(tmp_path / name)._load_vision()[1]) for name in ("first", "second"))
    assert_trees_close(first, second, 0)
    (output,) = cli.json("sample", f"--checkpoint={tmp_path}/second", "--prompt=What?", f"--image={folder}/b.png")
    assert images_in(output["prompt"]) == [f"{folder}/b.png"] and output["steps"]


@pytest.mark.exhaustive
def test_a_mesh_accumulation_and_rematerialisation_change_no_update(cli, folder, tmp_path):
    cli.json(*train_flags(tmp_path / "one", folder, SEEING))
    changes = {"mesh.fsdp": 2, "mesh.tensor": 2, "train.microbatches": 2, "train.remat": True}
    cli.json(*train_flags(tmp_path / "four", folder, SEEING | changes))
    assert_trees_close(metrics_of(tmp_path / "four"), metrics_of(tmp_path / "one"))


@pytest.mark.extended
@pytest.mark.parametrize("objective", ["sdrl", exhaustive("diffu_grpo")])
def test_rollouts_and_the_loss_on_them_see_the_images_as_generation_does(cli, folder, tmp_path, objective):
    dg.register("reward", "by_bytes")(lambda prompt, reply, record: sum(reply.encode()) / 1000)
    first, second = tmp_path / "first", tmp_path / "second"
    cli.json(*train_flags(first, folder, SEEING | {"optimizer.learning_rate": 0.05}))
    keys = {"objective": objective, "init": first, "data.path": folder / "a.jsonl", "data.image_column": "image"}
    keys |= {"reward.weights.by_bytes": 1, "mesh.data": 1, "train.steps": 1, "train.batch_size": 3}
    keys |= {"rollout.sampler.max_steps": 3, "rollout.save_every": 1, "rl.canvas_weight": int(objective == "sdrl")}
    (last,) = cli.json("train", "--config=sdrl", f"--workdir={second}", *config_flags(keys))

    saved = [json.loads(line) for line in (second / "rollouts" / "1.jsonl").read_text().splitlines()][::4]
    generated = dg.load(first).generate([one["prompt"] for one in saved], max_steps=3)
    assert sorted(len(images_in(one["prompt"])) for one in saved) == [0, 1, 2]
    for one, output in zip(saved, generated, strict=True):
        assert one["log_probs"] == pytest.approx(output.log_probs, abs=1e-4)
    assert last.get("ratio_deviation", 0) < 1e-4
    before, after = (dg.load(run)._load_vision()[1]["vision"] for run in (first, second))
    assert not jax.tree.all(jax.tree.map(np.allclose, before, after))
