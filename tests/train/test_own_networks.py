"""A network or a task of the user's, named by its import path, in every command."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import ocnn.io
from ocnn.cli import main
from ocnn.octree import merge_points
from ocnn.train import (
    Segmentation,
    evaluate,
    export,
    load_config,
    load_task,
    predict,
    prepare,
    train,
)
from tests.graphs import simulation
from tests.graphs.conftest import DEVICE, ON_GPU
from tests.test_docs import blocks
from tests.tolerances import assert_close, assert_each_close
from tests.train.support import ONE_STEP, ROOF, arguments, configure, scene, write_las

ALIASED = "spconv", "cumm", "MinkowskiEngine"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working directory, with nets.py. What a test imports from it is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copy(Path(__file__).with_name("networks.py"), "nets.py")
    before = set(sys.modules)
    yield tmp_path
    for name in sys.modules.keys() - before:
        if name.partition(".")[0] in (*ALIASED, "nets", "tasks", "moved", "broken"):
            del sys.modules[name]


def onnx_labels(path, cloud):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return session.run(None, {"points": cloud.points.numpy(), "features": cloud.features.numpy()})[
        0
    ]


def test_the_commands_of_the_manual(capsys):
    pytest.importorskip("onnxscript")
    for block in blocks("own-networks.md", "python"):
        Path(block[1].splitlines()[0].removeprefix("# ")).write_text(block[1])
    for seed in range(3):
        xyz, labels = scene(seed)
        write_las(Path(f"town/{seed}.laz"), xyz[:-5] + np.array([20 * seed, 0, 0]), labels[:-5])
    # The only change to the commands: a stock network and runs that take a second on a CPU.
    short = "train.epochs=1 train.samples_per_epoch=40 train.batch_size=2 train.ema_decay=0.5"
    short += " train.device=cpu model.channels=[8,8]"
    for block in blocks("own-networks.md", "sh"):
        for line in block[1].splitlines():
            program, *words = shlex.split(line)
            assert program == "ocnn"
            main(words + short.split() * (words[0] == "train"))

    said = capsys.readouterr().out
    assert "Labelled 3 of 3 files" in said and "Frozen: " in said and "Wrote town.onnx" in said
    first, tuned = (
        load_task(f"runs/{run}", "cpu", network="nets:TwoLevels") for run in ("town", "tuned")
    )
    assert first.model.body.out.in_features == 32
    for part, is_frozen in ("stem", True), ("down", True), ("middle", False):
        old, new = (task.model.body.get_submodule(part).state_dict() for task in (first, tuned))
        assert all(torch.equal(old[name], new[name]) for name in old) == is_frozen
    fields = ocnn.io.read_fields("labelled/0.laz")
    is_high = fields["z"] > fields["z"].min() + 3
    assert ((fields["classification"] == ROOF) == is_high).mean() > 0.9
    cloud = first.read_points("town/0.laz")
    assert ((onnx_labels("town.onnx", cloud).argmax(1) == 1) == is_high).mean() > 0.9


@pytest.mark.filterwarnings("error:.*runs eagerly")
@pytest.mark.parametrize(
    ("name", "head"), [("SpconvUNet", "point"), ("SpconvUNet", "voxel"), ("MinkowskiUNet", "voxel")]
)
def test_a_network_of_another_library_trains_and_predicts(scenes, name, head, device, capsys):
    network, kind = f"nets.py:{name}", torch.device(device).type
    settings = f"model.name={network}", f"model.head={head}", f"train.device={kind}"
    main(["train", *arguments(scenes, "run", *settings, "train.precision=float32")])
    miou = float(re.search(r"\n  miou +(\S+)", capsys.readouterr().out)[1])
    scores = evaluate("run/last.ckpt", device=kind, network=network).scores
    assert miou > 70 and scores["miou"] == pytest.approx(miou, abs=0.01)
    main(["predict", "run", str(scenes / "val/2.laz"), "-o", "out", "--network", network])
    assert (ocnn.io.read_fields("out/2.laz")["classification"] == scene(2)[1]).mean() > 0.9
    pytest.importorskip("onnxscript")
    with pytest.raises(ValueError, match="whose layers have no form in ONNX"):
        export("run", "model.onnx", network=network)


def test_every_form_of_network_gives_each_point_the_convolution_at_its_voxel(scenes):
    def task_of(name, *settings):
        return Segmentation(configure(scenes, "run", f"model.name=nets:{name}", *settings)).eval()

    plain = task_of("OnNodes")
    clouds = [plain.read_points(path) for path in sorted(scenes.glob("val/*"))]
    batch = merge_points([prepare(cloud, plain.config, training=False) for cloud in clouds])
    weights = plain.model.body.conv.weights.detach().view(3, 3, 3, 5, 2)

    position = (batch.points.double() + 1) * 16
    cells = batch.batch_id[:, 0].long(), *position.long().T
    rows = torch.cat([position.frac() - 0.5, batch.features, torch.ones(batch.npt, 1)], 1)
    sums = torch.zeros(3, 32, 32, 32, 6).double().index_put_(cells, rows, accumulate=True)
    means = (sums[..., :5] / sums[..., 5:].clamp(min=1)).movedim(4, 1)
    dense = torch.nn.functional.conv3d(means, weights.double().permute(4, 3, 0, 1, 2), padding=1)

    layouts = {
        task_of("AtPoints"): weights,
        task_of("OnNodes", "octree.nempty=false", "model.args.nempty=false"): weights,
        task_of("spconv_layer"): weights.permute(4, 0, 1, 2, 3),
        task_of("minkowski_layer"): weights.permute(2, 1, 0, 3, 4),
    }
    for task, values in ({plain: weights} | layouts).items():
        (parameter,) = task.model.parameters()
        parameter.data = values.reshape(parameter.shape).clone()
        assert_close(task(batch), dense.movedim(1, 4)[cells], ("layers", torch.float32))


@pytest.mark.parametrize("name", ["Classifier", "minkowski_classifier"])
def test_a_classifier_of_the_user(objects, name):
    task = train(configure(objects, "run", f"model.name=nets.py:{name}", "optimizer.lr=0.03"))
    network = getattr(sys.modules["nets"], name)
    report = predict("run/last.ckpt", objects / "pole/val", "out", network=network, device="cpu")
    assert task.last_scores["accuracy"] == report.scores["accuracy"] == 100


def test_a_checkpoint_imports_only_what_the_user_names(scenes, folder):
    task = train(configure(scenes, "run", f"model.name={folder}/nets.py:OnNodes", *ONE_STEP))
    assert str(folder) not in str(torch.load("run/last.ckpt")["ocnn"])
    shutil.move("nets.py", "moved.py")
    Path("nets.py").write_text("open('imported', 'w').close()")
    del sys.modules["nets"]
    for given in None, "moved.py:AtPoints", "OnNodes":
        with pytest.raises(ValueError, match=r"imports no code.*--network \S+nets.py:OnNodes"):
            load_task("run", network=given)
    train(configure(scenes, "next", "model.name=moved:OnNodes", "train.init=run", *ONE_STEP))
    assert evaluate("run", device="cpu", network="moved.py:OnNodes").scores == task.last_scores
    assert not Path("imported").exists()


def test_fine_tuning_says_what_stands_in_another_order(scenes, capsys):
    own = "model.name=nets:OnNodes", *ONE_STEP
    train(configure(scenes, "run", *own, "data.height_windows=[4, 8]"))
    train(configure(scenes, "same", *own, "data.height_windows=[4, 8]", "train.init=run"))
    assert "by position" not in capsys.readouterr().out
    swapped = "data.height_windows=[8, 4]", "data.classes={roof: [6, 7], ground: 2}"
    train(configure(scenes, "swapped", *own, *swapped, "train.init=run"))
    printed = capsys.readouterr().out
    assert "The classes were ground, roof, and are roof, ground" in printed
    assert "The inputs were" in printed


def test_a_network_whose_code_has_changed_is_refused(scenes, checkpoint):
    train(configure(scenes, "run", "model.name=nets:OnNodes", *ONE_STEP))
    Path("moved.py").write_text("from nets import fixed_classes as OnNodes")
    with pytest.raises(ValueError, match=r"do not fit the network.*conv\.weights"):
        load_task("run", network="moved:OnNodes")
    with pytest.raises(ValueError, match="holds a network of ocnn's"):
        load_task(checkpoint, network="nets:OnNodes")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("nets.py", "takes package.module:Name or file.py:Name"),
        ("other.py:Net", "there is no file"),
        ("other:Net", "cannot be imported.*No module named 'other'"),
        ("broken.py:Net", r"ZeroDivisionError.*broken.py, line 2: width = 1 / 0"),
        ("json.py:Net", "another module is named json"),
        ("nets.py:Missing", "nets.py has no Missing"),
        ("nets.py:SpconvUNet model.args.depth=3", "cannot be made.*'depth'"),
        ("operator.add", "gives no torch.nn.Module"),
        ("nets.py:Backbone", "needs 3 arguments, and would get one sparse tensor of spconv"),
        ("nets.py:SpconvUNet octree.nempty=false", "Set octree.nempty=true"),
        ("nets.py:without_decoder", "returns other voxels"),
        ("nets.py:coarse_minkowski", "returns other voxels"),
        ("nets.py:fixed_classes", r"returns the shape \(\d+, 20\).*here \(\d+, 2\)"),
        ("nets.py:fixed_inputs", "fails on a cloud with 5 input channels.*nets.py, line"),
        ("nets.py:WithExtras", "returns a dict"),
        ("unet model.args.width=3", "model.args is for a network of your own"),
    ],
)
def test_a_fault_is_named_before_any_file_is_read(scenes, settings, message):
    Path("broken.py").write_text("import torch\nwidth = 1 / 0")
    Path("json.py").touch()
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        train(configure(scenes, "run", "data.root=nowhere", *f"model.name={settings}".split()))
    assert not Path("run").exists()


def test_arguments_have_the_types_that_they_are_written_in(scenes):
    text = "{n: 3, eps: 1e-3, on: true, no: null, a: [1, [2.5, x]], d: {k: '7'}, t: '${no}', w: no}"
    want = {"n": 3, "eps": 1e-3, "on": True, "no": None, "a": [1, [2.5, "x"]], "d": {"k": "7"}}
    want |= {"t": "${no}", "w": "no"}
    train(configure(scenes, "run", "model.name=nets:OnNodes", f"model.args={text}", *ONE_STEP))
    assert repr(load_task("run", network="nets:OnNodes").model.body.others) == repr(want)
    assert repr(load_config("run/config.yaml").model.args) == repr(want)


def test_a_subclass_with_its_own_forward_is_served_by_every_command(scenes, capsys):
    pytest.importorskip("onnxscript")
    Path("tasks.py").write_text(
        "from ocnn.train import Segmentation\n"
        "class Reversed(Segmentation):\n"
        "    def forward(self, batch):\n"
        "        return -super().forward(batch)\n"
    )
    source, own = str(scenes / "val/2.laz"), ["--task-type", "tasks.py:Reversed"]
    main(["train", *arguments(scenes, "run", "model.name=nets.py:OnNodes"), *own])
    commands = ["predict", "run", source, "-o", "out"], ["export", "run", "-o", "model.onnx"]
    for command in *commands, ["evaluate", "run"]:
        with pytest.raises(SystemExit, match=r"--task-type FILE\.py:Reversed"):
            main(command)
        main([*command, *own, "--network", "nets.py:OnNodes"])
    cloud = load_task("run", "cpu", own[1], "nets.py:OnNodes").read_points(source)
    is_roof = scene(2)[1] == ROOF
    assert np.mean((ocnn.io.read_fields("out/2.laz")["classification"] == ROOF) == is_roof) > 0.9
    assert np.mean((onnx_labels("model.onnx", cloud).argmax(1) == 1) == is_roof) > 0.9
    with pytest.raises(ValueError, match=r"must be a subclass of ocnn\.train\.Task"):
        load_task("run", task_type="nets.py:OnNodes")


@pytest.mark.filterwarnings("error:.*runs eagerly")
@pytest.mark.parametrize("name", ["OnNodes", "SpconvUNet", "MinkowskiUNet"])
def test_graphs_change_nothing_of_a_run(scenes, name, monkeypatch, caplog):
    if not ON_GPU:
        simulation.switch_on(monkeypatch.setattr)
    caplog.set_level("INFO", "ocnn.graphs")
    settings = f"model.name=nets.py:{name}", "model.head=point", f"train.device={DEVICE.type}"
    settings += "train.precision=float32", "optimizer.name=sgd", "train.samples_per_epoch=4"
    eager, graphed = (
        train(configure(scenes, f"run{flag}", *settings, f"train.cuda_graphs={flag}"))
        for flag in (False, True)
    )
    assert "Capturing" in caplog.text
    states = [list(task.model.state_dict().values()) for task in (graphed, eager)]
    assert_each_close(*states, ("switching", torch.float32))
