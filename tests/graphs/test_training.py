"""`ocnn train` gives the same run with and without graphs."""

import pytest
import torch

from ocnn.train import predict, train
from tests.graphs.conftest import DEVICE
from tests.tolerances import assert_each_close
from tests.train.support import configure, write_scenes

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")


@pytest.mark.parametrize(
    "change",
    ["", "model.head=point", "model.head=point train.accumulate=2 train.freeze=[conv1,encoder]"],
)
def test_a_run_ends_with_the_same_weights_statistics_and_scores(tmp_path, captures, change):
    scenes = write_scenes(tmp_path / "scenes")

    def run(*settings):
        exact = f"train.device={DEVICE.type}", "train.precision=float32", "optimizer.name=sgd"
        short = "train.samples_per_epoch=8", "train.validate_every=1", *change.split()
        return train(configure(scenes, tmp_path / f"run{len(settings)}", *exact, *short, *settings))

    eager = run("train.cuda_graphs=false")
    assert captures() == 0
    graphed = run()
    assert captures() >= 2  # For training and for validation.
    states = [list(task.model.state_dict().values()) for task in (graphed, eager)]
    assert_each_close(*states, ("switching", states[0][0].dtype))
    assert graphed.last_scores == pytest.approx(eager.last_scores, abs=0.5)


def test_a_deterministic_run_has_no_graphs_whose_sizes_would_depend_on_its_past(
    tmp_path, captures, request
):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    settings = f"train.device={DEVICE.type}", "train.samples_per_epoch=6", "train.epochs=1"
    scenes = write_scenes(tmp_path / "scenes")
    train(configure(scenes, tmp_path / "run", "train.deterministic=true", *settings))
    assert not predict(tmp_path / "run", scenes / "val", tmp_path / "out", preview=False).failed
    assert captures() == 0
