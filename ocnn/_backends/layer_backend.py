"""The Triton backend for one layer, with its launchers at hand.

An eager step is bound by the host. Asking the tuner before each of a layer's three products would
add a twentieth to it, so a fused stage asks once for all three.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ocnn._backends.triton_backend import TritonBackend
from ocnn._designs import SummingLauncher
from ocnn._operands import Epilogue, Job, KernelMap
from ocnn._runtime import switches
from ocnn._tuner import shared_tuner


def launch_settings() -> Hashable:
    """What a program may change while it runs, and which decides on a launcher."""
    matmul_precision = torch.backends.cuda.matmul.fp32_precision
    return switches.allow_tf32, matmul_precision, torch.are_deterministic_algorithms_enabled()


class LayerBackend:
    """For a dense layer. Operands must have rows and be `aligned_contiguous`, a bias float32."""

    def __init__(self, settings: Hashable, plain: TritonBackend) -> None:
        self._settings, self.plain = settings, plain
        # Those of the convolution by direction and epilogue, and the weight gradient's under None.
        self._launchers: dict[Hashable, Any] = {}

    def convolve(
        self,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        kernel_map: KernelMap,
        transposed: bool,
        *epilogue: Epilogue,
    ) -> Tensor:
        norm_dtype = epilogue[0].gamma.dtype if epilogue else None
        if (launcher := self._launchers.get(product := (transposed, norm_dtype))) is None:
            job = self.plain.convolve_job(x, weights, bias, kernel_map, transposed)
            launcher = self._find(product, job._replace(norm_dtype=norm_dtype), not epilogue)
        return launcher(x, weights, bias, kernel_map, transposed, *epilogue)

    def summing(
        self, x: Tensor, weights: Tensor, kernel_map: KernelMap, transposed: bool
    ) -> SummingLauncher | None:
        """The launcher of this convolution, if it can do a part of a norm's work."""
        if (launcher := self._launchers.get(product := (transposed, None))) is None:
            job = self.plain.convolve_job(x, weights, None, kernel_map, transposed)
            launcher = self._find(product, job, True)
        return launcher if hasattr(launcher, "output_with_sums") else None

    def weight_grad(self, at_sources: Tensor, at_targets: Tensor, kernel_map: KernelMap) -> Tensor:
        if (launcher := self._launchers.get(None)) is None:
            job = self.plain.weight_grad_job(at_sources, at_targets, kernel_map)
            launcher = self._find(None, job)
        return launcher(at_sources, at_targets, kernel_map)

    def _find(self, product: Hashable, job: Job, with_gradients: bool = False) -> Any:
        launcher = shared_tuner.launcher(job, with_gradients)
        # The settings may have changed since the forward pass.
        if launch_settings() == self._settings and shared_tuner.keeps(job, launcher):
            self._launchers[product] = launcher
        return launcher


def backend_of_layer(
    settings: Hashable,
    device: int,
    dtype: torch.dtype,
    shape: torch.Size,
    kernel_map: KernelMap,
    tf32_is_opt_in: bool,
) -> LayerBackend:
    """The backend that all layers share whose weights have `shape`, at about this many rows."""
    shared_tuner.keep_up()
    spec = kernel_map.spec
    # A design accepts or declines a whole octave of row counts.
    sizes = (spec.sources - 1).bit_length(), (spec.targets - 1).bit_length()
    key = settings, device, dtype, shape, sizes, tf32_is_opt_in
    return shared_tuner.layers.get(key) or shared_tuner.layers.setdefault(
        key, LayerBackend(settings, TritonBackend(False, tf32_is_opt_in))
    )
