"""Without a GPU, graphs are simulated: a replay runs the captured function again on its buffers.

All but CUDA itself is then tested: padding, the checks, capacities and autograd. What a real graph
would freeze, the simulation does not, so tests of refusals assert the warning too.
"""

import logging

import pytest
import torch

from ocnn._graphs import call, forward
from ocnn._graphs.model_state import ModelState
from tests.conftest import INTERPRETED

ON_GPU = torch.cuda.is_available() and not INTERPRETED
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")


class SimulatedRecorder:
    model = None

    def __init__(self, device):
        self.device = device

    def rehearsal(self):
        return torch.random.fork_rng([])

    def record(self, *functions):
        return list(map(self._record, functions))

    def _record(self, function):
        # A real capture runs nothing, so what this one does to the model is undone.
        tensors = ModelState(self.model).tensors
        before = [tensor.clone() for tensor in tensors]
        with torch.random.fork_rng([]):
            function()
        for tensor, value in zip(tensors, before, strict=True):
            tensor.data.copy_(value)
        return torch.inference_mode(False)(function)

    def follow_last_use(self):
        pass


@pytest.fixture(autouse=True)
def simulated_graphs(monkeypatch):
    if ON_GPU:
        return
    capture = forward.Capture

    def note_model(model, *args):
        args[-1].model = model
        return capture(model, *args)

    monkeypatch.setattr(call, "has_graphs", lambda device: True)
    monkeypatch.setattr(forward, "Recorder", SimulatedRecorder)
    monkeypatch.setattr(forward, "Capture", note_model)


@pytest.fixture
def captures(caplog):
    """A function that tells how many captures were begun so far."""
    caplog.set_level(logging.INFO, "ocnn.graphs")
    return lambda: sum(record.name == "ocnn.graphs" for record in caplog.records)
