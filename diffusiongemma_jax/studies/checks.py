"""What a study can refuse before it trains or scores anything."""

import contextlib
import functools
from collections.abc import Sequence

from ml_collections import ConfigDict

from diffusiongemma_jax.checkpoints.sources import open_source
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.settings import StudySettings
from diffusiongemma_jax.evaluation.benchmarks import check_benchmark
from diffusiongemma_jax.studies.choosing import to_test
from diffusiongemma_jax.studies.folder import digest
from diffusiongemma_jax.studies.logged import heldout_keys
from diffusiongemma_jax.studies.measure import problems_of
from diffusiongemma_jax.studies.points import Point, settings_of
from diffusiongemma_jax.studies.problem_sets import problem_keys, refuse_unlike_heldout, refuse_unlike_problems
from diffusiongemma_jax.studies.results import Problems

_DECIDING = ("eval.", "data.", "checkpoint", "noise.corruption")


def check_study(config: ConfigDict, study: StudySettings, points: Sequence[Point]) -> None:
    """Refuses points that could not be compared. A mistake in one point is left for that point to report."""
    data_of = functools.cache(lambda checkpoint, base: open_source(checkpoint, base=base).data)
    distinct: dict[str, Point] = {}
    for point in points:
        distinct.setdefault(
            digest({key: one for key, one in point.changes.items() if key.startswith(_DECIDING)}), point
        )
    by_request: dict[str, dict[str, Problems]] = {}
    heldout = {}
    for point in distinct.values():
        with contextlib.suppress(UsageError):
            settings = settings_of(config, point.changes, point.seed)
            data = data_of(settings.checkpoint, settings.base) if settings.checkpoint else settings.data
            name = point.model_name or point.name
            by_request.setdefault(digest(problem_keys(settings.eval)), {})[name] = problems_of(settings, data)
            if not settings.checkpoint:
                heldout[name] = heldout_keys(settings)
    for by_point in by_request.values():
        refuse_unlike_problems(by_point)
    is_scored = any(problems.id for by_point in by_request.values() for problems in by_point.values())
    measure = study.report.measure.replace("/", "_") or ("" if is_scored else "heldout_loss")
    if measure.startswith("heldout_"):
        refuse_unlike_heldout(measure, heldout)
    if study.choose:
        changes = to_test(study)
        if by_request and (len(by_request) > 1 or not is_scored):
            raise UsageError("choose needs one set of problems for all the points. Give it with the keys under eval.")
        first = settings_of(config, points[0].changes | changes, points[0].seed)
        if study.test_data:  # or a mistake in it would show only at the very end
            check_benchmark(first.eval, data_of(first.checkpoint, first.base) if first.checkpoint else first.data)
    elif study.test_data:
        raise UsageError("test_data applies only with choose. To score every point on a file, use eval.data.")
