"""A run's `config.json`: its settings, its fingerprints, and what it began from."""

import dataclasses
import importlib.metadata
import os
import platform
import uuid
from collections.abc import Callable
from pathlib import Path

from diffusiongemma_jax import __version__
from diffusiongemma_jax.checkpoints import version_1
from diffusiongemma_jax.core import checksums
from diffusiongemma_jax.core.checksums import Damage
from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.core.files import read_json_object, read_optional, write_atomically
from diffusiongemma_jax.core.identity import package_fingerprint
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.schema import parse
from diffusiongemma_jax.core.settings import Settings
from diffusiongemma_jax.model import ModelConfig
from diffusiongemma_jax.text.byte_tokenizer import ByteTokenizer
from diffusiongemma_jax.text.hub_tokenizer import HubTokenizer
from diffusiongemma_jax.text.tokenizers import Tokenizer

FORMAT = "diffusiongemma-jax-run"
FORMAT_VERSION = 2

_OWN_KEYS = (  # of config.json, beside the settings
    *("format", "format_version", "versions", "id", "tokenizer", "stop_tokens", "fingerprints"),
    *(
        "parameter_bytes_per_device",
        "lora_base",
        "started_from",
        "set_sampler_keys",
        "launched_in",
        "hardware",
        "checksum",
    ),
)
_UPGRADE = "Upgrade diffusiongemma-jax."
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain")


@dataclasses.dataclass(frozen=True)
class Base:
    """The checkpoint that a run began from. A LoRA run's adapters belong to it."""

    id: str
    revision: str
    fingerprint: str


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """The contents of `config.json`."""

    settings: Settings  # with every model and sampler key filled in
    tokenizer: Tokenizer
    stop_tokens: tuple[int, ...]
    fingerprints: dict[str, str]  # of the data, of `init` and of each user's component
    parameter_bytes_per_device: int
    start: Base | None = None  # Version 1 recorded it only for LoRA.
    # Tells a run that has gone on from another in its place. One that began in version 1 has none.
    id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    format_version: int = FORMAT_VERSION  # that the fingerprints were taken in
    code: str = ""  # the fingerprint of the package that last trained it; resuming does not compare it
    version_1_fingerprints: Callable[[], dict[str, str]] = dict  # to compare a new record with a stored one
    set_sampler_keys: tuple[str, ...] = ()  # those that the config sets, which the objective may not choose
    launched_in: str = dataclasses.field(default_factory=os.getcwd)  # where its relative paths start
    hardware: str = ""  # of its last launch

    @property
    def base(self) -> Base | None:
        """`start`, if the run holds only adapters."""
        return self.start if self.settings.lora.rank else None

    @property
    def began_in_version_1(self) -> bool:
        return not self.id


def holds_a_run(folder: Path) -> bool:
    return read_optional(folder / "config.json").get("format") == FORMAT


def read_record(folder: Path, name: str = "config.json") -> RunRecord:
    path = folder / name
    saved = read_json_object(path)
    if saved.get("format") != FORMAT:
        raise UsageError(f"{folder} is not a run directory, and is not empty. Choose another --workdir.")
    try:
        if "checksum" in saved:
            checksums.read_sealed_json(path)
    except Damage as error:
        advice = "Restore it. To keep an edit of your own, remove its key `checksum`."
        raise UsageError(f"{folder} is damaged ({error}). {advice}") from error
    version = saved.get("format_version")
    if version not in (1, FORMAT_VERSION):
        raise UsageError(f"{folder} has format version {version}, and we read up to {FORMAT_VERSION}. {_UPGRADE}")
    try:
        # A key that a later release adds takes its default here, and so is no difference on resuming.
        keys = [key for key in saved if key not in _OWN_KEYS]
        settings = parse(Settings, {key: saved[key] for key in (*keys, "model", "sampler")})
        model = parse(ModelConfig, settings.model, "model.")
        sampler = parse(SamplerSettings, settings.sampler, "sampler.")
        settings = dataclasses.replace(settings, model=dataclasses.asdict(model), sampler=dataclasses.asdict(sampler))
        if version == 1:
            settings = version_1.migrate(settings, folder, saved["tokenizer"]["kind"] == "huggingface")
        stop_tokens = tuple(saved["stop_tokens"])
        plain = saved["tokenizer"]["plain_text"]
        tokenizers: dict[str, Tokenizer] = {
            "bytes": ByteTokenizer(plain),
            "huggingface": HubTokenizer(folder / "tokenizer", stop_tokens, plain, date=settings.data.date),
        }
        start = saved["lora_base"] if settings.lora.rank else saved.get("started_from")
        return RunRecord(
            settings=settings,
            tokenizer=tokenizers[saved["tokenizer"]["kind"]],
            stop_tokens=stop_tokens,
            fingerprints=saved["fingerprints"],
            parameter_bytes_per_device=saved["parameter_bytes_per_device"],
            start=parse(Base, start or {}) if start or settings.lora.rank else None,
            id=saved.get("id", ""),
            format_version=version,
            code=saved.get("versions", {}).get("code", ""),
            set_sampler_keys=tuple(saved.get("set_sampler_keys", ())),
            launched_in=saved.get("launched_in", ""),
            hardware=saved.get("hardware", ""),
        )
    except (KeyError, TypeError, UsageError) as error:
        if "checksum" in saved:  # It is as it was written, so what wrote it knew other keys or values.
            raise UsageError(f"{path} is from another version of this package ({brief(error)}). {_UPGRADE}") from error
        raise UsageError(f"{path} is damaged ({type(error).__name__}: {brief(error)}). Restore it.") from error


def write_record(folder: Path, record: RunRecord) -> None:
    from_hub = isinstance(record.tokenizer, HubTokenizer)
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES} | {"code": package_fingerprint()}
    saved = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "versions": {"diffusiongemma-jax": __version__, "python": platform.python_version(), **versions},
        "id": record.id,
        **dataclasses.asdict(record.settings),
        "tokenizer": {"kind": "huggingface" if from_hub else "bytes", "plain_text": record.tokenizer.plain},
        "stop_tokens": record.stop_tokens,
        "fingerprints": record.fingerprints,
        "parameter_bytes_per_device": record.parameter_bytes_per_device,
        "lora_base": record.base and dataclasses.asdict(record.base),
        "started_from": record.start and dataclasses.asdict(record.start),
        "set_sampler_keys": record.set_sampler_keys,
        "launched_in": record.launched_in,
        "hardware": record.hardware,
    }
    write_atomically(folder / "config.json", checksums.sealed_json(saved))
