"""Every config key, with its default and its limits. docs/configuration.md describes them."""

from dataclasses import dataclass, field
from typing import Any, Literal

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import bounded

DType = Literal["auto", "float32", "bfloat16"]
Quantization = Literal["none", "int8", "int4"]
# A key that starts with one of these applies only to an objective that has it among its `config_keys`.
OBJECTIVE_KEYS = (
    "noise.schedule",
    "noise.times",
    "sft.",
    "convert.",
    "rollout.",
    "reward.",
    "rl.",
    "distill.",
    "speed.",
)


@dataclass(frozen=True)
class MeshSettings:
    # -1 takes the devices that the other axes leave. If both have it, they go to fsdp.
    data: int = bounded(-1, at_least=-1)
    fsdp: int = bounded(1, at_least=-1)
    tensor: int = bounded(1, at_least=1)
    expert: int = bounded(1, at_least=1)

    def __post_init__(self) -> None:
        for axis in ("data", "fsdp"):
            if getattr(self, axis) == 0:
                raise UsageError(f"mesh.{axis} must be at least 1, or -1 for all the remaining devices.")


@dataclass(frozen=True)
class SourceSettings:
    path: str
    weight: float = bounded(1.0, above=0)
    prompt_column: str = ""
    response_column: str = ""
    text_column: str = ""
    thought_column: str = ""
    image_column: str = ""
    context_column: str = ""
    encoding: str = ""


@dataclass(frozen=True)
class DataSettings:
    path: str = ""
    task: str = ""
    task_args: dict[str, Any] = field(default_factory=dict)
    exclude: str = ""
    prompt_column: str = ""
    response_column: str = ""
    max_prompt_tokens: int = bounded(512, at_least=0)  # 0 is automatic, here and below
    max_canvases: int = bounded(8, at_least=0)
    text_prompt_tokens: int = bounded(64, at_least=1)
    text_canvases: int = bounded(4, at_least=1)
    heldout_fraction: float = bounded(0.05, at_least=0, below=1)
    text_column: str = ""
    sources: tuple[SourceSettings, ...] = ()
    cache: str = ""  # where token files are kept; by default, in the user's cache folder
    thought_column: str = ""
    image_column: str = ""
    context_column: str = ""
    encoding: str = ""  # of text files; by default UTF-8, or what a byte order mark says
    special_tokens: bool = False  # True makes a special token of its spelling in the data.
    # A run fixes these two at its start, and keeps them when it resumes.
    date: str = ""  # that the chat template writes, as YYYY-MM-DD; by default the day on which the run began
    split: Literal["", "question", "version_1"] = ""  # A run stored in format version 1 keeps the split it began with.


@dataclass(frozen=True)
class LoraSettings:
    rank: int = bounded(0, at_least=0)  # 0 trains the weights themselves
    alpha: float = bounded(0.0, at_least=0)  # 0 is the rank
    targets: tuple[Literal["attention", "mlp", "experts"], ...] = ("attention", "mlp", "experts")
    quantize: Quantization = "none"  # the frozen base

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 1.0


@dataclass(frozen=True)
class NoiseSettings:
    schedule: str = "linear"
    schedule_args: dict[str, Any] = field(default_factory=dict)
    times: str = "uniform"
    times_args: dict[str, Any] = field(default_factory=dict)
    corruption: str = ""  # by default that of `init`, or uniform
    corruption_args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SftSettings:
    encoder_weight: float = bounded(1.0, at_least=0)
    self_conditioning_rate: float = bounded(0.5, at_least=0, at_most=1)
    loss: str = "cross_entropy"
    loss_args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ConvertSettings:
    replies: Literal["auto", "data", "parent"] = "auto"  # `auto` is the data's if it has any.
    parent_prompts: int = bounded(1024, at_least=1)  # the most that the parent answers
    parent_tokens: int = bounded(128, at_least=2)  # in each of its replies, at most
    row_tokens: int = bounded(256, at_least=1)  # Examples are packed into rows this long, or as long as the longest.
    canvas_tokens: int = bounded(128, at_least=0)  # noisy positions in each row; 0 trains AR mode alone
    first_canvas: int = bounded(2, at_least=1)  # grows to model.canvas_length in the first half of the run
    loss: Literal["cross_entropy", "kl"] = "cross_entropy"
    decay: float = bounded(0.8, above=0, at_most=1)  # the chance that a canvas goes on to each next slot
    kl_weight: float = bounded(1.0, at_least=0)  # of the KL to the parent, on text that the parent wrote
    tolerance: float = bounded(0.04, at_least=0, at_most=1)  # the accuracy that diffusion may give up for speed


