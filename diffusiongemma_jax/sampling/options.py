"""From a checkpoint's sampler settings and a caller's options to a sampler. An option with no effect is refused."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError, unknown
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.schema import parse
from diffusiongemma_jax.diffusion.corruptions import build_corruption
from diffusiongemma_jax.diffusion.pytrees import check_traced
from diffusiongemma_jax.model import ModelConfig
from diffusiongemma_jax.sampling.rules import RULE_SETTINGS, rule_takes
from diffusiongemma_jax.sampling.sampler import Sampler

_OF_REQUESTS = {"max_new_tokens", "think", "special_tokens", "tools"}  # They apply whatever the sampler is.
_OF_WEIGHTS = {"corruption", "corruption_args"}
_UNSHIFTED = ModelConfig()


def choose_sampler(
    defaults: SamplerSettings, options: Mapping[str, Any], stop_tokens: tuple[int, ...], config: ModelConfig
) -> tuple[SamplerSettings, Sampler]:
    """`defaults` under the keywords of `generate`, where None leaves a default alone, and the sampler for them."""
    given = {name: value for name, value in options.items() if value is not None}
    rules = {kind: given[kind] for kind in RULE_SETTINGS if callable(given.get(kind))}
    not_settings = {"sampler", "fixed", "tools", *rules}
    settings = apply_options(defaults, {name: given[name] for name in given if name not in not_settings})
    if "sampler" in given:
        return settings, _fit_to_model(given.pop("sampler"), given, settings, stop_tokens, config)
    refuse_idle_options(settings, given, config)
    sampler = build_sampler(settings, stop_tokens, config)
    for kind, rule in rules.items():
        idle = given.keys() & {f"{kind}_args", RULE_SETTINGS[kind]}
        if idle:
            raise UsageError(f"{min(idle)} does not apply to a rule that is given as an object. Set it on the object.")
        sampler = _with_field(sampler, kind, check_traced(f"The {kind} rule", rule))
    return settings, sampler


def apply_options(defaults: SamplerSettings, options: Mapping[str, Any], prefix: str = "") -> SamplerSettings:
    """`defaults` with `options` on top. Messages name each key with `prefix` before it."""
    values = dataclasses.asdict(defaults)
    for name in options:
        if name in _OF_WEIGHTS and options[name] != values[name]:
            raise UsageError(f"{prefix}{name} belongs to the weights. Choose it in SFT, with noise.{name}.")
        if name not in values:
            raise unknown("sampler option", prefix + name, (prefix + known for known in values))
    for kind in ("mode", *RULE_SETTINGS):
        if options.get(kind, values[kind]) != values[kind]:
            values[f"{kind}_args"] = {}  # They were another component's.
    return parse(SamplerSettings, values | dict(options), prefix)


def refuse_idle_options(
    settings: SamplerSettings, options: Mapping[str, Any], config: ModelConfig = _UNSHIFTED
) -> None:
    """Raises if one of the caller's `options` has no effect."""
    taken = _registered(settings.mode).class_for(config).options
    idle = options.keys() - taken - _OF_REQUESTS - _OF_WEIGHTS - {"mode", "mode_args"}
    if idle:
        raise UsageError(
            f"{min(idle)} does not apply{' to a shifted model' if config.shifted else ''} in {settings.mode} mode. "
            f"Leave it out, or change the mode. This one takes: {', '.join(sorted(taken)) or 'only mode_args'}."
        )
    for kind, name in RULE_SETTINGS.items():
        if name in options and not rule_takes(kind, getattr(settings, kind), name):
            raise UsageError(f"{name} does not apply to the {kind} rule {getattr(settings, kind)!r}. Leave it out.")
    if settings.temperature == 0 and (options.get("top_k", 0) > 0 or options.get("top_p", 1) < 1):
        raise UsageError("top_k and top_p do not apply at temperature 0, which is greedy. Set a temperature.")


def takes_option(mode: str, name: str, config: ModelConfig) -> bool:
    """Whether a keyword of `generate` applies to a model in this mode."""
    return name in _registered(mode).class_for(config).options


def build_sampler(settings: SamplerSettings, stop_tokens: tuple[int, ...], config: ModelConfig = _UNSHIFTED) -> Sampler:
    """The sampler that `settings.mode` names, for a model."""
    registered = _registered(settings.mode)
    cls = registered.class_for(config)
    fields = cls.fields_from(settings, config) | {"stop_tokens": stop_tokens}
    arguments = {field.name for field in dataclasses.fields(cls)} - {*fields, "_classes"}
    for name in settings.mode_args:
        if name in cls.options - arguments:
            raise UsageError(f"{name} is a sampler setting of its own. Take it out of mode_args.")
        if name not in arguments:
            raise unknown(f"argument of {settings.mode} mode", name, arguments)
    return check_traced(
        f"The sampler {settings.mode!r}", parse(cls, settings.mode_args, "mode_args.").replace(**fields)
    )


def components_of(settings: SamplerSettings) -> list[tuple[str, str]]:
    """The kind and name of each registered component that the sampler is made of."""
    cls = _registered(settings.mode)
    components = [("sampler", settings.mode)]
    for kind in sorted(cls.options & RULE_SETTINGS.keys()):
        components.append((kind, getattr(settings, kind)))
        if "schedule" in getattr(settings, f"{kind}_args"):
            components.append(("schedule", getattr(settings, f"{kind}_args")["schedule"]))
    return [*components, ("corruption", settings.corruption)] if cls.denoises else components


def _registered(mode: str) -> type[Sampler]:
    cls = registry.lookup("sampler", mode)
    if not issubclass(cls, Sampler):
        raise UsageError(f"The sampler {mode!r} must be a subclass of sampling.Diffusion or sampling.Sampler.")
    return cls


def _fit_to_model(
    sampler: Any, options: Mapping[str, Any], settings: SamplerSettings, stops: tuple[int, ...], config: ModelConfig
) -> Sampler:
    """An object is used as it is given, but for what belongs to the weights: their stop tokens and their noise."""
    if not isinstance(sampler, Sampler):
        raise UsageError(f"sampler takes an instance of sampling.Sampler, not {sampler!r}. A name goes in mode.")
    name = type(sampler).__name__
    idle = options.keys() - _OF_REQUESTS - (sampler.options & {"fixed"})
    if idle:
        raise UsageError(f"{min(idle)} does not apply beside sampler={name}(…), which is used as given. Leave it out.")
    if sampler.class_for(config) is not type(sampler):
        raise UsageError(f"{name} does not apply to this model. Use {sampler.class_for(config).__name__}.")
    if sampler.denoises and settings.corruption != SamplerSettings.corruption:
        sampler = _with_field(sampler, "corruption", build_corruption(settings))
    return check_traced(f"The sampler {name}", sampler.replace(stop_tokens=sampler.stop_tokens or stops))


def _with_field(sampler: Sampler, name: str, value: Any) -> Sampler:
    """Sets a field of `sampler`, or of a sampler inside it, such as a drafter."""

    def has_field(node: Any) -> bool:
        return isinstance(node, Sampler) and name in vars(node)

    return jax.tree.map(lambda x: x.replace(**{name: value}) if has_field(x) else x, sampler, is_leaf=has_field)
