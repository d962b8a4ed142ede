import socket
import subprocess
import sys

import pytest
import torch

from ocnn.train import train
from tests.train.support import arguments, child_environment, configure


def torchrun(*script_arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = (
        f"-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port}"
    )
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    subprocess.run(
        [sys.executable, *launcher.split(), "-m", "tests.train.replica", *script_arguments],
        env={**child_environment(), "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback},
        check=True,
        timeout=600,
    )


def test_two_processes_agree_with_each_other_and_with_one(scenes, tmp_path):
    torchrun(*arguments(scenes, tmp_path))
    first, second = (torch.load(tmp_path / f"replica{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert 80 < first["scores"]["miou"] < 100

    alone = train(configure(scenes, tmp_path))
    torch.testing.assert_close(alone.state_dict(), first["weights"], rtol=0, atol=0)
    assert alone.last_scores == first["scores"]
    assert len(list(tmp_path.glob("logs/*"))) == 1


def test_a_process_may_be_dealt_no_validation_sample(objects, tmp_path):
    overrides = "train.batch_size=8", "train.epochs=2", "train.samples_per_epoch=16"
    torchrun(*arguments(objects, tmp_path, *overrides))
    scores = train(configure(objects, tmp_path, *overrides)).last_scores
    assert "iou/slab" in scores
    assert torch.load(tmp_path / "replica1.pt")["scores"] == scores


@pytest.mark.gpu
def test_synchronised_batch_norm_leaves_a_checkpoint_for_one_process(scenes, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    torchrun(*arguments(scenes, tmp_path, "train.device=cuda", "train.sync_batchnorm=true"))
    assert train(configure(scenes, tmp_path)).last_scores["miou"] > 85


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.batch_size=3", "multiple of their number"),
        ("train.sync_batchnorm=true", "GPUs only"),
    ],
)
def test_settings_that_two_processes_cannot_follow_are_refused(
    scenes, tmp_path, monkeypatch, override, message
):
    launched = {"TORCHELASTIC_RUN_ID": "1", "RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    for name, value in launched.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        train(configure(scenes, tmp_path, override))
