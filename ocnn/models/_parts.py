"""Building blocks and checks that several models share."""

from torch import nn

from ocnn.modules import Conv1x1, Conv1x1BnRelu, OctreeConvBnRelu, OctreeDeconvBnRelu


def down(in_channels: int, out_channels: int, nempty: bool = False) -> nn.Module:
    """A convolution of size 2 and stride 2 with batch norm and ReLU: one level coarser."""
    return OctreeConvBnRelu(in_channels, out_channels, [2], 2, nempty)


def up(in_channels: int, out_channels: int, nempty: bool = False) -> nn.Module:
    """A transposed convolution of size 2 and stride 2 with batch norm and ReLU: one level finer."""
    return OctreeDeconvBnRelu(in_channels, out_channels, [2], 2, nempty)


def head(in_channels: int, out_channels: int, hidden_channels: int = 64) -> nn.Sequential:
    """A two-layer perceptron that is applied to each row of features separately."""
    return nn.Sequential(
        Conv1x1BnRelu(in_channels, hidden_channels),
        Conv1x1(hidden_channels, out_channels, use_bias=True),
    )


def doubling_widths(stages: int, last: int) -> list[int]:
    """The channels of each stage: `last` in the last, half as many in each before, at least 4."""
    if stages < 1:
        raise ValueError(f"A model needs at least one stage, but stages={stages}.")
    return [max(last >> halvings, 4) for halvings in reversed(range(stages))]


def check_depth(model: nn.Module, depth: int, least: int) -> None:
    """Raises a ValueError if the input is too shallow for the model's downsampling steps."""
    if depth < least:
        raise ValueError(
            f"This {type(model).__name__} needs an input depth of at least {least}, but got depth "
            f"{depth}. Build a deeper octree, or use fewer stages."
        )
