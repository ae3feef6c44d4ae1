"""The likelihood bound at three canvas lengths, on `train.txt` and `heldout.txt` in the folder that is passed."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import sft, study

WINDOW = 128


def get_config(folder: str = ".") -> ConfigDict:
    config = study.get_config(sft.get_config())
    config.data.update(path=f"{folder}/train.txt", heldout_fraction=0.01)
    config.optimizer.update(name="muon", learning_rate=0.01, schedule="linear", final_fraction=0.0)
    config.train.update(steps=800, eval_every=200, eval_examples=32)
    config.points = tuple(
        {"name": f"canvas {length}", "model.canvas_length": length, "data.text_canvases": WINDOW // length}
        for length in (4, 16, 64)
    )
    config.ar = True
    config.eval.update(task="text", data=f"{folder}/heldout.txt", judge="HuggingFaceTB/SmolLM2-135M-Instruct")
    config.eval.task_args.update(window_tokens=WINDOW, draws=8)
    return config