@dataclass(frozen=True)
class RolloutSettings:
    group_size: int = bounded(4, at_least=1)
    states: int = bounded(1, at_least=1)  # of each rollout, in each update
    updates: int = bounded(1, at_least=1)  # in each step
    slots: int = bounded(0, at_least=0)  # rollouts generated at once; 0 is train.batch_size
    teacher: Literal["online", "frozen", "averaged"] = "online"
    sampler: dict[str, Any] = field(default_factory=lambda: {"max_steps": 48})  # on top of the run's `sampler`
    measure_kl: bool = True
    save_every: int = bounded(0, at_least=0)
    encoder_weight: float = bounded(1.0, at_least=0)  # of the next-token loss, which keeps AR mode


@dataclass(frozen=True)
class RewardSettings:
    weights: dict[str, Any] = field(default_factory=dict)  # by the reward's name
    threshold: float | None = None  # A reply passes if the weighted sum is above this. None asks for full marks.
    on_error: Literal["stop", "drop"] = "stop"
    timeout: float = bounded(60.0, above=0, at_most=1e6)  # seconds for one call
    workers: int = bounded(0, at_least=0)  # processes; 0 calls rewards in this one


@dataclass(frozen=True)
class RlSettings:
    sample_weight: float = bounded(1.0, at_least=0)
    canvas_weight: float = bounded(0.0, at_least=0)
    negative_weight: float = bounded(1.0, at_least=0, at_most=1)
    clip: float = bounded(0.2, above=0)
    kl_weight: float = bounded(0.0, at_least=0)
    scale_advantages: bool = False
    forward_penalty: float = bounded(0.0, at_least=0)
    length_penalty: float = bounded(0.0, at_least=0)
    advantage: str = "rloo"
    advantage_args: dict[str, Any] = field(default_factory=dict)
    policy_loss: str = "ppo"
    policy_loss_args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class DistillSettings:
    best_weight: float = bounded(1.0, at_least=0)
    ahead_weight: float = bounded(1.0, at_least=0)
    unrewarded_weight: float = bounded(0.0, at_least=0)
    lookahead: int = bounded(4, at_least=1)


@dataclass(frozen=True)
class SpeedSettings:
    # Fractions of train.steps, between which the penalty ramp rises from 0 to 1.
    start: float = bounded(0.5, at_least=0, at_most=1)
    end: float = bounded(0.8, at_least=0, at_most=1)
    entropy_weight: float = bounded(0.0, at_least=0)

    def __post_init__(self) -> None:
        if self.end < self.start:
            raise UsageError(f"speed.end ({self.end}) must be at least speed.start ({self.start}).")


@dataclass(frozen=True)
class OptimizerSettings:
    name: str = "adamw"
    args: dict[str, Any] = field(default_factory=dict)
    learning_rate: float | None = bounded(None, at_least=0)  # None depends on whether there is an `init`
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_fraction: float = bounded(0.05, at_least=0, below=1)
    final_fraction: float = bounded(0.1, at_least=0, at_most=1)
    weight_decay: float = bounded(0.0, at_least=0)
    clip_norm: float = bounded(1.0, at_least=0)
    decay_from: int = bounded(0, at_least=0)  # the step until which the rate stays at its peak
    warmup_floor: int = bounded(0, at_least=0)  # the fewest steps of warm-up, as far as a short run has room


