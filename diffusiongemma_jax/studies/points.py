"""From a study's config to its points, and from a point to its settings. No JAX."""

import copy
import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from diffusiongemma_jax.core.config import apply_changes, plain_values, type_of
from diffusiongemma_jax.core.errors import UsageError, printable, unknown
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.schema import check, flatten, parse
from diffusiongemma_jax.core.settings import Settings, StudySettings

MAX_POINTS = 10_000
POINT = "point:"  # With `init` set to this and a name, a point trains on from the run of the point of that name.
_SCORING = ("sampler", "eval")  # A point's changes in these groups train nothing again.
_STUDY_WIDE = ("seed", "seeds", "grid", "points", "ar", "hybrid", "report", "choose", "test_data")
_WITH_A_CHECKPOINT = (*_SCORING, *_STUDY_WIDE, "checkpoint", "base", "mesh")

# A factor is something that a study varies: a key of its grid, or one of these.
LISTED = "point"  # which of `points` it is
REFERENCE = "reference"  # the mode of a point that `ar` or `hybrid` added
BUDGET = "sampler.max_steps"

Changes = dict[str, Any]


class Point(NamedTuple):
    changes: Changes  # to the study's config, by dotted key
    seed: int
    model_name: str  # says how its weights differ from the other points'
    scoring_name: str  # and how its sampler and its problems do
    factors: Mapping[str, str] = {}  # its level of each
    is_test: bool = False  # whether `choose` added it

    @property
    def name(self) -> str:
        name = ", ".join(filter(None, (self.model_name, self.scoring_name))) or "as configured"
        return f"{name}, on test" if self.is_test else name

    @property
    def model_changes(self) -> Changes:
        return {key: value for key, value in self.changes.items() if _group(key) not in _SCORING}

    def __str__(self) -> str:
        return f"{self.name}, seed {self.seed}"


def expand(config: ConfigDict) -> list[Point]:
    """Refuses an unknown key now. A bad value fails only the points that have it."""
    study = parse(StudySettings, plain_values(config))
    axes = {key: _axis(key, values) for key, values in flatten(study.grid).items() if values not in ([], ())}
    if study.seeds and study.seed != Settings().seed:
        raise UsageError("seed does not apply beside seeds. Put it in that list, as in --config.seeds=[3].")
    listed = [_listed(point, axes) for point in study.points or ({},)]
    seeds = _axis("seeds", [check("seeds", seed, int, at_least=0) for seed in study.seeds or (study.seed,)], "")
    count = len(listed) * len(seeds) * math.prod(map(len, axes.values()))
    if count > MAX_POINTS:
        raise UsageError(f"This study has {count:,} points, and the limit is {MAX_POINTS:,}. Cut it into several.")
    named = [
        (name, own | dict(zip(axes, values, strict=True)))
        for name, own in listed
        for values in itertools.product(*axes.values())
    ]
    for _, changes in named:
        _check_keys(study, changes)
    every = [changes for _, changes in named]
    labels = labels_of([key for key in axes if len(axes[key]) > 1] + [key for _, own in listed for key in own])
    variants = [_variant(name, changes, axes, labels, [own for _, own in listed]) for name, changes in named]
    references = _in_mode(variants, "ar", "AR") if study.ar else []
    references += _in_mode(variants, "hybrid", "hybrid") if study.hybrid else []
    variants += references
    _axis("the points", every, "")
    _axis("the points' names", [variant.name for variant in variants], "")
    return [variant._replace(seed=seed) for variant in variants for seed in seeds]


def settings_of(config: ConfigDict, changes: Changes, seed: int) -> StudySettings:
    """Changes are made in the config, so that its references follow them."""
    changed = copy.deepcopy(config)
    apply_changes(changed, [*changes.items(), ("seed", seed)], StudySettings)
    settings = parse(StudySettings, plain_values(changed))
    if settings.choose and not settings.eval.data and "eval.split" not in changes:
        return dataclasses.replace(settings, eval=dataclasses.replace(settings.eval, split="validation"))
    return settings


def point_of(changes: Changes, factors: list[str], seed: int) -> Point:
    """For a run that no study trained."""
    labels = labels_of(factors)
    levels = {key: _level(value) for key, value in changes.items()}
    name = ", ".join(level if key == "checkpoint" else f"{labels[key]}={level}" for key, level in levels.items())
    return Point(changes, seed, name, "", levels)


def parent_of(point: Point, points: Sequence[Point], config: ConfigDict) -> Point:
    """The point of the same seed that `point` names as its `init`."""
    trained = {
        POINT + one.model_name: one
        for one in points
        if one.seed == point.seed and not one.changes.get("checkpoint", config.get("checkpoint"))
    }
    line = [point]  # Its ancestors are followed, to refuse a circle.
    while (init := line[-1].changes.get("init", config.get("init", ""))).startswith(POINT):
        if init not in trained:
            raise unknown("init", init, trained)
        if trained[init] in line:
            raise UsageError(f"init={init} leads back to itself. Give one of these points another init.")
        line.append(trained[init])
    return line[1]


