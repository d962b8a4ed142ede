"""Shape completion: a U-Net whose output octree differs from its input octree."""

# OUNet overrides methods of AutoEncoder with other parameters, because it works on two octrees and
# passes on the features of every depth. mypy would report each of these overrides.
# mypy: disable-error-code="override"

from typing import Any

from torch import Tensor

from ocnn.models.autoencoder import AutoEncoder
from ocnn.nn import octree_align
from ocnn.octree import Octree, init_octree


class OUNet(AutoEncoder):
    """A U-Net for shape completion, whose output octree may differ from its input octree.

    It has the encoder and decoder of `AutoEncoder`, but no shape code. Skip connections add the
    encoder's features to the decoder's at the nodes that both octrees have.

    Args:
        channel_in: The number of channels that `feature` gives.
        channel_out: The number of channels of the signal that is predicted for each leaf.
        depth: The depth of the input and output octrees, at most 9.
        full_depth: The depth at which the encoder ends and the decoder starts. Both octrees must
            have every node of this depth.
        feature: The input features, as letters for `Octree.get_input_feature`.

    Example:
        >>> xyz = torch.rand(200, 3) * 2 - 1
        >>> partial, complete = ocnn.octree.Octree(4), ocnn.octree.Octree(4)
        >>> _ = partial.build_octree(ocnn.octree.Points(xyz[xyz[:, 0] < 0]))
        >>> _ = complete.build_octree(ocnn.octree.Points(xyz))
        >>> model = ocnn.models.OUNet(3, 3, depth=4, feature="L")
        >>> sorted(model(partial, complete)["logits"])  # for training
        [2, 3, 4]
        >>> generated = model(partial)["octree_out"]
    """

    def __init__(
        self,
        channel_in: int,
        channel_out: int,
        depth: int,
        full_depth: int = 2,
        feature: str = "ND",
    ) -> None:
        super().__init__(channel_in, channel_out, depth, full_depth, feature)
        self.proj = None  # type: ignore[assignment]

    def encoder(self, octree: Octree) -> dict[int, Tensor]:
        """Runs the encoder.

        Args:
            octree: The input, which must have the model's depth.

        Returns:
            The features at each depth from `depth` to `full_depth`, keyed by depth. Those at depth
                d have the shape (nodes, channels[d]).
        """
        return self._encode(octree)

    def decoder(
        self,
        convs: dict[int, Tensor],
        octree_in: Octree,
        octree_out: Octree,
        update_octree: bool = False,
    ) -> dict[str, Any]:
        """Decodes the features of one octree on another.

        Args:
            convs: The encoder's features, as `encoder` returns them.
            octree_in: The octree that was encoded.
            octree_out: The octree to decode on: the ground truth for training, or the result of
                `init_octree` for generating.
            update_octree: If True, `octree_out` is split and grown in place as predicted, and the
                signal is stored as its leaf features.

        Returns:
            A dict with 'logits', 'signal' and 'octree_out', as for `AutoEncoder.decoder`.
        """

        def skip(depth: int) -> Tensor:
            return octree_align(convs[depth], octree_in, octree_out, depth)

        return self._decode(convs[self.full_depth], octree_out, update_octree, skip)

    def init_octree(self, octree_in: Octree) -> Octree:
        """Creates the octree that generation starts from.

        Args:
            octree_in: The input, which gives the batch size and the device.

        Returns:
            An octree that has every node down to `full_depth`, and none deeper.
        """
        return init_octree(self.depth, self.full_depth, octree_in.batch_size, octree_in.device)

    def decode_code(self, shape_code: Tensor) -> dict[str, Any]:
        """Is not supported, because the decoder needs the encoder's features at every depth.

        Args:
            shape_code: Unused.

        Raises:
            TypeError: Always. To generate an octree, call the model with only `octree_in`.
        """
        raise TypeError("OUNet has no shape code. To generate an octree, call model(octree_in).")

    def forward(
        self, octree_in: Octree, octree_out: Octree | None = None, update_octree: bool = False
    ) -> dict[str, Any]:
        """Predicts the complete shape from a partial one.

        Args:
            octree_in: The input, which must have the model's depth.
            octree_out: The ground truth, whose nodes the decoder follows in training. If None, a
                new octree is generated.
            update_octree: If True, a given `octree_out` is split and grown in place as predicted.

        Returns:
            A dict with 'logits', 'signal' and 'octree_out', as for `AutoEncoder.decoder`.
        """
        if octree_out is None:
            octree_out, update_octree = self.init_octree(octree_in), True
        return self.decoder(self.encoder(octree_in), octree_in, octree_out, update_octree)
