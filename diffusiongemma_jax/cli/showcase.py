"""The end of `train`: the model at work on something that it has not seen, its score, and what to try next."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from diffusiongemma_jax.checkpoints.sources import open_source
from diffusiongemma_jax.cli.arguments import command_line
from diffusiongemma_jax.cli.display import print_sudoku_steps
from diffusiongemma_jax.core.errors import printable
from diffusiongemma_jax.lm import LanguageModel, prepare
from diffusiongemma_jax.model import abstract_params
from diffusiongemma_jax.model.quantization import abstract_quantized, read_quantized
from diffusiongemma_jax.tasks import Problem, Sudoku
from diffusiongemma_jax.training.experiment import Experiment
from diffusiongemma_jax.training.writers import describe_heldout

_MOST_GRIDS = 7


def show_result(experiment: Experiment, workdir: Path, metrics: Mapping[str, float], plugins: Sequence[str]) -> None:
    """Prints the held-out score and a command to try next. For Sudoku, it first shows a puzzle being solved."""
    data = experiment.objective.data
    record = experiment.record
    checkpoint = f"--checkpoint={workdir}"
    shifted = experiment.trainer.model.config.shifted
    if isinstance(data.task, Sudoku) and data.problems and not shifted:
        model = experiment.trainer.model  # Training's own model and batch size, whose sampler is compiled.
        source = open_source(workdir)
        if source.is_lora:
            template = abstract_quantized(model, source.quantize, source.prequantized())
        else:
            template = abstract_params(model)
        weights = read_quantized(source.read_params, model, template)
        hardest = max(data.problems, key=lambda problem: problem.prompt.count("0"))
        _show_sudoku(experiment.language_model(weights), data.task, hardest, data.eval_batch_size)
    scored = {key.removeprefix("heldout/") for key in metrics if key.startswith("heldout/")}
    if scored >= {"accuracy", "effective_steps", "loop_rate"}:
        print(
            f"Held out: {metrics['heldout/accuracy']:.1%} of {len(data.problems)} right, in "
            f"{metrics['heldout/effective_steps']:.1f} steps on average (loop rate {metrics['heldout/loop_rate']:.1%})."
        )
    elif scored >= {"loss", "encoder_loss"}:
        print(f"Held-out loss: {metrics['heldout/loss']:.3f} denoising, {metrics['heldout/encoder_loss']:.3f} AR.")
    elif scored:
        loops = f" (loop rate {metrics['heldout/loop_rate']:.1%})" if "loop_rate" in scored else ""
        print(f"At the end: {describe_heldout(metrics)}{loops}.")
    # With the parent's weights in AR mode, hybrid mode is the one that loses nothing.
    flags = ["--mode=hybrid"] if shifted and not record.settings.lora.targets else []
    flags += [f"--plugin={file}" for file in plugins]
    if data.task is not None and not (record.settings.data.path or record.settings.data.sources):
        following = command_line("eval", checkpoint, f"--task={record.settings.data.task}", *flags)
    else:
        prompts = [problem.prompt for problem in data.problems if isinstance(problem.prompt, str)]
        usual = "Once upon a time" if record.tokenizer.plain else "Hello"
        following = command_line("sample", checkpoint, f"--prompt={prompts[0] if prompts else usual}", *flags)
    print(f"\nThe run is in {workdir}. Next, try:\n  {printable(following)}")


def _show_sudoku(lm: LanguageModel, task: Sudoku, problem: Problem, rows: int) -> None:
    assert lm.tokenizer is not None
    if not len(lm.tokenizer.document(problem.prompt)) == len(problem.prompt) < lm.config.canvas_length:
        return  # The picture needs one token a cell, and the whole grid in one canvas.
    generator, (prompt,) = prepare(lm, [problem.prompt], 0, {"mode": "diffusion"})
    frames = list(generator.first_canvas_frames(prompt, rows))
    grids = [
        (
            f"step {number}",
            "".join(
                lm.tokenizer.decode([token])[:1] if accepted else " " for token, accepted in zip(*frame, strict=True)
            ),
        )
        for number, frame in enumerate(frames, 1)
    ]
    answer = lm.tokenizer.decode([token for token in frames[-1].argmax if token not in lm.stop_tokens])
    print("\nA held-out puzzle being denoised. A dot is a cell that is still noise.\n")
    print_sudoku_steps(problem.prompt, [*grids[:-1][: _MOST_GRIDS - 1], grids[-1]])
    print(f"{'Solved' if task.is_correct(problem, answer) else 'Not solved'} in {len(frames)} steps.")
