"""The models that classify shapes or their points."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from ocnn import models
from ocnn.octree import Octree
from tests.layers.support import both_modes, build, clouds, features, queries
from tests.models.support import SmallUNet
from tests.tolerances import assert_close

MODELS = {
    "LeNet": lambda nempty: models.LeNet(3, 5, 2, nempty),
    "ResNet": lambda nempty: models.ResNet(3, 5, 1, 3, nempty),
    "HRNet": lambda nempty: models.HRNet(3, 5, 2, nempty=nempty),
    "SegNet": lambda nempty: models.SegNet(3, 5, 2, nempty=nempty),
    "UNet": lambda nempty: SmallUNet(3, 5, nempty=nempty),
}
every_model = pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)


def predict(model, samples, octree=None):
    octree = octree or build(samples)
    data = octree.get_input_feature("P", model.nempty).to(next(model.parameters()).dtype)
    per_point = isinstance(model, models.SegNet | models.UNet)
    return model(data, octree, 4, *[queries(samples)] * per_point)


@pytest.mark.parametrize(
    ("name", "arguments", "parameters", "entries"),
    [
        ("LeNet", (4, 40, 3), 600776, 26),
        ("ResNet", (4, 40, 3, 4), 757800, 194),
        ("SegNet", (4, 4, 3), 1029828, 50),
        ("UNet", (7, 21), 39145589, 362),
        ("HRNet", (4, 40), 2499432, 374),
        ("AutoEncoder", (4, 4, 6), 3479566, 464),
        ("OUNet", (3, 4, 6), 3412910, 462),
    ],
)
def test_sizes_are_those_of_2x_checkpoints(name, arguments, parameters, entries):
    with torch.device("meta"):
        model = getattr(models, name)(*arguments)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    assert len(model.state_dict()) == entries


@both_modes
@every_model
def test_a_batch_equals_its_samples_alone_in_any_order_of_points(make, nempty):
    model = make(nempty).double().eval()

    @settings(max_examples=4)
    @given(sizes=st.lists(st.integers(0, 30), min_size=2, max_size=3), seed=st.integers(0, 99))
    def check(sizes, seed):
        samples = [xyz.double() for xyz in clouds(sizes, seed)]
        shuffled = build([xyz[torch.randperm(len(xyz))] for xyz in samples])
        alone = torch.cat([predict(model, [xyz]) for xyz in samples])
        assert_close(predict(model, samples, shuffled), alone)

    with torch.no_grad():
        check()


@both_modes
@every_model
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_every_parameter_gets_a_float32_gradient_under_autocast(make, nempty, training):
    model = make(nempty).train(training)
    with torch.autocast("cpu", torch.bfloat16):
        logits = predict(model, clouds((12, 6, 9)))
    assert logits.dtype == torch.bfloat16
    logits.backward(torch.randn_like(logits))
    for name, parameter in model.named_parameters():
        assert parameter.grad.dtype == torch.float32
        assert parameter.grad.isfinite().all() and parameter.grad.any(), name


@every_model
def test_a_used_model_survives_copying_and_pickling(make):
    model, samples = make(True).eval(), clouds((20, 10))
    want = predict(model, samples)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(predict(clone, samples), want)


class AttentionOctree(Octree):
    """Shares the state of another octree and reuses its names, as transformers' subclasses do."""

    def __init__(self, octree):
        super().__init__(octree.depth, octree.full_depth)
        self.__dict__.update(octree.__dict__)
        self.start_depth, self.nempty, self.indices = 4, True, None


@every_model
def test_a_subclass_that_copies_the_state_gives_the_same_result(make):
    model, samples = make(False).eval(), clouds((20, 10))
    got = predict(model, samples, AttentionOctree(build(samples)))
    assert torch.equal(got, predict(model, samples))


@every_model
def test_an_octree_that_is_too_shallow_is_refused(make):
    model, octree = make(False), build()
    per_point = isinstance(model, models.SegNet | models.UNet)
    with pytest.raises(ValueError, match="got depth 1"):
        model(features(octree, 1, False), octree, 1, *[queries(clouds())] * per_point)


def test_stage_counts_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match="stages=0"):
        models.ResNet(3, 5, 1, 0)
    with pytest.raises(ValueError, match="stages=5"):
        models.HRNet(3, 5, 5)


@both_modes
def test_the_default_unet_runs_down_to_the_root_and_gives_a_row_per_node(nempty):
    octree = build(clouds((5, 5)))
    data = features(octree, 4, nempty)
    with torch.no_grad():
        assert models.UNet(3, 5, nempty=nempty)(data, octree, 4).shape == (len(data), 5)


def test_a_shorter_decoder_predicts_at_a_coarser_depth():
    class Coarse(SmallUNet):
        def config_network(self):
            super().config_network()
            self.decoder_channel, self.decoder_blocks = [16, 8], [1]

    model, octree = Coarse(3, 5, "nearest", nempty=True).eval(), build()
    data, pts = features(octree, 4, True), queries(clouds())
    rows = octree.search_xyzb(torch.cat([(pts[:, :3] + 1) * 4, pts[:, 3:]], 1), 3, True)
    assert_close(model(data, octree, 4, pts), model(data, octree, 4)[rows])


def test_the_decoder_leaves_the_encoders_features_to_the_caller():
    model, octree = models.UNet(3, 2, nempty=True), build(clouds((5, 5)))
    levels = model.unet_encoder(features(octree, 4, True), octree, 4)
    model.unet_decoder(levels, octree, 0)
    assert sorted(levels) == [0, 1, 2, 3, 4]


def test_a_unet_with_inconsistent_lists_is_refused():
    class Lopsided(SmallUNet):
        def config_network(self):
            super().config_network()
            self.decoder_blocks = [1, 1, 1]

    with pytest.raises(ValueError, match="config_network"):
        Lopsided(3, 5)


def test_a_unet_learns_to_tell_two_halves_apart():
    model, samples = SmallUNet(3, 2, nempty=True), clouds()
    octree, labels = build(samples), (queries(samples)[:, 0] > 0).long()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(20):
        logits = predict(model, samples, octree)
        optimiser.zero_grad()
        functional.cross_entropy(logits, labels).backward()
        optimiser.step()
    assert (logits.argmax(1) == labels).float().mean() > 0.95
