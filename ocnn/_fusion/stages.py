"""What the fused op computes: chains of stages, each a convolution, a norm and an activation.

Every part has three forms. `forward` and `backward` launch kernels in training. `infer` launches
them without gradients. `reference` computes `forward` again from operators that autograd can
follow, for higher derivatives.

Parts are made for one call. In `forward`, each writes what its `backward` needs on the tape, under
its own identity, and `backward` takes it off again, which frees it.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import batch_norm

from ocnn._backends import GroupedBackend, LayerBackend, input_gradient, weight_gradient
from ocnn._operands import NO_ACTIVATION, RELU, Epilogue, InPlaceEpilogue, KernelMap, NormTape
from ocnn._ops import differentiable_backend, suits_row_kernels
from ocnn._runtime import aligned_contiguous, on_side_stream, true_row_count
from ocnn._support import widened

# Tensors by the part that they belong to: its saved tensors, its parameters, or their gradients.
ByPart = dict[object, tuple[Any, ...]]


@dataclass(eq=False, slots=True)
class Gradient:
    """A sum of up to two terms, which is left for its one reader to compute.

    A norm can add them as it reads. If the first is a convolution that is not launched yet, that
    may add the second, and also do the norm's first pass.

    Attributes:
        first: A tensor or None, or what `launcher` is to convolve.
        launcher: A `SummingLauncher`, or None.
        operands: Its weights, its kernel map and its direction.
        output: The tensor whose gradient this is, if that was saved.
        second: A contiguous tensor of our own, or None.
    """

    first: Any
    launcher: Any = None
    operands: tuple[Any, ...] = ()
    output: Tensor | None = None
    second: Tensor | None = None

    def take(self, norm: NormTape | None = None) -> tuple[Any, Tensor | None, Tensor | None]:
        """Hands over the terms, and any sums for the norm with ReLU that gave the output."""
        first, second, output = self.first, self.second, self.output
        self.first = self.second = self.output = None
        if self.launcher is None:
            return first, second, None
        norm = None if norm is None or output is None else norm._replace(out=output)
        grad, sums = self.launcher.gradient_with_sums(first, *self.operands, second, norm)
        return grad, None, sums

    def total(self) -> Any:
        first, second, _ = self.take()
        return first if second is None else first.add_(second)


@dataclass(eq=False, slots=True)
class Convolution:
    """A convolution. `cast` is its weights in the dtype of the features."""

    weights: Tensor
    kernel_map: KernelMap
    transposed: bool
    backend: LayerBackend | GroupedBackend
    bias: Tensor | None = None

    @property
    def parameters(self) -> tuple[Tensor, ...]:
        return (self.weights,) if self.bias is None else (self.weights, self.bias)

    def forward(self, x: Tensor, cast: Tensor, tape: ByPart) -> tuple[Tensor, Tensor | None]:
        """The output, and the sums for its norm if there are any."""
        tape[self] = x if self.weights.requires_grad else None, cast
        operands, spec = (x, cast, self.kernel_map, self.transposed), self.kernel_map.spec
        if self.bias is None and (launcher := self.backend.summing(*operands)):
            count = true_row_count(spec.sources if self.transposed else spec.targets)
            return launcher.output_with_sums(*operands, count)
        return self.infer(x, cast), None

    def backward(self, grad: Tensor, needs_x: bool, tape: ByPart, grads: ByPart) -> Gradient:
        x, cast = tape.pop(self)
        grads[self] = (None if x is None else on_side_stream(self._weight_gradient, grad, x),)
        if self.bias is not None:  # The norm that follows subtracts it again, with the mean.
            grads[self] += (torch.zeros_like(self.bias),)
        if not needs_x:
            return Gradient(None)
        operands = cast, self.kernel_map, not self.transposed
        if launcher := self.backend.summing(grad, *operands):
            return Gradient(grad, launcher, operands, x)
        del x  # Its memory can now hold the input's gradient.
        return Gradient(input_gradient(self.backend, self.kernel_map, self.transposed, grad, cast))

    def _weight_gradient(self, grad: Tensor, x: Tensor) -> Tensor:
        """In the layout of the weights, into which autograd would copy it later."""
        found = weight_gradient(self.backend, self.kernel_map, self.transposed, grad, x)
        if self.weights.is_contiguous():
            return found
        return torch.empty_like(self.weights, dtype=found.dtype).copy_(found)

    def infer(self, x: Tensor, cast: Tensor, *epilogue: Epilogue) -> Tensor:
        bias = None if self.bias is None else aligned_contiguous(self.bias.float())
        return self.backend.convolve(x, cast, bias, self.kernel_map, self.transposed, *epilogue)

    def reference(self, x: Tensor, parameters: ByPart, grad: Tensor) -> Tensor:
        """`grad` is the gradient that will be passed back, which may be batched."""
        own = self.backend
        backend = differentiable_backend(own.plain if isinstance(own, LayerBackend) else own, grad)
        weights, bias, *_ = *parameters[self], None
        return backend.convolve(x, weights, bias, self.kernel_map, self.transposed)


class Activation(NamedTuple):
    """An activation. It has no launch of its own, but runs inside the norm's kernels.

    Attributes:
        code: Selects its forward and its backward pass in `_kernels/epilogue.py`.
        reference: The same function in PyTorch.
        saves_output: Whether its backward pass needs the output when a residual was added.
            Without a residual, the norm's kernel recomputes the activation's input instead.
    """

    code: int
    reference: Callable[[Tensor], Tensor]
    saves_output: bool


# Without and with a ReLU.
ACTIVATIONS = (
    Activation(NO_ACTIVATION, lambda z: z, saves_output=False),
    Activation(RELU, torch.relu, saves_output=True),
)


@dataclass(eq=False, slots=True)
class BatchNorm:
    """A batch norm over two rows or more. Its kernels also add the residual and activate.

    Attributes:
        repeats: The weights of the rows as the launcher takes them, if there are any.
    """

    gamma: Tensor
    beta: Tensor
    running_mean: Tensor
    running_var: Tensor
    batches_tracked: Tensor | None
    momentum: float
    eps: float
    training: bool
    launcher: Any = None
    repeats: tuple[Any, ...] = ()

    @property
    def parameters(self) -> tuple[Tensor, ...]:
        return self.gamma, self.beta

    def forward(
        self,
        y: Tensor,
        sums: Tensor | None,
        residual: Tensor | None,
        activation: Activation,
        tape: ByPart,
    ) -> Tensor:
        (rows, channels), epilogue = y.shape, self.epilogue(y, residual, activation)
        settings = y.device, y.dtype, self.gamma.dtype, channels, bool(self.repeats)
        self.launcher = launcher = _norm_launcher(*settings)
        count = None if self.repeats else true_row_count(rows)  # Padding has the weight 0.
        if (batches := self.batches_tracked) is None:  # The kernel counts in any case.
            batches = y.new_empty((), dtype=torch.int64)
        out, stats = launcher.forward(
            y, count, epilogue, batches, self.momentum, sums, *self.repeats
        )
        saves_output = residual is not None and activation.saves_output
        tape[self] = y, count, stats, out if saves_output else None
        return out

    def backward(
        self,
        grad: Gradient,
        has_residual: bool,
        activation: Activation,
        in_place: bool,
        tape: ByPart,
        grads: ByPart,
    ) -> tuple[Tensor, Any]:
        """The gradients of `y` and of the residual. With `in_place`, one of them reuses `grad`."""
        saved = NormTape(*tape.pop(self))
        first, second, sums = grad.take(saved if activation.code == RELU else None)
        terms = (first, second) if has_residual or second is None else (first.add_(second), None)
        grad_y, grad_gamma, grad_beta, grad_residual = self.launcher.backward(
            terms, saved, has_residual, activation.code, in_place, sums, *self.repeats
        )
        grads[self] = grad_gamma, grad_beta
        return grad_y, grad_residual

    def epilogue(self, x: Tensor, residual: Tensor | None, activation: Activation) -> Epilogue:
        """This norm as a kernel's argument. `x` fills the place of a residual that is None."""
        vectors = self.gamma, self.beta, self.running_mean, self.running_var
        added = x if residual is None else residual
        return Epilogue(*vectors, added, self.eps, residual is not None, activation.code)

    def reference(self, y: Tensor, parameters: ByPart) -> Tensor:
        gamma, beta = parameters[self]
        if self.repeats:
            ((weights, *_),) = self.repeats
            return _masked_batch_norm(y, weights, (None, None), (gamma, beta), 0.0, self.eps)
        return batch_norm(y, None, None, gamma, beta, True, eps=self.eps)


