"""The models that predict an octree."""

import copy
import sys

import pytest
import torch

from ocnn import models
from tests.layers.support import build, clouds
from tests.tolerances import assert_close

DEPTH = 3


@pytest.fixture
def octree():
    return build(clouds((20, 10)), DEPTH)


@pytest.fixture(params=["AutoEncoder", "OUNet", "Image2Shape"])
def model_and_call(request, octree, vision):
    """A model, and a call that decodes on a given octree or, given None, generates one."""
    if request.param == "Image2Shape":
        model, images = models.Image2Shape(4, DEPTH), torch.randn(2, 3, 16, 16)
        return model, lambda target: model(images, target)
    model = getattr(models, request.param)(4, 4, DEPTH)
    if request.param == "OUNet":
        return model, lambda target: model(octree, target)

    def call(target):
        if target is None or target is octree:
            return model(octree, update_octree=target is None)
        return model.decoder(model.encoder(octree), target)

    return model, call


def test_training_predicts_for_every_node_and_leaves_the_octree_alone(model_and_call, octree):
    (model, call), before = model_and_call, copy.deepcopy(octree)
    out = call(octree)
    assert out["octree_out"] is octree
    assert octree.features[DEPTH] is None
    assert all(map(torch.equal, octree.children, before.children))
    assert {d: x.shape for d, x in out["logits"].items()} == {
        d: (octree.nnum[d], 2) for d in (2, 3)
    }
    assert out["signal"].shape == (octree.nnum_nempty[DEPTH], 4)
    sum(x.square().mean() for x in [out["signal"], *out["logits"].values()]).backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


@torch.no_grad()
def test_a_generated_octree_follows_the_logits_and_decodes_the_same_again(model_and_call, octree):
    _, call = model_and_call
    out = call(None)
    grown = out["octree_out"]
    assert grown is not octree and grown.batch_size == 2
    assert grown.features[DEPTH] is out["signal"]
    for depth, logits in out["logits"].items():
        assert torch.equal(grown.children[depth] >= 0, logits[:, 1] > logits[:, 0])
    assert_close(call(grown)["signal"], out["signal"])


@torch.no_grad()
def test_a_shape_code_alone_is_enough_to_generate(octree):
    model = models.AutoEncoder(4, 4, DEPTH)
    code = model.encoder(octree)
    assert code.shape == (2 * 64, model.code_channel)
    assert_close(model.decode_code(code)["signal"], model(octree, True)["signal"])
    with pytest.raises(ValueError, match="64 rows per sample"):
        model.decode_code(code[1:])


def test_misuse_is_refused(octree):
    with pytest.raises(ValueError, match="depth=10"):
        models.AutoEncoder(4, 4, 10)
    model = models.OUNet(4, 4, 2)
    with pytest.raises(ValueError, match="made for depth 2"):
        model(octree)
    with pytest.raises(TypeError, match="no shape code"):
        model.decode_code(torch.zeros(64, 256))


def test_image2shape_says_how_to_install_torchvision(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision.models", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[vision\]"):
        models.Image2Shape(4, DEPTH)
