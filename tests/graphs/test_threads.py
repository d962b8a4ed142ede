"""Graphed models beside other threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.graphs.conftest import DEVICE
from tests.graphs.support import VALUES, Around, assert_same_steps, scene, twins
from tests.tolerances import assert_close

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")
SIZES = 20, 20, 200, 200, 900, 20


@pytest.mark.parametrize("share", [False, True], ids=["a model each", "one model"])
def test_threads_serve_and_capture_at_once(share, replayed):
    pairs = [twins(Around().eval()) for _ in range(3)]
    scenes, start = list(map(scene, SIZES)), threading.Barrier(3)

    @torch.no_grad()
    def serve(pair):
        start.wait()
        for inputs in scenes * 2:
            assert_close(pair[0](*inputs), pair[1](*inputs), VALUES)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, pairs[:1] * 3 if share else pairs))
    assert replayed


def test_a_thread_that_draws_during_captures_gets_its_own_numbers(captures):
    def draws(count):
        return [torch.rand(1, device=DEVICE).item() for _ in range(count)]

    def load():
        while not finished.wait(0.0005):
            drawn.extend(draws(1))

    model, scenes = twins(Around())[0], list(map(scene, SIZES))
    drawn, finished = [], threading.Event()
    torch.manual_seed(0)
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load)
        try:
            for inputs in scenes:
                model(*inputs).sum().backward()
        finally:
            finished.set()
        loading.result()
    torch.manual_seed(0)
    assert captures() > 1 and drawn and drawn == draws(len(drawn))


def test_a_model_may_hand_its_features_to_a_thread():
    def centre_elsewhere(_, x, octree):
        with ThreadPoolExecutor(1) as pool:
            return x * pool.submit(torch.mean, x.sin(), 0).result()

    assert_same_steps(*twins(Around(centre_elsewhere)), map(scene, SIZES[:4]), replayed=None)