def training_part(study: StudySettings) -> Settings:
    return Settings(**{field.name: getattr(study, field.name) for field in dataclasses.fields(Settings)})


def _group(key: str) -> str:
    return key.partition(".")[0]


def _axis(key: str, values: Any, prefix: str = "grid.") -> list[Any]:
    if not isinstance(values, list | tuple):
        raise UsageError(f"{prefix}{key} must be a list, such as [{json.dumps(values)}].")
    seen = set()
    for value in values:
        text = json.dumps(value, sort_keys=True)
        if text in seen:
            raise UsageError(f"{text:.200} comes twice in {prefix}{key}. Remove one.")
        seen.add(text)
    return list(values)


def _listed(point: Mapping[str, Any], axes: Changes) -> tuple[str, Changes]:
    changes = flatten(point)
    both = changes.keys() & axes.keys()
    if both:
        raise UsageError(f"{min(both)} is in both grid and points. Keep it in one.")
    return check("A point's name", changes.pop("name", ""), str), changes


def _check_keys(study: StudySettings, changes: Changes) -> None:
    options = [field.name for field in dataclasses.fields(SamplerSettings)]
    for key in (*changes, *(f"sampler.{name}" for name in study.sampler)):
        type_of(key, StudySettings)
        if _group(key) in _STUDY_WIDE:
            raise UsageError(f"{key} cannot vary from point to point. For several seeds, list them in seeds.")
        if _group(key) == "sampler" and key.split(".")[1] not in options:
            raise unknown("config key", key, (f"sampler.{name}" for name in options))
    if study.choose and changes.keys() & {"eval.split", "eval.data"}:
        raise UsageError(
            "With choose, every point is scored on the validation problems. Do not vary the split or file."
        )
    if changes.get("checkpoint", study.checkpoint):
        usual, given = (flatten(dataclasses.asdict(one)) for one in (StudySettings(), study))
        for key in (*changes, *(key for key in given if given[key] != usual.get(key))):
            if _group(key) not in _WITH_A_CHECKPOINT:
                raise UsageError(f"{key} does not apply with checkpoint, which is only scored. To train it, use init.")
    elif not any(changes.get(f"data.{key}", getattr(study.data, key)) for key in ("path", "task", "sources")):
        raise UsageError("This study needs a model to score: --config.checkpoint=SRC. Or give it data to train on.")


def labels_of(keys: list[str]) -> dict[str, str]:
    """A key's last word, unless another has the same."""
    lasts = {key: key.rpartition(".")[2] for key in keys}
    return {key: last if list(lasts.values()).count(last) == 1 else key for key, last in lasts.items()}


def _level(value: Any) -> str:
    return printable(value if isinstance(value, str) else json.dumps(value))


def _variant(
    name: str, changes: Changes, axes: Changes, labels: dict[str, str], listed_changes: list[Changes]
) -> Point:
    own = [key for key in changes if key not in axes]
    # A point that changes nothing is the control of whatever the others change.
    named_for = own or [key for other in listed_changes for key in other]
    names_scoring = bool(named_for) and all(_group(key) in _SCORING for key in named_for)

    def word(key: str) -> str:
        return _level(changes[key]) if key == "checkpoint" else f"{labels[key]}={_level(changes[key])}"

    def words(scoring: bool) -> Iterator[str]:
        if name and scoring == names_scoring:
            yield printable(name)
        for key in changes:
            if key in labels and (_group(key) in _SCORING) == scoring and not (name and key in own):
                yield word(key)

    listed = printable(name) or ", ".join(map(word, own)) or "as configured"
    factors = {LISTED: listed} if len(listed_changes) > 1 else {}
    factors |= {key: _level(changes[key]) for key in axes if len(axes[key]) > 1}
    return Point(changes, 0, ", ".join(words(False)), ", ".join(words(True)), factors)


def _in_mode(variants: list[Point], mode: str, label: str) -> list[Point]:
    """One for each model and each set of problems."""
    found: dict[str, Point] = {}
    lists_models = len({json.dumps(_own_model_changes(one), sort_keys=True) for one in variants}) > 1
    for variant in variants:
        factors = {key: level for key, level in variant.factors.items() if _group(key) != "sampler"}
        if not lists_models:
            factors.pop(LISTED, None)
        kept = {key: value for key, value in variant.changes.items() if _group(key) != "sampler"}
        problems = [f"{key}={value}" for key, value in kept.items() if _group(key) == "eval"]
        name = printable(", ".join([label, *problems]))
        point = Point(kept | {"sampler.mode": mode}, 0, variant.model_name, name, factors | {REFERENCE: label})
        found.setdefault(json.dumps(kept, sort_keys=True), point)
    return list(found.values())


def _own_model_changes(variant: Point) -> Changes:
    """Those that come from its entry in `points`, and are not the sampler's."""
    return {key: one for key, one in variant.changes.items() if key not in variant.factors and _group(key) != "sampler"}
