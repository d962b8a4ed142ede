"""From a job to the launcher that runs it.

A job does not wait for its kernels or for a search. Until the kernels are compiled, in the
background, another launcher stands in. Until the run can afford a search, the default config runs.
When either has come about, the tuner *revises*: each job is decided anew at its next call.
"""

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import Any

import torch

from ocnn._designs import PLAIN, Config, Designs, accepting, launcher_for, load_launchers
from ocnn._operands import Job, Problem
from ocnn._runtime import (
    Backlog,
    Gpu,
    Kernel,
    Mode,
    autotune_mode,
    current_mode,
    flag,
    gpu_of,
    is_foreign_capture,
)
from ocnn._tuner.candidates import default_config
from ocnn._tuner.choices import Choices, untimed_choices
from ocnn._tuner.results import Result, UserCache, user_cache
from ocnn._tuner.search import candidate_kernels, is_recording, search_configs

_SECONDS_BETWEEN_LOOKS = 0.05
# A longer pause between two convolutions counts as this much work, since a notebook may be idle.
_LONGEST_PAUSE = 0.25
# Compiling begins after this much work without a new layer. A whole network then makes one batch,
# and a script that ends sooner starts no process.
_WORK_BEFORE_COMPILING = 1.0
# A search gains a few per cent of a kernel's time. So searches get one slice of time after each
# stretch of work, which is short enough not to stall a step.
_WORK_BETWEEN_SEARCHES, _SEARCH_SLICE = 100.0, 0.5


class _WorkClock:
    """A clock that runs while convolutions do.

    It tells when a run has lasted long enough to repay specialised kernels, and then searches.
    """

    def __init__(self) -> None:
        self._last_look = -math.inf
        self._worked = self._last_order = self._last_slice = self._allowance = 0.0

    def look(self) -> bool:
        """Advances the clock. False if that was done a moment ago, and so nothing is new."""
        pause = monotonic() - self._last_look
        if pause < _SECONDS_BETWEEN_LOOKS:
            return False
        self._last_look = monotonic()
        self._worked += min(pause, _LONGEST_PAUSE)
        return True

    def note_order(self) -> None:
        self._last_order = self._worked

    @property
    def may_compile(self) -> bool:
        return self._worked - self._last_order >= _WORK_BEFORE_COMPILING

    def grant_slice(self) -> bool:
        """Allows more searching, if that is due. An overrun is taken from the next slices."""
        if self._worked - self._last_slice < _WORK_BETWEEN_SEARCHES:
            return False
        self._last_slice = self._worked
        self._allowance = min(self._allowance + _SEARCH_SLICE, _SEARCH_SLICE)
        return self.may_search

    @property
    def may_search(self) -> bool:
        return self._allowance > 0

    @contextlib.contextmanager
    def searching(self) -> Iterator[None]:
        start = monotonic()
        try:
            yield
        finally:
            self._allowance -= monotonic() - start


