"""The settings of a training run. `docs/training.md` explains each key."""

from dataclasses import dataclass, field

CONFIG_VERSION = 1


@dataclass
class DataConfig:
    """Where the files are, and what is read from them. Lengths are in the files' units."""

    root: str = ""
    train: list[str] = field(default_factory=lambda: ["train"])
    val: list[str] = field(default_factory=lambda: ["val"])
    fields: list[str] = field(default_factory=list)
    height_windows: list[float] = field(default_factory=list)
    label_field: str | None = None
    columns: list[str] = field(default_factory=list)
    classes: dict[str, list[int]] = field(default_factory=dict)
    ignore: list[int] = field(default_factory=list)
    ignore_unlisted: bool = False
    cache_mb: int = 2048


@dataclass
class OctreeConfig:
    """How a cloud is put into the cube [-1, 1], and what the network is given of each leaf."""

    depth: int = 6
    full_depth: int = 2
    voxel_size: float | None = None
    fill: float = 0.8
    features: str = "LF"
    orient_normals: str = ""
    nempty: bool = True

    @property
    def side(self) -> float:
        """The cube's side in the files' units: infinite if each cloud is scaled to fit."""
        return float("inf") if self.voxel_size is None else self.voxel_size * 2**self.depth


@dataclass
class TilesConfig:
    """How segmentation cuts a scene. Lengths are in the files' units."""

    crop: float | None = None
    size: float | None = None
    margin: float = 0.0
    max_points: int = 1_000_000


@dataclass
class AugmentConfig:
    """Random changes to training samples. Lengths are in the units of the cube [-1, 1]."""

    rotate: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])
    flip: str = ""
    scale: float = 0.0
    uniform_scale: bool = True
    shift: float = 0.0
    noise: float = 0.0
    drop: float = 0.0
    elastic: list[list[float]] = field(default_factory=list)
    color_contrast: bool = False
    color_shift: float = 0.0
    color_noise: float = 0.0


@dataclass
class ModelConfig:
    """The network. A model ignores the keys that it has no use for."""

    name: str | None = None
    stages: int = 3
    blocks: int = 2
    channels: list[int] = field(default_factory=list)
    dropout: float = 0.5
    interp: str = "nearest"


@dataclass
class OptimizerConfig:
    """The optimiser, and the course of its learning rate."""

    name: str = "adamw"
    lr: float = 1e-3
    weight_decay: float = 0.01
    momentum: float = 0.9
    schedule: str = "cosine"
    warmup: float = 0.0
    milestones: list[int] = field(default_factory=list)


@dataclass
class TrainConfig:
    """The loop. `batch_size` and `samples_per_epoch` are totals over all processes."""

    epochs: int = 100
    batch_size: int = 8
    samples_per_epoch: int | None = None
    class_balance: float = 0.0
    label_smoothing: float = 0.0
    precision: str = "bfloat16"
    sync_batchnorm: bool = False
    deterministic: bool = False
    seed: int = 0
    device: str = "auto"
    workers: int | None = None
    validate_every: int = 1
    checkpoint_every: int = 1
    progress_bar: bool = True


@dataclass
class Config:
    """Everything that defines a run. A task with more settings subclasses it."""

    version: int = CONFIG_VERSION
    task: str = ""
    output: str = ""
    data: DataConfig = field(default_factory=DataConfig)
    octree: OctreeConfig = field(default_factory=OctreeConfig)
    tiles: TilesConfig = field(default_factory=TilesConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