@functools.cache
def _norm_launcher(*settings: Any) -> Any:
    from ocnn import _kernels

    return _kernels.norm_launcher(*settings)


class Stage(NamedTuple):
    """`activation(norm(conv(x)) + residual)`, where the residual may be None."""

    conv: Convolution
    norm: BatchNorm
    activation: Activation

    def forward(self, casts: dict, tape: ByPart, x: Tensor, residual: Tensor | None) -> Tensor:
        y, sums = self.conv.forward(x, casts[self.conv], tape)
        return self.norm.forward(y, sums, residual, self.activation, tape)

    def infer(self, casts: dict, given: Tensor, x: Tensor, residual: Tensor | None) -> Tensor:
        """Any tensor but `given`, the fused op's input, was made by an earlier stage."""
        epilogue = self.norm.epilogue(x, residual, self.activation)
        if residual is not None and residual is not given and residual is not x:
            epilogue = InPlaceEpilogue(*epilogue)
        return self.conv.infer(x, casts[self.conv], epilogue)

    def reference(
        self, parameters: ByPart, grad: Tensor, x: Tensor, residual: Tensor | None
    ) -> Tensor:
        z = self.norm.reference(self.conv.reference(x, parameters, grad), parameters)
        return self.activation.reference(z if residual is None else z + residual)


