"""Sets up the cases of one library, and measures them."""

import functools
import gc
import itertools
import logging
import random
from typing import Any
from unittest import mock

import torch
from torch.nn.functional import cross_entropy

from benchmarks import libraries, start, timing
from benchmarks.cases import OURS, Case
from benchmarks.scenes import Batch, batch_of
from benchmarks.task import Task

Figures = dict[str, Any]

CLOUDS_IN_TURN = 8
"""Steps go through so many parts of their scene, which have 95 to 100 % of its points."""

# On this share of a scene the GPU keeps up with the host, so that no wait for it counts.
_HOST_BOUND_SHARE = 0.02


class Step:
    """From a batch of points to updated weights, or for inference to logits."""

    def __init__(self, case: Case, network: torch.nn.Module, device: str) -> None:
        self.case, self.device, self.dtype = case, device, libraries.DTYPES[case.precision]
        self.network = network.to(device)
        if case.kind == "infer":
            self.network.to(self.dtype).eval()
        self.optimizer = torch.optim.SGD(network.parameters(), lr=1e-3, momentum=0.9)

    def __call__(self, batch: Batch) -> torch.Tensor:
        if self.case.kind == "infer":
            with torch.no_grad():
                return self.network(batch, self.dtype)
        self.optimizer.zero_grad()
        with torch.autocast(self.device, torch.float16, enabled=self.dtype == torch.float16):
            logits = self.network(batch, self.dtype)
            # A classifier has a row for each cloud, and random labels serve it as well.
            if len(labels := batch.labels[: len(logits)]) < len(logits):
                labels = labels.repeat(8)[: len(logits)]  # A backbone makes voxels.
            # The built-in mean runs in one thread block, and takes 2 ms for a million points.
            loss = cross_entropy(logits, labels, reduction="none").mean()
        loss.backward()
        self.optimizer.step()
        return loss.detach()


class Bench:
    def __init__(self, task: Task) -> None:
        # ocnn and spconv have switches of their own; this one is for the linear layers.
        torch.backends.cuda.matmul.allow_tf32 = True
        self.task, self.device, self.ours = task, task.device, task.library == OURS
        self.library, self.version = libraries.load(task.library)

    def batch(self, case: Case) -> Batch:
        return batch_of(case.scene, self.task.scans, self.device, self.task.quick)

    def step(self, case: Case) -> Step:
        torch.manual_seed(0)
        widths = libraries.OTHER_UNET if case.kind == "cold-other" else libraries.UNET
        widths = libraries.TINY_UNET if self.task.quick else widths
        return Step(case, self.library.network(case, self.batch(case), widths), self.device)

    def call(self, case: Case) -> timing.Call:
        """The work that is timed, set up anew."""
        batch = self.batch(case)
        if case.is_layer:
            return self.library.layer(case, batch)
        if case.kind == "plans":
            return lambda: [build() for build in self._plan_builders(case).values()]
        if case.kind == "octree":
            from benchmarks.libraries.octrees import octree_with_tables

            return functools.partial(octree_with_tables, batch, self.ours)
        return self._on_changing_clouds(self.step(case), batch)

    def _on_changing_clouds(self, step: Step, batch: Batch) -> timing.Call:
        shares = (1 - 0.05 * i / (CLOUDS_IN_TURN - 1) for i in range(CLOUDS_IN_TURN))
        parts = itertools.cycle([batch.part(share) for share in shares])
        return lambda: step(next(parts))

    def measure(self, case: Case) -> Figures:
        if case.is_layer:
            return self._measure_layer(case)
        if case.kind == "plans":
            builders = self._plan_builders(case)
            return {name: timing.device_ms(build, self.device) for name, build in builders.items()}
        if case.suite == "start":
            return self._measure_start(case)
        return self._measure_sizes(case) if case.suite == "sizes" else self._measure_step(case)

    def _measure_layer(self, case: Case) -> Figures:
        batch, figures = self.batch(case), Figures()
        if case.suite == "scaling":
            figures |= timing.memory(lambda: self.call(case)(), self.device)
        layer = self.library.layer(case, batch)
        if self.ours:
            from benchmarks.libraries.octrees import check_layer

            figures["error"], pairs = check_layer(case, layer)
            # Each of the three products touches the input, the output and the weights once.
            figures["flops"] = (
                3 * 2 * pairs * case.c_out * (1 if case.kind == "depthwise" else case.c_in)
            )
            figures["bytes"] = 3 * (layer.x.nbytes + layer.grad_y.nbytes + layer.weights.nbytes)
        return figures | {"rows": len(layer.x), "ms": timing.device_ms(layer, self.device)}

    def _plan_builders(self, case: Case) -> dict[str, timing.Call]:
        from benchmarks.libraries.octrees import build_octree
        from ocnn._designs import pair_plan
        from ocnn._kernels import tile_plan
        from ocnn.nn import OctreeConv

        octree = build_octree(self.batch(case))
        layer = OctreeConv(1, 1, nempty=True)
        rows: Any = layer._map(octree, octree.depth - case.level, pad_parents=False).built()
        return {
            "tiles_ms": lambda: tile_plan(rows.table, rows.spec),
            "pairs_ms": lambda: pair_plan(rows.table, rows.spec),
        }

    def _measure_step(self, case: Case) -> Figures:
        batch = self.batch(case)
        figures: Figures = {"points": len(batch.points)}
        if case.kind == "octree":
            call = self.call(case)
            figures |= timing.memory(call, self.device)
        else:

            def two_steps() -> Step:
                """Memory is read over the second too, in which the optimiser has its state."""
                step = self.step(case)
                for _ in range(2):
                    if not step(batch).isfinite().all() and self.ours:
                        raise ArithmeticError("the step's result is not finite")
                return step

            figures |= timing.memory(two_steps, self.device)
            step = self.step(case)
            figures["parameters"] = sum(p.numel() for p in step.network.parameters())
            call = self._on_changing_clouds(step, batch)
        repeats = 1 if self.task.quick else 2 * CLOUDS_IN_TURN if self.device == "cuda" else 3
        figures["ms"] = timing.wall_ms(call, self.device, repeats)
        if case.suite == "voxels" and self.ours and not self.task.quick:
            small = self._on_changing_clouds(self.step(case), batch.part(_HOST_BOUND_SHARE))
            figures["host_ms"] = timing.host_ms(small, self.device, repeats)
        return figures

    def _fourfold_shares(self, count: int) -> list[float]:
        count = 3 if self.task.quick else count
        shares = [4 ** -(i / (count - 1)) for i in range(count)]
        random.Random(0).shuffle(shares)
        return shares

    def _measure_sizes(self, case: Case) -> Figures:
        gc.collect()
        torch.cuda.empty_cache()
        step, batch = self.step(case), self.batch(case)
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()

        def all_steps() -> None:
            for share in self._fourfold_shares(300):
                step(batch.part(share))

        with mock.patch.object(logging.getLogger("ocnn.graphs"), "info") as captures:
            seconds = timing.seconds(all_steps, self.device)
        reserved = torch.cuda.max_memory_reserved() / 1e6
        return {"seconds": seconds, "captures": captures.call_count, "reserved_mb": reserved}

    def _measure_start(self, case: Case) -> Figures:
        if case.is_job:
            return start.measure_job(str(self.task.tiles), self.task.quick)
        return start.measure_steps(self.call(case), self.device)
