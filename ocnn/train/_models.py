"""The networks that a config can name."""

from torch import nn

from ocnn import models
from ocnn.train._config import Config
from ocnn.train._config_checks import check_choice
from ocnn.train._cube import input_channels

_UNET_STAGES = 4


def build_classifier(config: Config) -> nn.Module:
    model, nempty = config.model, config.octree.nempty
    name = model.name or "resnet"
    check_choice("model.name", name, ("resnet", "lenet", "hrnet"))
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
    model, nempty = config.model, config.octree.nempty
    name = model.name or "unet"
    check_choice("model.name", name, ("unet", "segnet"))
    channels = input_channels(config), len(config.data.classes)
    if name == "segnet":
        _check_depth(config, model.stages + 1)
        return models.SegNet(*channels, model.stages, model.interp, nempty)
    if not model.channels:
        _check_depth(config, _UNET_STAGES + 1)
        return models.UNet(*channels, model.interp, nempty)
    _check_depth(config, len(model.channels))

    class SizedUNet(models.UNet):
        def config_network(self) -> None:
            super().config_network()
            self.encoder_channel, self.decoder_channel = model.channels, model.channels[::-1]
            self.encoder_blocks = self.decoder_blocks = [model.blocks] * (len(model.channels) - 1)

    return SizedUNet(*channels, model.interp, nempty)


def _check_depth(config: Config, least: int) -> None:
    if config.octree.depth < least:
        raise ValueError(
            f"This model needs an octree.depth of at least {least}, not {config.octree.depth}. "
            "Raise it, or give the model fewer stages."
        )
