"""Without a GPU, these tests run on the graphs of `simulation.py`."""

import logging

import pytest
import torch

from ocnn._graphs.replay import Replay
from tests.conftest import INTERPRETED
from tests.graphs import simulation

ON_GPU = torch.cuda.is_available() and not INTERPRETED
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")


@pytest.fixture(autouse=True)
def simulated_graphs(monkeypatch):
    if not ON_GPU:
        simulation.switch_on(monkeypatch.setattr)


@pytest.fixture
def captures(caplog):
    """A function that tells how many captures were begun so far."""
    caplog.set_level(logging.DEBUG, "ocnn.graphs")
    return lambda: sum(record.msg.startswith("Capturing") for record in caplog.records)


@pytest.fixture
def replayed(monkeypatch):
    """The program of each segment that has been replayed so far."""
    programs, results = [], Replay.results

    def noting(replay, deliver):
        programs.append(replay.capture.program)
        return results(replay, deliver)

    monkeypatch.setattr(Replay, "results", noting)
    return programs