class Chain(NamedTuple):
    """Stages in a row. The output of the shortcut, if there is one, is the last stage's residual.

    A shortcut without stages passes on the chain's input as it is.
    """

    main: list[Stage]
    shortcut: list[Stage] | None

    def run(self, form: Callable[..., Tensor], context: tuple, x: Tensor) -> Tensor:
        """Calls `form(stage, *context, input, residual)` for each stage in turn."""
        residual = None
        if self.shortcut is not None:
            residual = x
            for stage in self.shortcut:
                residual = form(stage, *context, residual, None)
        *leading, last = self.main
        for stage in leading:
            x = form(stage, *context, x, None)
        return form(last, *context, x, residual)

    def backward(
        self, grad: Gradient, needs_x: bool, in_place: bool, tape: ByPart, grads: ByPart
    ) -> Gradient:
        """The gradient of the input if `needs_x`. With `in_place`, `grad` may be overwritten."""
        has_residual = self.shortcut is not None
        of_main, of_residual = _backward(
            self.main, grad, has_residual, needs_x, in_place, tape, grads
        )
        if self.shortcut:
            of_residual = Gradient(of_residual)
            of_residual, _ = _backward(
                self.shortcut, of_residual, False, needs_x, True, tape, grads
            )
            of_residual = of_residual.total()
        of_main.second = of_residual if needs_x else None
        return of_main


def _backward(
    stages: list[Stage],
    grad: Gradient,
    has_residual: bool,
    needs_x: bool,
    in_place: bool,
    tape: ByPart,
    grads: ByPart,
) -> tuple[Gradient, Any]:
    """The gradients of a branch's input, and of the residual that its last stage added."""
    grad_residual = None
    for stage in reversed(stages):
        conv, norm, activation = stage
        grad_y, of_residual = norm.backward(grad, has_residual, activation, in_place, tape, grads)
        if has_residual:
            grad_residual, has_residual = of_residual, False
        grad = conv.backward(grad_y, needs_x or stage is not stages[0], tape, grads)
        del grad_y, of_residual  # The next norm can reuse this memory.
        in_place = True  # From here on, the gradient is a tensor of our own.
    return grad, grad_residual


# A batch norm's operands, and how it runs by itself on a matrix that may end in padding


class Norm(NamedTuple):
    """Each tensor may be None. In training, the running statistics and `batches` are updated."""

    gamma: Any
    beta: Any
    running_mean: Any
    running_var: Any
    batches: Any
    momentum: float
    eps: float
    training: bool

    def part(self) -> BatchNorm:
        return BatchNorm(*self)


def normalize(x: Tensor, norm: Norm, has_relu: bool = False) -> Tensor:
    """`functional.batch_norm` over the true rows, for a norm that has no `batches`."""
    vectors, affine, running = norm[:4], norm[:2], norm[2:4]
    count = true_row_count(x.shape[0]) if norm.training else None
    if count is None:
        out = batch_norm(x, *running, *affine, norm.training, norm.momentum, norm.eps)
    elif suits_row_kernels(x) and all(_suits_kernel(one, norm.gamma) for one in vectors):
        return _Normalize.apply(norm.part(), ACTIVATIONS[has_relu], aligned_contiguous(x), *affine)
    else:
        is_true = torch.arange(x.shape[0], device=x.device) < count
        out = _masked_batch_norm(x, is_true, running, affine, norm.momentum, norm.eps)
    return out.relu() if has_relu else out


def _suits_kernel(vector: Tensor | None, first: Tensor) -> bool:
    return (
        vector is not None
        and vector.dtype == first.dtype != torch.float64
        and vector.is_contiguous()
    )


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: BatchNorm, activation: Activation, x: Tensor, *_: Tensor) -> Tensor:
        tape: ByPart = {}
        out = norm.forward(x, None, None, activation, tape)
        ctx.save_for_backward(*tape[norm])
        ctx.parts = norm, activation
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (norm, activation), grads = ctx.parts, ByPart()
        tape: ByPart = {norm: ctx.saved_tensors}
        grad_x, _ = norm.backward(Gradient(grad), False, activation, False, tape, grads)
        return None, None, grad_x, *grads[norm]


def _masked_batch_norm(
    x: Tensor,
    counts: Tensor,
    running: tuple[Any, Any],
    affine: tuple[Any, Any],
    momentum: float,
    eps: float,
) -> Tensor:
    """`batch_norm` as if row i came `counts[i]` times, in operators that autograd can follow.

    Args:
        counts: Integers or booleans. A row whose count is 0 gives zeros.
        running: The running mean and variance, which are updated. Each may be None.
        affine: The weight and the bias. Each may be None.
    """
    is_true, count = counts[:, None] > 0, counts.sum()
    wide = widened(x).where(is_true, 0)
    mean = (wide * counts[:, None]).sum(0) / count
    centred = (wide - mean).where(is_true, 0)
    squares = (centred.square() * counts[:, None]).sum(0)
    for statistic, value in zip(running, (mean, squares / (count - 1)), strict=True):
        if statistic is not None:
            statistic.lerp_(value.detach().to(statistic.dtype), momentum)
    (weight, bias), out = affine, centred * torch.rsqrt(squares / count + eps)
    out = out if weight is None else out * weight
    out = out if bias is None else out + bias
    return out.where(is_true, 0).to(x.dtype)
