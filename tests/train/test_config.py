import re
from dataclasses import dataclass, field

import numpy as np
import pytest

from ocnn.train import Config, Segmentation, load_config
from ocnn.train._config import TrainConfig
from ocnn.train._config.file import config_to_yaml
from tests.train.support import REPOSITORY, SEGMENTATION


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=SEGMENTATION, encoding="utf-8"):
        (tmp_path / "site.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "site.yaml", overrides)

    return load


@pytest.mark.parametrize("name", ["ign_lidar_hd", "geo5017_urban_objects"])
def test_shipped_configs_load_and_leave_the_data_root_open(name):
    config = load_config(REPOSITORY / "projects" / "configs" / f"{name}.yaml")
    assert config.data.root == ""
    assert config.output.endswith(name)


def test_overrides_are_converted_to_the_type_of_their_key(load):
    config = load("optimizer.lr=1e-4", "octree.nempty=false", "data.val=[a, b]", "tiles.crop=null")
    assert config.optimizer.lr == 1e-4
    assert config.octree.nempty is False
    assert config.data.val == ["a", "b"]
    assert config.tiles.crop is None


def test_names_that_yaml_would_take_for_other_things_stay_text(load):
    config = load(
        "data.classes={no: 1, 007: [2, 3], null: 4, 1.0: 5}",
        "data.train=[00, 08]",
        r"data.root=scans #2: ${east}\${x",
    )
    assert config.data.classes == {"no": [1], "007": [2, 3], "null": [4], "1.0": [5]}
    assert config.data.train == ["00", "08"]
    assert config.data.root == r"scans #2: ${east}\${x"


def test_a_key_may_be_left_empty(load):
    config = load("data.val=", text="augment:\n  flip:\ndata:\n  fields:\nmodel:\n")
    assert (config.augment.flip, config.data.fields, config.data.val) == ("", [], [])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(load, encoding):
    assert load(text=SEGMENTATION.replace("\n", "\r\n"), encoding=encoding) == load()


def test_the_config_written_for_a_run_reads_back_equal(load):
    config = load("data.classes={no: 1, 'forêt: \"a\"': 2, 'null': 3}", "augment.elastic=[[.1, 2]]")
    assert load(text=config_to_yaml(config)) == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=3", "Unknown key 'train.epoch'. Did you mean 'train.epochs'?"),
        ("trian.epochs=3", "Did you mean 'train'?"),
        ("lr=0.1", "Did you mean 'optimizer.lr'?"),
        ("train.epochs", "key=value"),
        ("train.epochs=many", "train.epochs: Value 'many'"),
        ("train.epochs=[1, 2]", "train.epochs takes plain values"),
        ("train.epochs=0", "train.epochs must be more than 0"),
        ("train=3", "train takes `name: value` entries"),
        ("optimizer.lr=nan", "optimizer.lr must be more than 0"),
        ("optimizer.name=adam", "Did you mean 'adamw'?"),
        ("optimizer.schedule=step", "needs optimizer.milestones"),
        ("version=2", "this ocnn reads version 1"),
        ("octree.depth=17", "octree.depth must lie between"),
        ("octree.features=LQF", "takes letters of"),
        ("octree.features=L", "only through the letter F"),
        ("octree.voxel_size=null", "need octree.voxel_size"),
        ("tiles.size=30", "is 36 wide, but the octree spans only 32"),
        ("augment.rotate=180", "three angles"),
        ("augment.color_noise=0.1", "need red, green and blue"),
        ("data.ignore=[7]", "Label 7 is listed twice"),
        ("data.val=[a", "not valid YAML"),
    ],
)
def test_a_bad_setting_is_named(load, override, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load(override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a config"),
        ("task: a\ntask: b\n", "a key is repeated.*line 2"),
        ("train:\n\tepochs: 1\n", "not valid YAML.*line 2.*tabs"),
        ("task: forêt\n", "is not UTF-8"),
    ],
)
def test_a_bad_file_is_named(load, text, message):
    with pytest.raises(ValueError, match=f"site.yaml.*{message}"):
        load(text=text, encoding="cp1252")


def test_numbers_in_nested_lists_are_numbers(load):
    config = load("data.classes={ground: 2}", "augment.elastic=[[0.1, 4]]")
    assert (config.data.classes, config.augment.elastic) == ({"ground": [2]}, [[0.1, 4.0]])
    assert type(config.task) is type(config.data.fields[0]) is str


@dataclass
class Sweep:
    beams: list[int] = field(default_factory=list)
    noisy: bool = False
    name: str = "front"


@dataclass
class SweepConfig(Config):
    sweep: Sweep = field(default_factory=Sweep)
    train: TrainConfig = field(default_factory=lambda: TrainConfig(epochs=7))


def test_a_schema_of_a_task_has_its_own_keys_and_defaults(tmp_path):
    path = tmp_path / "site.yaml"
    path.write_text("sweep: {beams: 64, noisy: yes, name: 007}\ntrain: {seed: 3}\n")
    config = load_config(path, schema=SweepConfig)
    assert (config.sweep, config.train) == (Sweep([64], True, "007"), TrainConfig(7, seed=3))
    with pytest.raises(ValueError, match=r"Did you mean 'sweep\.beams'"):
        load_config(path, ["sweep.beam=1"], SweepConfig)
    with pytest.raises(ValueError, match=r"sweep\.beams: Value 'all'.*integer"):
        load_config(path, ["sweep.beams=[1, all]"], SweepConfig)


def test_a_config_that_was_edited_in_python_is_checked_again(load, tmp_path):
    config = load()
    config.data.root, config.train.seed = tmp_path, np.int64(3)
    assert Segmentation(config).config.train.seed == 3
    config.data.height_windows = [4, -1]
    with pytest.raises(ValueError, match=r"data\.height_windows must be more than 0, not -1"):
        Segmentation(config)
