"""The shapes of the grids that layers make."""

from collections.abc import Sequence

__all__ = ["get_conv_output_size", "get_deconv_output_size"]


def get_conv_output_size(
    input_size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[int]:
    """The `spatial_shape` after a regular convolution or a pooling, as after `conv3d`.

    Args:
        input_size: The `spatial_shape` before.
        kernel_size: One for each axis.
        stride: One for each axis.
        padding: One for each axis.
        dilation: One for each axis.
    """
    axes = zip(input_size, kernel_size, stride, padding, dilation, strict=True)
    return [(n + 2 * pad - gap * (size - 1) - 1) // step + 1 for n, size, step, pad, gap in axes]


def get_deconv_output_size(
    input_size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    output_padding: Sequence[int],
) -> list[int]:
    """The `spatial_shape` after a transposed convolution.

    Args:
        input_size: The `spatial_shape` before.
        kernel_size: One for each axis.
        stride: One for each axis.
        padding: One for each axis.
        dilation: Ignored, as in spconv. What a dilated kernel reaches beyond the grid is dropped.
        output_padding: The cells added at the upper end of each axis.
    """
    axes = zip(input_size, kernel_size, stride, padding, output_padding, strict=True)
    return [(n - 1) * step - 2 * pad + size + extra for n, size, step, pad, extra in axes]
