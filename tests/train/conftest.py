from pathlib import Path

import pytest
import torch

from ocnn.train import train
from tests.train.support import configure, write_objects, write_scenes


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="package", autouse=True)
def no_curves():
    """Drawing them would take longer than most of these runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ocnn.train._run.logs.save_curves", lambda *args: None)
        yield


@pytest.fixture(scope="package")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"))


@pytest.fixture(scope="package")
def objects(tmp_path_factory):
    return write_objects(tmp_path_factory.mktemp("objects"))


@pytest.fixture(scope="package")
def segmenter(scenes, tmp_path_factory):
    return train(configure(scenes, tmp_path_factory.mktemp("run")))


@pytest.fixture(scope="package")
def classifier(objects, tmp_path_factory):
    return train(configure(objects, tmp_path_factory.mktemp("run")))


@pytest.fixture
def checkpoint(segmenter):
    return Path(segmenter.config.output, "last.ckpt")