@dataclass(frozen=True)
class TrainSettings:
    steps: int = bounded(1000, at_least=1)
    batch_size: int = bounded(32, at_least=1)
    microbatches: int = bounded(1, at_least=1)
    dtype: Literal["auto", "float32", "bfloat16", "mixed"] = "auto"
    remat: bool = False
    average_decay: float = bounded(0.0, at_least=0, below=1)
    log_every: int = bounded(10, at_least=1)
    eval_every: int = bounded(250, at_least=0)
    eval_examples: int = bounded(128, at_least=0)
    checkpoint_every: int = bounded(250, at_least=0)
    keep_last: int = bounded(2, at_least=1)
    keep_every: int = bounded(0, at_least=0)
    keep_best: bool = True
    tokens: float = bounded(0.0, at_least=0)  # above 0, decides `steps`; a float, so that 2e10 is allowed
    epochs: float = bounded(0.0, at_least=0)  # likewise
    freeze: tuple[Literal["router", "experts", "attention", "mlp", "embedding", "vision"], ...] = ()


@dataclass(frozen=True)
class Settings:
    seed: int = bounded(0, at_least=0)
    init: str = ""
    model: dict[str, Any] = field(default_factory=dict)  # keys of ModelConfig; the rest come from `init` or default
    data: DataSettings = field(default_factory=DataSettings)
    noise: NoiseSettings = field(default_factory=NoiseSettings)
    sft: SftSettings = field(default_factory=SftSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    sampler: dict[str, Any] = field(default_factory=dict)  # keys of SamplerSettings, likewise
    mesh: MeshSettings = field(default_factory=MeshSettings)
    lora: LoraSettings = field(default_factory=LoraSettings)
    base: str = ""  # where the base of a LoRA `init` is now
    init_weights: bool = True  # False takes only the shape and the tokenizer from `init`
    objective: str = "sft"
    objective_args: dict[str, Any] = field(default_factory=dict)
    rollout: RolloutSettings = field(default_factory=RolloutSettings)
    reward: RewardSettings = field(default_factory=RewardSettings)
    rl: RlSettings = field(default_factory=RlSettings)
    distill: DistillSettings = field(default_factory=DistillSettings)
    speed: SpeedSettings = field(default_factory=SpeedSettings)
    vision: dict[str, Any] = field(default_factory=dict)  # keys of VisionConfig; empty in a run without images
    convert: ConvertSettings = field(default_factory=ConvertSettings)
    fork: str = ""  # a run's checkpoint to go on from, with its optimiser and its place in the data


@dataclass(frozen=True)
class EvalSettings:
    """The flags of `eval` that say what to score, and the keys under `eval` in a study."""

    task: str = ""  # by default the run's own
    task_args: dict[str, Any] = field(default_factory=dict)
    data: str = ""
    split: Literal["test", "validation"] = "test"
    prompt_column: str = ""
    response_column: str = ""
    difficulty_column: str = ""
    limit: int | None = bounded(None, at_least=1)
    samples: int = bounded(1, at_least=1, at_most=10_000)
    verifier: str = ""
    judge: str = ""
    batch_size: int = bounded(8, at_least=1)
    dtype: DType = "auto"
    image_column: str = ""
    quantize: Quantization | None = None  # None is as the checkpoint was trained.
    context_column: str = ""
    encoding: str = ""
    verifier_threshold: float | None = None  # A reply is right if it scores above this. None asks for full marks.


@dataclass(frozen=True)
class ReportSettings:
    """What a study's tables and figures show. Changing it runs nothing again."""

    measure: str = ""  # by default the task's own score, or else the held-out loss
    goal: Literal["auto", "max", "min"] = "auto"
    speed: Literal["tokens_per_forward", "tokens_per_second", "mean_forwards"] = "tokens_per_forward"


@dataclass(frozen=True)
class StudySettings(Settings):
    """A training config, with what to vary and what to score. With `checkpoint`, nothing is trained."""

    checkpoint: str = ""
    grid: dict[str, Any] = field(default_factory=dict)  # a list of values under each key
    points: tuple[dict[str, Any], ...] = ()  # Each is crossed with the grid.
    seeds: tuple[int, ...] = ()  # by default, `seed` alone
    ar: bool = False  # Also scores each model in AR mode.
    eval: EvalSettings = field(default_factory=EvalSettings)
    hybrid: bool = False  # And in hybrid mode.
    report: ReportSettings = field(default_factory=ReportSettings)
    choose: bool = False  # Scores the points on validation problems, and then the best one on the test problems.
    test_data: str = ""  # with `choose`, where `eval.data` is the validation file
