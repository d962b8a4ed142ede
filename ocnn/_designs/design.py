"""What the tuner may ask of a design, of its configs and of its launchers."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from ocnn._operands import KernelMap, NormTape, Problem
from ocnn._runtime import Gpu, Kernel


@dataclasses.dataclass(frozen=True)
class Config:
    """Launch settings. None depends on the row count, so new data never compiles anything.

    A design subclasses this as a frozen dataclass, and gives every field a default.

    Attributes:
        design: The name of that design.
        allowed: The values of each field, in ascending order.
    """

    design: ClassVar[str]
    allowed: ClassVar[Mapping[str, Any]]

    def __post_init__(self) -> None:
        for name, allowed in self.allowed.items():
            value = getattr(self, name)
            if type(value) is not type(allowed[0]) or value not in allowed:
                choices = (
                    f"from {allowed[0]} to {allowed[-1]}"
                    if isinstance(allowed, range)
                    else f"one of {', '.join(map(str, allowed))}"
                )
                raise ValueError(f"{name} is {value!r}, but must be {choices}")

    def to_mapping(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        return " ".join([self.design, *(f"{k}={v}" for k, v in self.to_mapping().items())])


class Launcher(Protocol):
    """It is called with a job's arguments, and then with the epilogue if the job has one.

    Without an epilogue, it writes only to tensors that it allocates. It keeps its plans in the
    `KernelMap`, so that layers share them and a search can tell what they cost.
    """

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """What has to be compiled before it can run, the kernels of its plans included."""


class SummingLauncher(Launcher, Protocol):
    """A convolution that can also do the first pass of a neighbouring norm, on what it stores.

    The sums have the shape (parts, 2, channels), as `_kernels/norm/given.py` takes them.
    """

    def output_with_sums(
        self,
        x: Tensor,
        weights: Tensor,
        kernel_map: KernelMap,
        transposed: bool,
        count: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the sums of its first `count` rows and of their squares."""

    def gradient_with_sums(
        self,
        grad: Tensor,
        weights: Tensor,
        kernel_map: KernelMap,
        transposed: bool,
        added: Tensor | None,
        norm: NormTape | None,
    ) -> tuple[Tensor, Tensor | None]:
        """The convolution of `grad`, plus `added`, which may be overwritten.

        With `norm`, that is the gradient of the norm's output `out`. It is then taken back through
        the ReLU, and comes with the sums of that norm's backward pass.
        """


class Design(Protocol):
    """One way to compute some problems. Only `launcher` may import Triton.

    Attributes:
        name: Stands for it in tuning caches and candidate files.
        version: Saved results of any other version are misses.
        config_type: Its subclass of `Config`, which is what the methods are given.
    """

    name: str
    version: int
    config_type: type[Config]

    def accepts(self, problem: Problem, rows: int, gpu: Gpu) -> bool:
        """Whether it wants such jobs, on any kernel map.

        The answer may depend on `rows` only through `(rows - 1).bit_length()`, because a launcher
        is kept for that whole octave.
        """

    def fit(self, config: Any, problem: Problem, gpu: Gpu) -> Config:
        """Adapts a config of the candidate files to the problem."""

    def is_feasible(self, config: Any, problem: Problem, gpu: Gpu) -> bool:
        """Whether the kernel supports this config and it is likely to fit."""

    def launcher(
        self, problem: Problem, config: Any, gpu: Gpu, norm_dtype: torch.dtype | None
    ) -> Launcher:
        """With `norm_dtype`, the launcher applies an epilogue whose vectors have that dtype."""
