"""What an export's README.md says of its run, and what it keeps to itself."""

import dataclasses
import shutil

import yaml

import diffusiongemma_jax as dg
from diffusiongemma_jax.checkpoints.record import Base, read_record, write_record


def test_a_card_names_the_base_and_the_data_without_paths_or_markup(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    record = read_record(run)
    data = dataclasses.replace(record.settings.data, path="/home/ada/a`b\n# <img src=x>.csv")
    start = Base("/home/ada/.cache/huggingface/hub/models--owner--model/snapshots/abc123", "", "")
    settings = dataclasses.replace(record.settings, data=data)
    write_record(run, dataclasses.replace(record, settings=settings, start=start))
    dg.export(f"{run}@3", tmp_path / "out")

    card = (tmp_path / "out/README.md").read_text()
    front = yaml.safe_load(card.split("---")[1])
    assert (front["base_model"], front["library_name"]) == ("owner/model", "transformers")
    assert "text-diffusion" in front["tags"]
    assert {"- Objective: `sft`", "- Data: `` a`b # <img src=x>.csv ``"} <= set(card.splitlines())
    assert "Steps: 3 of 6" in card and "EMA" in card
    assert "/ada" not in card and str(tmp_path) not in card
