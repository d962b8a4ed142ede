"""What a release pickled or exported still loads, and computes what it did then."""

import io
import zipfile

import pytest
import torch

from tests.release.support import RELEASES, assert_same_tensors
from tools.pin_release import objects


def read(release, name):
    with zipfile.ZipFile(release / "objects.zip") as archive:
        return io.BytesIO(archive.read(name))


def every(folder):
    """Parametrises a test by each release and each object that it has in this folder."""
    cases = []
    for release in RELEASES:
        with zipfile.ZipFile(release / "objects.zip") as archive:
            files = [name for name in archive.namelist() if name.startswith(f"{folder}/")]
        for name in (file[len(folder) + 1 : -3] for file in files if file.endswith(".pt")):
            cases.append(pytest.param(release, name, id=f"{release.name}-{name}"))
    assert cases
    return pytest.mark.parametrize(("folder", "name"), cases)


def load(release, stem, **options):
    """An object, and what the release recorded about it."""
    value = torch.load(read(release, f"{stem}.pt"), **options)
    return value, torch.load(read(release, f"{stem}.expected"))


@every("geometry")
def test_a_saved_cloud_or_octree_loads_without_running_code(folder, name):
    saved, expected = load(folder, f"geometry/{name}", weights_only=True)
    assert_same_tensors(objects.observe_geometry(saved), expected["outputs"], limit=1e-6)


@every("settings")
def test_pickled_settings_equal_new_ones(folder, name):
    if folder.name == "3.0.0" and name in ("Shape", "Tuned"):
        pytest.skip("they name private modules that are gone; the tuning cache holds the results")
    saved, _ = load(folder, f"settings/{name}", weights_only=False)
    new = objects.SETTINGS[name]()
    assert type(saved) is type(new)
    for attribute in vars(new):
        assert getattr(saved, attribute) == getattr(new, attribute), attribute


@every("modules")
def test_a_pickled_module_and_its_state_dict_give_the_same_outputs(folder, name):
    saved, expected = load(folder, f"modules/{name}", weights_only=False)
    inputs = torch.load(read(folder, "inputs.pt"))[expected["inputs"]]
    new = objects.MODULES[name][0]().eval()
    new.load_state_dict(saved.state_dict())
    assert type(saved) is type(new)
    assert [key for key, _ in new.named_parameters()] == [k for k, _ in saved.named_parameters()]
    for module in (saved, new):
        assert_same_tensors(objects.call(module, inputs), expected["outputs"])

    # Unpickling skips `__init__`, so an attribute that was added since needs a default. Running on
    # the CPU would not reveal one that only the GPU code reads.
    for path, part in new.named_modules():
        missing = [key for key in vars(part) if not hasattr(saved.get_submodule(path), key)]
        assert not missing, f"the pickled {type(part).__name__} lacks {missing}"
    assert repr(saved) == repr(new)


def test_a_pickled_unet_trains_like_a_new_one(release):
    saved, expected = load(release, "modules/UNet", weights_only=False)
    inputs = torch.load(read(release, "inputs.pt"))[expected["inputs"]]
    new = objects.MODULES["UNet"][0]()
    new.load_state_dict(saved.state_dict())

    def step(model):
        model.train()(*inputs).sin().sum().backward()
        return {key: p.grad for key, p in model.named_parameters()} | dict(model.named_buffers())

    assert_same_tensors(step(saved), step(new))


@pytest.mark.filterwarnings("ignore:.*not writable")
def test_an_exported_program_gives_the_same_output_and_gradient(release):
    expected = torch.load(read(release, "unet.expected"))
    data = expected.pop("data").requires_grad_()
    output = torch.export.load(read(release, "unet.pt2")).module()(data)
    (gradient,) = torch.autograd.grad(output.square().sum(), data)
    assert_same_tensors({"output": output, "gradient": gradient}, expected)
