"""The implementations of the convolution's two products, and their one gradient rule."""

from ocnn._backends.choice import DEFAULT_MAX_BUFFER, ConvOptions, choose_backend
from ocnn._backends.composite_backend import CompositeBackend
from ocnn._backends.grouped_backend import GroupedBackend, needs_tap_groups, tap_groups
from ocnn._backends.layer_backend import LayerBackend, backend_of_layer, launch_settings
from ocnn._backends.products import (
    Backend,
    convolve_backward,
    input_gradient,
    weight_grad_backward,
    weight_gradient,
)
from ocnn._backends.torch_backend import TorchBackend
from ocnn._backends.triton_backend import TritonBackend
