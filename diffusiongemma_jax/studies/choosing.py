"""`choose`: the setting that is best on the validation problems is then scored on the test problems."""

from collections.abc import Sequence

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.settings import StudySettings
from diffusiongemma_jax.studies.comparisons import Findings
from diffusiongemma_jax.studies.points import LISTED, REFERENCE, Changes, Point
from diffusiongemma_jax.studies.results import Result


def to_test(study: StudySettings) -> Changes:
    """What takes a point from the validation problems to the test problems."""
    if bool(study.eval.data) != bool(study.test_data) or (study.test_data and study.test_data == study.eval.data):
        raise UsageError("To choose on files, give the validation file as eval.data, and another file as test_data.")
    return {"eval.data": study.test_data} if study.test_data else {"eval.split": "test"}


def finalists(results: Sequence[Result], study: StudySettings) -> list[Point]:
    """The control and the winner, with each seed. None until every point is finished, or the choice could change."""
    if not all(one.measurement for one in results):
        return []
    findings = Findings(results, study.report)
    candidates = [one for one in findings.measured if REFERENCE not in one.factors]
    if not candidates:
        return []
    winner = findings.best(candidates)
    return [
        result.point._replace(
            changes=result.point.changes | to_test(study),
            factors={LISTED: f"{result.point.name} ({'chosen' if one is winner else 'control'})"},
            is_test=True,
        )
        for one in dict.fromkeys([candidates[0], winner])
        for result in one.by_seed.values()
    ]
