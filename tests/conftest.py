import dataclasses
import gc
import os
import tempfile

import hypothesis
import pytest
import torch

# Set before ocnn is imported, and inherited by subprocesses: no test may touch the user's cache.
_scratch = tempfile.TemporaryDirectory()
os.environ["OCNN_AUTOTUNE_CACHE_PATH"] = f"{_scratch.name}/autotune.json"
os.environ.setdefault("OCNN_AUTOTUNE", "off")
# Otherwise most tests would end before the kernels that they are meant for were compiled.
os.environ.setdefault("OCNN_QUICK_START", "0")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker is left with them while the others idle."""
    items.sort(key=lambda item: item.path.name != "test_interpreter.py")


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks through all that was imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("triton") and not (torch.cuda.is_available() or INTERPRETED):
        pytest.skip("needs a GPU; test_interpreter.py runs it in Triton's interpreter")


@pytest.fixture(autouse=True, scope="session")
def boolean_masks():
    """Triton 3.9's interpreter makes `mask & (scalar != 0)` int32, and then refuses it."""
    if not INTERPRETED:
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, tl

    def splat(builder, shape, scalar, splat=InterpreterBuilder.create_splat):
        is_comparison = scalar.data.dtype == bool
        return splat(
            builder, shape, TensorHandle(scalar.data, tl.int1) if is_comparison else scalar
        )

    InterpreterBuilder.create_splat = splat


@pytest.fixture(autouse=True, scope="session")
def quicker_interpreter():
    """Spares the interpreter two kinds of idle work, which take over half of its time."""
    if not INTERPRETED:
        return
    from triton.runtime import interpreter

    # It computes an overflow test for each sum and product, and reads that only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches all of `tl` again at each call of one kernel function by another.
    patched, patch, restore = set(), interpreter._patch_lang, interpreter._LangPatchScope.restore

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def end_launch(scope):
        patched.clear()
        restore(scope)

    interpreter._patch_lang, interpreter._LangPatchScope.restore = patch_once, end_launch


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def triton_device():
    """Where the kernels run, for tests marked `triton`."""
    return torch.device("cpu") if INTERPRETED else torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def true_float32(monkeypatch):
    """Tests that want TF32 ask for it through `precision`."""
    monkeypatch.setattr("ocnn.nn.kernels.config.allow_tf32", False)


@pytest.fixture(params=[torch.float32, "tf32", torch.float16, torch.bfloat16], ids=str)
def precision(request, monkeypatch, true_float32):
    """A key of the table of tolerances."""
    if INTERPRETED and request.param == torch.bfloat16:
        pytest.skip("Triton's interpreter multiplies bfloat16 wrongly")
    monkeypatch.setattr("ocnn.nn.kernels.config.allow_tf32", request.param == "tf32")
    return request.param
