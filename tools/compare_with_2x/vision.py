"""A stand-in for torchvision, for machines that lack it. ocnn 2.3.3 does not import without it."""

import importlib.machinery
import importlib.util
import types
from collections import OrderedDict

from torch import nn


def _resnet18() -> nn.Module:
    """What Image2Shape relies on: images in, and a last layer `fc` with 512 inputs."""
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(3, 512, 3),
            avgpool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            fc=nn.Linear(512, 1000),
        )
    )


def missing_modules() -> dict[str, types.ModuleType]:
    """Entries for `sys.modules`; none if torchvision is installed."""
    if importlib.util.find_spec("torchvision") is not None:
        return {}
    modules = {
        name: importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
        for name in ("torchvision", "torchvision.models")
    }
    vars(modules["torchvision.models"])["resnet18"] = _resnet18
    return modules
