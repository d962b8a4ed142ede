"""The networks that a config can name."""

import contextlib
import copy
from collections.abc import Iterable, Iterator

from torch import nn

from ocnn import models
from ocnn.train._config import Config, choice_fault, describe_failure, imported, is_import_path
from ocnn.train._data import input_channels
from ocnn.train._tasks.network import ContractError, Network, output_channels

_UNET_STAGES = 4


def build_classifier(config: Config) -> nn.Module:
    model, nempty = config.model, config.octree.nempty
    name = model.name or "resnet"
    if model.head == "point":
        raise ValueError("model.head=point is for segmentation. Leave it out.")
    if is_import_path(name):
        return Network(_own_network(name, config), config)
    _check_name(name, ("resnet", "lenet", "hrnet"))
    channels = input_channels(config), len(config.data.classes)
    if name == "resnet":
        _check_depth(config, model.stages + 1)
        return models.ResNet(*channels, model.blocks, model.stages, nempty, model.dropout)
    if name == "hrnet":
        _check_depth(config, model.stages + 2)
        return models.HRNet(*channels, model.stages, model.interp, nempty)
    if config.octree.depth != model.stages + 2:
        raise ValueError(
            f"LeNet ends at depth 2, so octree.depth must be model.stages + 2 = {model.stages + 2}."
        )
    return models.LeNet(*channels, model.stages, nempty)


def build_segmenter(config: Config) -> nn.Module:
    model = config.model
    name = model.name or "unet"
    if is_import_path(name):
        return Network(_own_network(name, config), config)
    stock = _stock_segmenter(name, config)
    if model.head == "voxel":
        return stock
    return Network(stock, config, on_nodes=(name, model.interp) == ("unet", "nearest"))


def _own_network(path: str, config: Config) -> nn.Module:
    make, channels = imported(path, "model.name"), (input_channels(config), output_channels(config))
    try:
        # Constructors pop and reverse what they are given, and the checkpoint stores the config.
        network = make(*channels, **copy.deepcopy(config.model.args))
    except Exception as error:
        raise ContractError(
            f"model.name: {path} cannot be made from in_channels, out_channels and model.args. "
            + describe_failure(error)
        ) from error
    if not isinstance(network, nn.Module):
        raise ContractError(f"model.name: {path} gives no torch.nn.Module.")
    return network


def _stock_segmenter(name: str, config: Config) -> nn.Module:
    model, nempty = config.model, config.octree.nempty
    _check_name(name, ("unet", "segnet"))
    channels = input_channels(config), output_channels(config)
    if name == "segnet":
        _check_depth(config, model.stages + 1)
        return models.SegNet(*channels, model.stages, model.interp, nempty)
    if not model.channels:
        _check_depth(config, _UNET_STAGES + 1)
        return models.UNet(*channels, model.interp, nempty)
    _check_depth(config, len(model.channels))
    return SizedUNet(*channels, model.interp, nempty, model.channels, model.blocks)


class SizedUNet(models.UNet):
    """A symmetric UNet of the given `widths`, finest level first, with `blocks` in each stage."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        interp: str,
        nempty: bool,
        widths: list[int],
        blocks: int,
    ) -> None:
        # The base class calls `config_network`, which needs these.
        self._widths, self._blocks = list(widths), blocks
        super().__init__(in_channels, out_channels, interp, nempty)

    def config_network(self) -> None:
        """Replaces the standard widths and numbers of blocks."""
        super().config_network()
        self.encoder_channel, self.decoder_channel = self._widths, self._widths[::-1]
        self.encoder_blocks = self.decoder_blocks = [self._blocks] * (len(self._widths) - 1)


_STOCK = (SizedUNet, *(getattr(models, name) for name in models.__all__))


def is_stock_model(model: object) -> bool:
    """Whether it is one of `ocnn.models`, whose layers and behaviour are known."""
    return type(model.body) in _STOCK if isinstance(model, Network) else isinstance(model, _STOCK)


def coarsest_depth(config: Config) -> int:
    """The depth at which the network of `build_segmenter` turns back, or at least may."""
    model = config.model
    if is_import_path(model.name):
        return 1
    unet_stages = len(model.channels) - 1 if model.channels else _UNET_STAGES
    return config.octree.depth - (model.stages if model.name == "segnet" else unet_stages)


@contextlib.contextmanager
def in_eval_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Puts just these modules in eval mode, and afterwards each back into the mode that it had."""
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _check_name(name: str, names: tuple[str, ...]) -> None:
    if name not in names:
        raise ValueError(
            f"model.name {choice_fault(name, names)} For a network of your own, write FILE.py:NAME."
        )


def _check_depth(config: Config, least: int) -> None:
    if config.octree.depth < least:
        raise ValueError(
            f"This model needs an octree.depth of at least {least}, not {config.octree.depth}. "
            "Raise it, or give the model fewer stages."
        )
