"""The implementations of the convolution's two products, and their one gradient rule."""

from ocnn.nn.kernels._backends.choice import DEFAULT_MAX_BUFFER, ConvOptions, choose_backend
from ocnn.nn.kernels._backends.composite_backend import CompositeBackend
from ocnn.nn.kernels._backends.grouped_backend import GroupedBackend, tap_groups
from ocnn.nn.kernels._backends.layer_backend import LayerBackend, backend_of_layer, launch_settings
from ocnn.nn.kernels._backends.products import (
    Backend,
    convolve_backward,
    input_gradient,
    weight_grad_backward,
    weight_gradient,
)
from ocnn.nn.kernels._backends.torch_backend import TorchBackend
from ocnn.nn.kernels._backends.triton_backend import TritonBackend

__all__ = [
    "DEFAULT_MAX_BUFFER",
    "Backend",
    "CompositeBackend",
    "ConvOptions",
    "GroupedBackend",
    "LayerBackend",
    "TorchBackend",
    "TritonBackend",
    "backend_of_layer",
    "choose_backend",
    "convolve_backward",
    "input_gradient",
    "launch_settings",
    "tap_groups",
    "weight_grad_backward",
    "weight_gradient",
]
