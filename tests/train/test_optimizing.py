"""Frozen parts, clipping, accumulation, and weight decay that spares norms and biases."""

import pytest
import torch
from torch import nn

from ocnn.train import Config, Task, train
from tests.train.support import ONE_STEP, configure


class Sloped(Task):
    """The gradient of its two weights is (3, 4) times the mean of the batch. All others have 0."""

    name = "sloped"

    def __init__(self, config):
        super().__init__(config)
        self.model = nn.Sequential(nn.Linear(2, 1), nn.BatchNorm1d(1))
        for parameter in self.parameters():
            nn.init.ones_(parameter)

    def datasets(self):
        return torch.arange(1.0, 9), []

    def loss(self, batch):
        slope = (self.model[0].weight * batch.new_tensor([3, 4])).sum() * batch.mean()
        return slope + 0 * sum(parameter.sum() for parameter in self.parameters())

    def evaluate(self, batch):
        raise NotImplementedError

    def scores(self):
        return {}


def fitted(folder, device="cpu", optimizer=(), **settings):
    config = Config(output=str(folder))
    plain = {"name": "sgd", "lr": 0.1, "momentum": 0.0, "weight_decay": 0, "schedule": "constant"}
    vars(config.optimizer).update(plain, **dict(optimizer))
    vars(config.train).update({"epochs": 1, "progress_bar": False, "workers": 0} | settings)
    config.train.device = str(torch.device(device).type)
    return train(config, Sloped)


def moved(task):
    return (1 - task.model[0].weight[0]).tolist()


@pytest.mark.parametrize(("clip_norm", "length"), [(None, 22.5), (2.0, 2), (100.0, 22.5)])
def test_clipping_limits_the_norm_of_the_gradient(tmp_path, clip_norm, length):
    task = fitted(tmp_path, optimizer={"clip_norm": clip_norm})
    assert moved(task) == pytest.approx([0.06 * length, 0.08 * length])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_adamw_gets_the_clipped_gradient_in_mixed_precision(tmp_path, precision):
    task = fitted(tmp_path, "cuda", {"name": "adamw", "clip_norm": 2.0}, precision=precision)
    mean = task.trainer.optimizers[0].state[task.model[0].weight]["exp_avg"]
    assert mean[0].tolist() == pytest.approx([1.2, 1.6], rel=1e-2)


def test_accumulated_batches_are_one_step(tmp_path):
    common = {"epochs": 3, "ema_decay": 0.5, "optimizer": {"schedule": "cosine"}}
    whole = fitted(tmp_path / "whole", batch_size=8, **common)
    parts = fitted(tmp_path / "parts", batch_size=2, accumulate=4, samples_per_epoch=5, **common)
    assert parts.trainer.global_step == 3
    # The rates are 1, 3/4 and 1/4 of 0.1, and the three steps weigh 1, 2 and 4 in the average.
    expected = 0.1 * 13.5 * (1 + 2 * 1.75 + 4 * 2) / 7
    assert moved(parts)[0] == pytest.approx(expected) and moved(whole)[0] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["sgd", "adamw"])
@pytest.mark.parametrize("decays", [True, False])
def test_norms_and_biases_can_be_spared_the_decay(tmp_path, name, decays):
    settings = {"name": name, "weight_decay": 0.5, "decay_norms_and_biases": decays}
    task = fitted(tmp_path, optimizer=settings)
    weight, *others = task.parameters()
    assert torch.cat(others).tolist() == pytest.approx([0.95 if decays else 1] * 3)
    assert weight[0, 0].item() == pytest.approx(0.95 - (1.35 if name == "sgd" else 0.1))


def test_frozen_parts_keep_their_weights_and_statistics(scenes, segmenter, tmp_path):
    settings = "train.freeze=[conv1, 'encoder.*', header.1.linear.bias]", "train.ema_decay=0.5"
    start = f"train.init={segmenter.config.output}/last.ckpt", "train.samples_per_epoch=4"
    tuned = train(configure(scenes, tmp_path, *settings, *start))
    for name, values in segmenter.model.state_dict().items():
        is_frozen = name.startswith(("conv1", "encoder", "header.1.linear.bias"))
        assert torch.equal(tuned.model.state_dict()[name], values) == is_frozen, name
    assert not tuned.train().model.conv1.bn.training and tuned.model.header.training


@pytest.mark.parametrize(
    ("parts", "message"), [("encodr", "no part 'encodr'.*'encoder'"), ("*", "nothing to train")]
)
def test_freezing_nothing_or_everything_is_refused(scenes, tmp_path, parts, message):
    with pytest.raises(ValueError, match=message):
        train(configure(scenes, tmp_path, f"train.freeze={parts}", *ONE_STEP))
