"""Shape completion: a U-Net whose output octree differs from its input octree."""

# The methods keep AutoEncoder's names but take two octrees and the features of every depth.
# mypy: disable-error-code="override"

from typing import Any

from torch import Tensor

from ocnn.models.autoencoder import AutoEncoder
from ocnn.nn import octree_align
from ocnn.octree import Octree, init_octree


class OUNet(AutoEncoder):
    """AutoEncoder with skip connections at the nodes that both octrees have, and no shape code."""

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
        """The features of each depth, (nnum[d], channels[d])."""
        return self._encode(octree)

    def decoder(
        self,
        convs: dict[int, Tensor],
        octree_in: Octree,
        octree_out: Octree,
        update_octree: bool = False,
    ) -> dict[str, Any]:
        """Decodes the features of `octree_in` on `octree_out`; see `AutoEncoder.decoder`."""

        def skip(depth: int) -> Tensor:
            return octree_align(convs[depth], octree_in, octree_out, depth)

        return self._decode(convs[self.full_depth], octree_out, update_octree, skip)

    def init_octree(self, octree_in: Octree) -> Octree:
        """An octree with only its full levels, for the samples in `octree_in`."""
        return init_octree(self.depth, self.full_depth, octree_in.batch_size, octree_in.device)

    def decode_code(self, shape_code: Tensor) -> dict[str, Any]:
        """Not available: the decoder needs the encoder's features of every depth."""
        raise TypeError("OUNet has no shape code. To generate an octree, call model(octree_in).")

    def forward(
        self, octree_in: Octree, octree_out: Octree | None = None, update_octree: bool = False
    ) -> dict[str, Any]:
        """Decodes on `octree_out`, to train, or without it generates a new octree."""
        if octree_out is None:
            octree_out, update_octree = self.init_octree(octree_in), True
        return self.decoder(self.encoder(octree_in), octree_in, octree_out, update_octree)
