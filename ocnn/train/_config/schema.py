"""The settings of a training run. `docs/training.md` explains each key."""

import functools
import math
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, TypeAdapter, ValidationError

from ocnn._support import suggest

T = TypeVar("T")

CONFIG_VERSION = 1


def validated(settings: dict[str, Any], schema: type[T]) -> T:
    """An instance of that dataclass, or a ValueError that names the first key at fault."""
    try:
        return _adapter(schema).validate_python(settings)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(part for part in fault["loc"] if isinstance(part, str))
        if fault["type"] == "value_error":
            raise ValueError(f"{key} {fault['ctx']['error']}".lstrip()) from None
        raise ValueError(f"{key}: Value {fault['input']!r} is refused. {fault['msg']}.") from None


_adapter: Callable[[type], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def _rule(holds: Callable[[Any], bool], fault: Callable[[Any], str]) -> AfterValidator:
    def checked(value: T) -> T:
        if not holds(value):
            raise ValueError(fault(value))
        return value

    return AfterValidator(checked)


def choice_fault(value: object, choices: Collection[str]) -> str:
    return f"cannot be {value!r}. {suggest(value, choices)}"


def one_of(*choices: str) -> AfterValidator:
    return _rule(lambda value: value in choices, lambda value: choice_fault(value, choices))


def letters_of(letters: str) -> AfterValidator:
    return _rule(
        set(letters).issuperset, lambda word: f"takes letters of {letters!r}, not {word!r}."
    )


def _number(holds: Callable[[float], bool], words: str) -> AfterValidator:
    return _rule(holds, lambda number: f"must be {words}, not {number}.")


Positive = Annotated[T, _number(lambda x: 0 < x < math.inf, "more than 0")]
NotNegative = Annotated[T, _number(lambda x: 0 <= x < math.inf, "0 or more")]
Fraction = Annotated[float, _number(lambda x: 0 <= x < 1, "at least 0 and less than 1")]
Place = Annotated[str, BeforeValidator(lambda x: os.fspath(x) if isinstance(x, os.PathLike) else x)]


class _Section:
    def __setstate__(self, state: dict[str, Any]) -> None:
        """A key that is newer than the pickle gets its default."""
        for key in fields(self):  # type: ignore[arg-type]
            if callable(key.default_factory):
                setattr(self, key.name, key.default_factory())
        vars(self).update(state)


@dataclass
class DataConfig(_Section):
    """Where the files are, and what is read from them. Lengths are in `unit`.

    Args:
        root: The data set's folder.
        train: The folders under `root` with the training files. Segmentation also takes files.
        val: The same for validation, which an empty list turns off.
        fields: The fields of the files that the network is given, such as "intensity".
        height_windows: For each width, the network is also given each point's height above the
            lowest point in a square that wide.
        label_field: The field with the labels; by default "classification" in LAS and LAZ, and
            "label" elsewhere.
        columns: Names for the columns of files that have no header.
        classes: Each class's name, and its labels in the files. Classification takes the names of
            the folders by default.
        ignore: Labels that are left out of the loss and the scores. Their points are still input.
        ignore_unlisted: Whether to ignore all other labels too, instead of refusing them.
        cache_mb: The memory for keeping points once read, for each split in each process.
        robust_heights: Whether the lowest point of `height_windows` is found without low outliers.
            None means yes, except that a resumed run goes on as it was started.
        val_share: The share of the files of `train` that is held out for validation, in place of
            `val`. The choice depends only on the files' names. Of a lone scene, it is a strip.
        mesh_samples: The number of points that are drawn from the surface of each mesh. None
            reads its vertices.
        unit: The unit of every length in the config, and so of the model, such as "metre". Files
            that declare another are converted. By default it is the one that the training files
            declare, or metres if they declare several.
        file_unit: The unit of the files, in place of what they declare. In "metre,foot", the
            second is that of z.
        trust_unclassified: Whether a LAS file with only the classes 0 and 1 is taken for labelled.
    """

    root: Place = ""
    train: list[Place] = field(default_factory=lambda: ["train"])
    val: list[Place] = field(default_factory=lambda: ["val"])
    fields: list[str] = field(default_factory=list)
    height_windows: list[Positive[float]] = field(default_factory=list)
    label_field: str | None = None
    columns: list[str] = field(default_factory=list)
    classes: dict[str, list[int]] = field(default_factory=dict)
    ignore: list[int] = field(default_factory=list)
    ignore_unlisted: bool = False
    cache_mb: NotNegative[int] = 2048
    robust_heights: bool | None = None
    val_share: Fraction = 0.0
    mesh_samples: Positive[int] | None = None
    unit: str = ""
    file_unit: str = ""
    trust_unclassified: bool = False


@dataclass
class OctreeConfig(_Section):
    """How a cloud is put into the cube [-1, 1], and what the network is given of each leaf.

    Args:
        depth: The depth of the leaves.
        full_depth: The deepest level that has all of its nodes, empty or not.
        voxel_size: A leaf's side in `data.unit`. None scales each cloud to fit the cube.
        fill: Without `voxel_size`, the share of the cube that a cloud's longest side takes.
        features: The input, as letters of `Octree.get_input_feature`. F stands for `data.fields`
            and the heights.
        orient_normals: An axis for `Points.orient_normal`, or "" to leave normals as they are.
        nempty: Whether the network computes on non-empty nodes only.
    """

    depth: int = 6
    full_depth: Positive[int] = 2
    voxel_size: Positive[float] | None = None
    fill: Positive[float] = 0.8
    features: Annotated[str, letters_of("NDLPF")] = "LF"
    orient_normals: Annotated[str, one_of("", "x", "y", "z", "xyz")] = ""
    nempty: bool = True

    @property
    def side(self) -> float:
        """The cube's side in `data.unit`: infinite if each cloud is scaled to fit."""
        return float("inf") if self.voxel_size is None else self.voxel_size * 2**self.depth


@dataclass
class TilesConfig(_Section):
    """How segmentation cuts a scene. Lengths are in `data.unit`.

    Args:
        crop: The width of a training crop; by default that of the cube.
        size: The greatest width of a tile in validation and prediction; by default that of the
            cube less two margins.
        margin: How far around a tile the network also sees; at least a sixteenth of the tile.
        max_points: The most points in a crop, or in one pass over a tile.
        draw: With "labels", crops are centred on labelled points, drawn from all files at once.
            With "files", each file in its turn gives a crop around any of its points. None means
            "labels", except that a resumed run goes on as it was started.
        rare_share: With "labels", the share of the crops that is divided evenly among the classes.
    """

    crop: Positive[float] | None = None
    size: Positive[float] | None = None
    margin: NotNegative[float] = 0.0
    max_points: Positive[int] = 1_000_000
    draw: Annotated[str, one_of("labels", "files")] | None = None
    rare_share: Fraction = 0.3


@dataclass
class AugmentConfig(_Section):
    """Random changes to training samples. Lengths are in the units of the cube [-1, 1].

    Args:
        rotate: The greatest angles about x, y and z, in degrees.
        flip: The axes that are mirrored, each half of the time, such as "xy".
        scale: A cloud is scaled by a factor between `1 - scale` and `1 + scale`.
        uniform_scale: Whether all axes share that factor.
        shift: The greatest shift of a cloud along each axis.
        noise: The standard deviation of each point's own shift.
        drop: The greatest share of the points that is removed.
        elastic: A `[spacing, magnitude]` pair for each smooth distortion.
        color_contrast: Whether colours are blended with a copy that is stretched to full range.
        color_shift: The greatest shift of a colour channel, as a share of white.
        color_noise: The standard deviation of the noise on colours, as a share of white.
    """

    rotate: list[NotNegative[float]] = field(default_factory=lambda: [0.0, 0.0, 0.0])
    flip: Annotated[str, letters_of("xyz")] = ""
    scale: Fraction = 0.0
    uniform_scale: bool = True
    shift: Fraction = 0.0
    noise: NotNegative[float] = 0.0
    drop: Fraction = 0.0
    elastic: list[list[float]] = field(default_factory=list)
    color_contrast: bool = False
    color_shift: Fraction = 0.0
    color_noise: Fraction = 0.0


@dataclass
class ModelConfig(_Section):
    """The network. A model ignores the keys that it has no use for.

    Args:
        name: For segmentation "unet" (the default) or "segnet". For classification "resnet" (the
            default), "lenet" or "hrnet". Or a network of the user's, as "package.module:Name" or
            "file.py:Name", which is made by `Name(in_channels, out_channels, **args)`.
        stages: The number of stages of every model but UNet.
        blocks: The residual blocks in each stage of ResNet, and of a UNet with `channels`.
        channels: The widths of a symmetric UNet, finest level first, in place of the standard one.
        dropout: The dropout probability of ResNet.
        interp: How UNet and SegNet go from nodes to points: "nearest" or "linear".
        head: With "voxel", a segmenter's network gives the class scores. With "point", it gives
            features, from which a head labels each point together with the point's own inputs.
        args: The keyword arguments of a network of the user's.
    """

    name: str | None = None
    stages: Positive[int] = 3
    blocks: Positive[int] = 2
    channels: list[Positive[int]] = field(default_factory=list)
    dropout: Fraction = 0.5
    interp: Annotated[str, one_of("nearest", "linear")] = "nearest"
    head: Annotated[str, one_of("voxel", "point")] = "voxel"
    args: dict[str, Any] = field(default_factory=dict)


@dataclass
class OptimizerConfig(_Section):
    """The optimiser, and the schedule of its learning rate.

    Args:
        name: "adamw" or "sgd".
        lr: The highest learning rate. It is not scaled by the number of GPUs.
        weight_decay: The weight decay.
        momentum: SGD's momentum, or AdamW's first beta.
        schedule: "cosine", "poly", "step" or "constant". It advances at every step.
        warmup: The share of the steps in which the rate rises linearly.
        milestones: For "step", the epochs after which the rate falls to a tenth.
        decay_norms_and_biases: Whether the weight decay applies to those too.
        clip_norm: The greatest norm of all gradients together. None does not limit it.
    """

    name: Annotated[str, one_of("adamw", "sgd")] = "adamw"
    lr: Positive[float] = 1e-3
    weight_decay: NotNegative[float] = 0.01
    momentum: Fraction = 0.9
    schedule: Annotated[str, one_of("cosine", "poly", "step", "constant")] = "cosine"
    warmup: Fraction = 0.0
    milestones: list[Positive[int]] = field(default_factory=list)
    decay_norms_and_biases: bool = True
    clip_norm: Positive[float] | None = None


@dataclass
class TrainConfig(_Section):
    """The training loop.

    Args:
        epochs: The number of epochs.
        batch_size: The samples in a batch, over all processes.
        samples_per_epoch: The samples in an epoch, over all processes; by default one a file.
        class_balance: A class's weight in the loss is its frequency to the power of minus this.
        label_smoothing: As in `torch.nn.functional.cross_entropy`.
        precision: "bfloat16" or "float16" for autocast on a GPU, or "float32".
        sync_batchnorm: Whether batch norm takes its statistics over all processes.
        deterministic: Whether to set `torch.use_deterministic_algorithms`, and run without graphs.
        seed: The seed of the initial weights, the samples and the dropout.
        device: "auto", "cpu" or "cuda".
        workers: The number of loader processes; by default up to 8 with a GPU, and else none.
        validate_every: The epochs between validations. The last epoch is always validated.
        checkpoint_every: The epochs between checkpoints. The last epoch is always saved.
        progress_bar: Whether to show a progress bar.
        cuda_graphs: Whether classification and segmentation run their network as CUDA graphs.
        lovasz_weight: The weight of the Lovász-softmax loss, which is added to the cross-entropy.
        ema_decay: The decay per step of a moving average of the weights, which is validated and
            saved in their place. 0 keeps no average.
        init: A checkpoint, or a run's folder, whose weights the run starts from. Its classes and
            inputs may differ.
        freeze: The parts of the network that are not trained, by their names or by patterns.
        accumulate: The batches whose gradients are averaged for one step of the optimiser.
    """

    epochs: Positive[int] = 100
    batch_size: Positive[int] = 8
    samples_per_epoch: Positive[int] | None = None
    class_balance: NotNegative[float] = 0.0
    label_smoothing: Fraction = 0.0
    precision: Annotated[str, one_of("bfloat16", "float16", "float32")] = "bfloat16"
    sync_batchnorm: bool = False
    deterministic: bool = False
    seed: NotNegative[int] = 0
    device: Annotated[str, one_of("auto", "cpu", "cuda")] = "auto"
    workers: NotNegative[int] | None = None
    validate_every: Positive[int] = 1
    checkpoint_every: Positive[int] = 1
    progress_bar: bool = True
    cuda_graphs: bool = True
    lovasz_weight: NotNegative[float] = 0.0
    ema_decay: Fraction = 0.0
    init: Place = ""
    freeze: list[str] = field(default_factory=list)
    accumulate: Positive[int] = 1


@dataclass
class Config(_Section):
    """Everything that defines a training run. A task with more settings subclasses it.

    `load_config` reads one from a YAML file. Each section is a dataclass of its own, whose keys
    are listed in `docs/training.md`.

    Args:
        version: The version of the config format.
        task: "segmentation", "classification", or the `name` of another `Task`.
        output: The folder for the checkpoint and the logs.
        data: Where the files are, and which fields and classes are read from them.
        octree: The octree's depth and voxel size, and the network's input features.
        tiles: How segmentation cuts a scene into crops and tiles.
        augment: Random changes to the training samples.
        model: The network.
        optimizer: The optimiser, and the schedule of its learning rate.
        train: The length of the run, its batches, its precision and its device.

    Example:
        >>> from ocnn.train import Config
        >>> config = Config(task="classification", output="runs/objects")
        >>> config.octree.depth = 5
        >>> config.train.epochs
        100
    """

    version: int = CONFIG_VERSION
    task: str = ""
    output: Place = ""
    data: DataConfig = field(default_factory=DataConfig)
    octree: OctreeConfig = field(default_factory=OctreeConfig)
    tiles: TilesConfig = field(default_factory=TilesConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
