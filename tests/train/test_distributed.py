import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from ocnn.train import Config, Task, evaluate, predict, train
from ocnn.train._config import OctreeConfig, TrainConfig, processes
from ocnn.train._reports import format_scores
from tests.train.support import arguments, child_environment, configure
from tests.train.test_surveys import CUTS, write_cut

FEW_OBJECTS = "train.batch_size=8", "train.epochs=2", "train.samples_per_epoch=16"
LAUNCHED = {"TORCHELASTIC_RUN_ID": "1", "RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}


def torchrun(*script_arguments, script="replica"):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = (
        f"-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port}"
    )
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return subprocess.check_output(
        [sys.executable, *launcher.split(), "-m", f"tests.train.{script}", *script_arguments],
        env={**child_environment(), "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback},
        text=True,
        timeout=600,
    )


def test_two_processes_agree_with_each_other_and_with_one(scenes, tmp_path):
    averaged = "train.ema_decay=0.5"
    torchrun(*arguments(scenes, tmp_path, averaged))
    first, second = (torch.load(tmp_path / f"replica{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert 80 < first["scores"]["miou"] < 100

    alone = train(configure(scenes, tmp_path, averaged))
    torch.testing.assert_close(alone.state_dict(), first["weights"], rtol=0, atol=0)
    assert alone.last_scores == first["scores"]
    assert len(list(tmp_path.glob("logs/*"))) == 1


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    folder = tmp_path_factory.mktemp("survey")
    write_cut(folder, CUTS["in four"])
    return folder


@pytest.fixture(scope="module")
def shared_job(scenes, objects, survey, segmenter, tmp_path_factory):
    """The results, the classifier's run and the output of one torchrun, which is slow to start."""
    results, run = tmp_path_factory.mktemp("two"), tmp_path_factory.mktemp("run")
    places = segmenter.config.output, scenes / "val", objects / "pole", survey, results
    return (
        results,
        run,
        torchrun(*places, *arguments(objects, run, *FEW_OBJECTS), script="shared_job"),
    )


def test_a_process_may_be_dealt_no_validation_sample(objects, shared_job):
    results, run, _ = shared_job
    scores = train(configure(objects, run, *FEW_OBJECTS)).last_scores
    assert "iou/slab" in scores
    assert torch.load(results / "replica1.pt")["scores"] == scores


def test_two_processes_give_the_files_and_scores_of_one(
    scenes, objects, survey, segmenter, shared_job, tmp_path
):
    (two, run, said), one, model = shared_job, tmp_path, segmenter.config.output
    evaluate(model, scenes / "val", one / "report", maps=False)
    copies = predict(model, scenes / "val", one / "copies", confidence=True, preview=False)
    predict(model, survey, one / "survey", confidence=True, preview=False)
    table = predict(run, objects / "pole", one / "table", probabilities=True)

    shared, alone = (
        {p.relative_to(folder): p.read_bytes() for p in folder.glob("*/[!.]*")}
        for folder in (two, one)
    )
    assert len(alone) == 10
    assert shared == alone
    assert said.count(format_scores(copies.scores)) == said.count("Scored 3 of 3 files") == 1
    assert [torch.load(path)["table"] for path in two.glob("replica?.pt")] == [table.scores] * 2
    first, second = ((two / f"read{rank}.txt").read_text().splitlines() for rank in range(2))
    files = [*2 * list((scenes / "val").iterdir()), *table.written]
    assert sorted(first + second) == sorted(map(str, files))
    assert abs(len(first) - len(second)) <= 3


def test_training_joins_under_a_prefix_that_no_earlier_group_had(shared_job):
    """Lightning's own group has none, and after a restart would read the dead one's addresses."""
    results, _, _ = shared_job
    first, second = (torch.load(results / f"replica{rank}.pt")["prefixes"] for rank in range(2))
    assert first == second and len(set(first)) == 4


def test_processes_agree_on_a_new_prefix_whatever_dead_ones_have_left():
    def join(rank, late):
        time.sleep(0.05 * (rank == late))
        return processes._new_prefix(store, rank, 3)

    store, prefixes = dist.HashStore(), set()
    store.set("asks/1", "of a process that died while it waited")
    for late in (1, 0, 2, 1):
        with ThreadPoolExecutor(3) as pool:
            (prefix,) = set(pool.map(join, range(3), [late] * 3))
        prefixes.add(prefix)
    assert len(prefixes) == 4


def test_a_script_under_torchrun_predicts_alone_unless_it_asks(
    scenes, checkpoint, tmp_path, monkeypatch
):
    for name, value in LAUNCHED.items():
        monkeypatch.setenv(name, value)
    assert len(predict(checkpoint, scenes / "val", tmp_path, preview=False).written) == 3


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
    for name, value in LAUNCHED.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        train(configure(scenes, tmp_path, override))


def test_each_process_may_have_the_batch_that_the_full_levels_hold(objects, tmp_path, monkeypatch):
    deep = "octree.depth=6", "octree.full_depth=6"
    with pytest.raises(ValueError, match=r"at most 512, not 4,096.*or octree\.full_depth"):
        train(configure(objects, tmp_path, *deep, "train.batch_size=4096"))

    class Own(Task):
        name = "own"
        datasets = loss = evaluate = scores = None

    def config(batch_size):
        octree = OctreeConfig(depth=6, full_depth=6)
        return Config(output=str(tmp_path), octree=octree, train=TrainConfig(batch_size=batch_size))

    for name, value in LAUNCHED.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match="at most 1,024"):
        train(config(1026), Own)
    task = Own(config(1024))
    task._check_batch_size()
    assert task.val_batch_size == 512