class Tuner:
    """Chooses a launcher for each problem, octave of rows and device. Every route shares it.

    Attributes:
        layers: Where callers may keep the launchers that it `keeps`. Each revision empties it.
        revision: Changes with each revision. A graph from before then may hold slower kernels.
    """

    def __init__(self, cache: UserCache) -> None:
        self._cache, self._choices = cache, Choices(cache)
        self._backlog, self._clock = Backlog(), _WorkClock()
        self._lock = threading.RLock()
        self._launchers: dict[tuple, Any] = {}
        self._stand_ins: dict[tuple, Any] = {}
        self._met: set[tuple[Problem, torch.dtype | None, Gpu]] = set()
        self._failed: set[tuple[str, Problem, torch.dtype | None, Gpu]] = set()
        self._awaits_search = self._is_unsettled = False
        self.layers: dict[tuple, Any] = {}
        self.revision = 0
        cache.on_load(self.forget)

    def launcher(self, job: Job, with_gradients: bool = False) -> Any:
        """With `with_gradients`, a job that waits also compiles its likely backward pass."""
        self.keep_up()
        key = _key(job)
        if (launcher := self._launchers.get(key)) is not None:
            return launcher
        with self._lock:
            if must_wait := _must_wait(job):
                self.settle()
            elif launcher := self._stand_ins.get(key):
                return launcher
            return self._launchers.get(key) or self._decide(job, must_wait, with_gradients)

    @property
    def is_compiling(self) -> bool:
        return bool(self._backlog)

    def keeps(self, job: Job, launcher: Any) -> bool:
        """Whether `launcher` will serve such jobs until the next revision."""
        return self._launchers.get(_key(job)) is launcher

    def keep_up(self) -> None:
        """Starts and collects background work. Callers that keep launchers call this too."""
        if not (self._is_unsettled and self._clock.look()) or current_mode() is not Mode.EAGER:
            return
        with self._lock:
            if self._backlog.collect() or (self._awaits_search and self._clock.grant_slice()):
                self._revise()
            elif self._clock.may_compile:
                self._backlog.start()

    def settle(self) -> None:
        """Compiles together all that jobs have ordered so far, and waits for it."""
        with self._lock:
            if self._backlog:
                self._backlog.finish()
                self._revise()

    def settle_for_any_rows(self) -> None:
        """`settle`, also for the configs that a new process would choose at other row counts."""
        with self._lock:
            cases = {}
            for (problem, norm_dtype, gpu), octave in itertools.product(self._met, range(32)):
                job = Job(problem, 2**octave, (), norm_dtype)
                # The plain design's choice runs wherever another design fails.
                for designs in self._designs(job, gpu), (PLAIN,):
                    cases[problem, norm_dtype, job.bucket, gpu, designs] = job
            for (problem, norm_dtype, _, gpu, designs), job in cases.items():
                tuned = Choices(self._cache).tuned(job, gpu, designs, "off")
                # Deterministic algorithms take the untimed default, whatever is tuned.
                untimed = next(untimed_choices(problem, gpu, designs))
                for config in *itertools.islice(tuned, 1), untimed:
                    kernels = launcher_for(problem, config, gpu, norm_dtype).kernels
                    self._backlog.order(self._backlog.missing(kernels, gpu), gpu)
            self.settle()

    def forget(self) -> None:
        """Makes later jobs look at the cache again."""
        with self._lock:
            self._choices.forget()
            self._revise()

    def _revise(self) -> None:
        for kept in self._launchers, self._stand_ins, self.layers:
            kept.clear()
        self._awaits_search, self._is_unsettled = False, bool(self._backlog)
        self.revision += 1

    def _decide(self, job: Job, must_wait: bool, with_gradients: bool) -> Any:
        gpu = gpu_of(job.device)
        mode = "off" if gpu.name == "interpreter" else autotune_mode()
        # Nothing may be timed while a graph is recorded. The choice made then is not kept, so that
        # a later call can still search.
        is_final = mode == "off" or not is_recording(job.device)
        is_postponed, designs = False, self._designs(job, gpu)
        self._met.add((job.problem, job.norm_dtype, gpu))
        self._cache.refresh()

        def search() -> Result | None:
            nonlocal is_postponed
            if must_wait:
                return search_configs(job, mode, designs)
            if self._clock.may_search:
                with self._clock.searching():
                    if self._has_candidates(job, gpu, designs):
                        return search_configs(job, mode, designs)
            is_postponed = self._awaits_search = self._is_unsettled = True
            return None

        configs = self._configs(job, gpu, mode if is_final else "off", search)
        alongside = self._gradient_launchers(job, gpu) if must_wait and with_gradients else []
        config, launcher, is_stand_in = self._first_to_run(job, gpu, configs, must_wait, alongside)
        if launcher is None:
            # Start again, since the design may have displaced a choice that came before it.
            self._failed.add((config.design, job.problem, job.norm_dtype, gpu))
            return self._decide(job, must_wait, with_gradients)
        if is_final:
            (self._stand_ins if is_stand_in else self._launchers)[_key(job)] = launcher
            if not (is_postponed or torch.are_deterministic_algorithms_enabled()):
                self._choices.note_running(job, gpu, designs, config)
        return launcher

    def _designs(self, job: Job, gpu: Gpu) -> Designs:
        """Those that accept the job, and have not failed at its problem."""
        designs, case = accepting(job.problem, job.rows, gpu), (job.problem, job.norm_dtype, gpu)
        return tuple(design for design in designs if (design.name, *case) not in self._failed)

    def _configs(
        self, job: Job, gpu: Gpu, mode: str, search: Callable[[], Result | None] = lambda: None
    ) -> Iterator[Config]:
        designs = self._designs(job, gpu)
        if not torch.are_deterministic_algorithms_enabled():
            yield from self._choices.tuned(job, gpu, designs, mode, search)
        yield from untimed_choices(job.problem, gpu, designs)

    def _first_to_run(
        self, job: Job, gpu: Gpu, configs: Iterator[Config], must_wait: bool, alongside: list[Any]
    ) -> tuple[Config, Any, bool]:
        """The first config that is not known to fail, its launcher, and whether that stands in.

        If a design other than the plain one fails, this ends with its config and no launcher.
        """
        for config in configs:
            launcher = launcher_for(job.problem, config, gpu, job.norm_dtype)
            missing = [] if must_wait else self._backlog.missing(launcher.kernels, gpu)
            if missing and (stand_in := self._stand_in(job, gpu, config)):
                self._order(missing, gpu)
                return config, stand_in, True
            error = load_launchers([launcher, *alongside], job.device).get(launcher)
            if error is None:
                return config, launcher, False
            if config.design != PLAIN.name:
                return config, None, False
        raise RuntimeError(
            f"Triton cannot build {job.problem} for {gpu.name}. "
            "Set OCNN_DISABLE_TRITON=1 to run on PyTorch instead."
        ) from error

    def _stand_in(self, job: Job, gpu: Gpu, wanted: Config) -> Any:
        """The plain default's launcher if that is compiled, or else the general one, or None."""
        launchers: list[Any] = [PLAIN.general_launcher(job.problem, gpu, default_config)]
        if (config := next(untimed_choices(job.problem, gpu))) != wanted:
            default = launcher_for(job.problem, config, gpu, job.norm_dtype)
            if not self._backlog.missing(default.kernels, gpu):
                launchers.insert(0, default)
        return next((one for one in launchers if not load_launchers([one], job.device)), None)

    def _has_candidates(self, job: Job, gpu: Gpu, designs: Designs) -> bool:
        """Whether the kernels of a quick search are compiled. If not, they are ordered."""
        kernels = candidate_kernels(job.problem, gpu, "quick", designs)
        if missing := self._backlog.missing(kernels, gpu):
            self._order(missing, gpu)
        return not missing

    def _order(self, kernels: Iterable[Kernel], gpu: Gpu) -> None:
        self._backlog.order(kernels, gpu)
        self._clock.note_order()
        self._is_unsettled = True

    def _gradient_launchers(self, job: Job, gpu: Gpu) -> list[Any]:
        jobs = (job._replace(problem=problem) for problem in job.problem.gradients())
        return [
            launcher_for(one.problem, next(self._configs(one, gpu, "off")), gpu) for one in jobs
        ]


def _key(job: Job) -> tuple:
    deterministic = torch.are_deterministic_algorithms_enabled()
    octave = (job.rows - 1).bit_length()  # A design accepts or declines all of it.
    return job.problem, octave, job.norm_dtype, job.args[0].get_device(), deterministic


def _must_wait(job: Job) -> bool:
    """Whether the job has to get its final launcher now."""
    if not flag("OCNN_QUICK_START") or flag("TRITON_INTERPRET") or autotune_mode() == "full":
        return True
    # The moment at which a stand-in is replaced depends on timing.
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    return is_deterministic or is_foreign_capture(job.args[0].get_device())


shared_tuner = Tuner(user_cache)
