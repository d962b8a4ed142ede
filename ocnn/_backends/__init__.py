"""The implementations of the convolution's two products, and their one gradient rule."""

from ocnn._backends.backend import (
    DEFAULT_MAX_BUFFER,
    Backend,
    ConvOptions,
    choose_backend,
    convolve_backward,
    input_gradient,
    weight_grad_backward,
    weight_gradient,
)
from ocnn._backends.torch_backend import CompositeBackend, TorchBackend
from ocnn._backends.triton_backend import (
    GroupedBackend,
    LayerBackend,
    TritonBackend,
    backend_of_layer,
    launch_settings,
    needs_tap_groups,
    tap_groups,
)
