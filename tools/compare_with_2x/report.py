"""Sets our signatures and results against the peer's, and prints the table."""

import math
import pickle
from multiprocessing.connection import Connection

from torch import Tensor

from tools.compare_with_2x.cases import Case, all_cases
from tools.compare_with_2x.observe import observe
from tools.compare_with_2x.signatures import Signature, accepts_every_call, signature_at

# Steps inside the convolutions of 2.3.3, which this library computes in another way.
_DROPPED_METHODS = {
    "backward_gemm", "block_gemm", "check_and_init", "check_method", "explicit_gemm",
    "forward_gemm", "implicit_gemm", "setup", "weight_gemm",
}  # fmt: skip
# It tells the meanings of two older versions apart by which arguments are left out.
_OTHER_DEFAULTS = {"ocnn.octree:Points.normalize"}
# Equal draws, whose float64 bound may have been rounded another way. In float32 this means equal.
_SEEDED_TOLERANCE = 1e-15


def compare_signatures(theirs: dict[str, Signature]) -> int:
    """Prints the names whose parameters differ, and returns the number of mismatches."""
    identical = dropped = mismatches = 0
    for path, expected in theirs.items():
        try:
            ours = signature_at(path)
        except (ImportError, AttributeError):
            if path.rpartition(".")[2] in _DROPPED_METHODS:
                dropped += 1
                continue
            fits, verdict = False, "MISSING"
        else:
            if ours == expected:
                identical += 1
                continue
            if path in _OTHER_DEFAULTS and expected is not None:
                expected = [(name, kind, None) for name, kind, _ in expected]
            fits = accepts_every_call(ours, expected)
            verdict = "compatible" if fits else f"MISMATCH: {ours}, expected {expected}"
        mismatches += not fits
        print(f"{path:<60} {verdict}")
    print(
        f"{len(theirs)} public names: {identical} identical, {dropped} convolution internals "
        f"dropped, {mismatches} mismatched\n"
    )
    return mismatches


def compare_cases(peer: Connection, filters: list[str]) -> int:
    """Prints a row for each case whose title has one of `filters`, and counts the mismatches."""
    cases = [c for c in all_cases() if not filters or any(part in c.title for part in filters)]
    if not cases:
        raise SystemExit(f"No case has any of {filters} in its name.")
    width = max(len(case.title) for case in cases)
    print(f"{'relative error':<{width}}  entries  seeded   outputs  gradients")
    mismatches = 0
    for case in cases:
        agrees, cells = _compare_case(case, peer)
        mismatches += not agrees
        print(f"{case.title:<{width}}  {cells}{'' if agrees else '  MISMATCH'}", flush=True)
    print(f"{len(cases)} cases, {mismatches} mismatched")
    return mismatches


def _compare_case(case: Case, peer: Connection) -> tuple[bool, str]:
    peer.send(case.title)
    theirs = pickle.loads(peer.recv_bytes())
    if isinstance(theirs, str):
        return False, f"2.3.3 raised {theirs}"
    try:
        ours = observe(case, theirs["state"])
        seeded, outputs, gradients = (
            _worst_error(ours[part], theirs[part], floor)
            for part, floor in (("initial", 0), ("outputs", 0), ("gradients", 1e-4))
        )
    except Exception as error:
        return False, f"{type(error).__name__}: {error}"
    agrees = seeded <= _SEEDED_TOLERANCE and max(outputs, gradients) <= case.tolerance
    return agrees, f"{len(ours['initial']):7}  {seeded:.1e}  {outputs:.1e}  {gradients:.1e}"


def _worst_error(ours: dict[str, Tensor], theirs: dict[str, Tensor], floor: float) -> float:
    """The largest relative error of any tensor. Names, their order, shapes and dtypes must agree.

    A tensor is measured against at least `floor` times the largest: some gradients are zero in
    theory, and in practice nothing but rounding.
    """
    if list(ours) != list(theirs):
        raise ValueError(f"the names differ: {sorted(set(ours) ^ set(theirs)) or 'in their order'}")
    norms = {name: value.double().norm().item() for name, value in theirs.items()}
    least = floor * max(norms.values(), default=0)
    worst = 0.0
    for name, want in theirs.items():
        got = ours[name]
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise ValueError(f"{name} is {got.dtype} {got.shape}, not {want.dtype} {want.shape}")
        error = (got.double() - want.double()).norm().item() / (max(norms[name], least) or 1)
        worst = max(worst, math.inf if math.isnan(error) else error)
    return worst
