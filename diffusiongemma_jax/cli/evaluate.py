"""`diffusiongemma eval`."""

import json
import logging

from absl import flags

from diffusiongemma_jax.cli import generation_flags
from diffusiongemma_jax.cli.arguments import Command, Overrides
from diffusiongemma_jax.cli.display import scores_table
from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.config import read_value
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import check
from diffusiongemma_jax.core.settings import DataSettings
from diffusiongemma_jax.data.records import Columns, read_problems
from diffusiongemma_jax.tasks import GeneratedTask, Problem, Task
from diffusiongemma_jax.tasks.task import heldout_problems

_GENERATED_PROBLEMS = 512

log = logging.getLogger(__name__)


def _define(values: flags.FlagValues) -> None:
    generation_flags.define_checkpoint(values)
    for name, text in {
        "task": f"{', '.join(registry.names('task'))}, or your own. The default is the run's task.",
        "task_args": 'The arguments as JSON, such as {"max_blanks": 22}, on top of those the run trained with.',
        "data": "A file of problems. Without it, the task generates problems that no run trains on.",
        "response_column": "The file's response column, if it has an unusual name.",
    }.items():
        flags.DEFINE_string(name, "", text, flag_values=values)
    text = f"The most problems to score (default: all of --data, or {_GENERATED_PROBLEMS} generated ones)."
    flags.DEFINE_integer("limit", None, text, flag_values=values)
    generation_flags.define(values)


def _task(values: flags.FlagValues, trained_on: DataSettings) -> Task:
    if not (name := values.task or trained_on.task):
        raise UsageError(f"This checkpoint has no task of its own. Give --task: {', '.join(registry.names('task'))}.")
    if values.task_args and values.data and name.startswith("sudoku"):
        raise UsageError("--task_args shapes generated puzzles, so it does not apply with --data.")
    arguments = check("--task_args", read_value(values.task_args or "{}"), dict[str, object])
    # A run's own task also answers to the name of its family, as `sudoku4` does to `sudoku`.
    if trained_on.task in registry.names("task") and issubclass(
        registry.lookup("task", trained_on.task), registry.lookup("task", name)
    ):
        name, arguments = trained_on.task, trained_on.task_args | arguments
    return registry.build("task", name, arguments, "task_args")


def _problems(values: flags.FlagValues, task: Task) -> list[Problem]:
    limit = check("--limit", values.limit, int | None, at_least=1)
    if values.data:
        return read_problems(values.data, task, Columns(values.prompt_column, values.response_column))[:limit]
    if values.prompt_column or values.response_column:
        raise UsageError("--prompt_column and --response_column apply only to --data=FILE.")
    if not isinstance(task, GeneratedTask):
        raise UsageError("This task generates no problems. Give them with --data=FILE.")
    return heldout_problems(task, "test", limit or _GENERATED_PROBLEMS)


def _run(values: flags.FlagValues, overrides: Overrides) -> None:
    from diffusiongemma_jax.evaluation.scores import evaluate
    from diffusiongemma_jax.store.sources import open_source

    source = open_source(values.checkpoint, values.averaged, values.base)
    task = _task(values, source.data)
    problems = _problems(values, task)
    lm, options = generation_flags.load(source, values, [problem.prompt for problem in problems])
    scores = evaluate(lm, task, problems, **options)
    if scores["length_rate"]:
        log.warning(f"{scores['length_rate']:.1%} of the replies were cut off by max_new_tokens.")
    print(json.dumps(scores) if values.json else scores_table(scores))


COMMAND = Command(
    summary="Score quality and speed.",
    examples=[
        "--checkpoint=runs/sudoku6 --task=sudoku --max_steps=4",
        "--checkpoint=runs/mine --task=exact_match --data=test.jsonl --json",
    ],
    define=_define,
    run=_run,
    required=["checkpoint"],
    on_a_mesh=True,
)
