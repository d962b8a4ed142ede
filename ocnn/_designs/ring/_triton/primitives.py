"""What Gluon lacks, or names differently from one version of Triton to the next."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from ocnn._runtime import private


def _first_of(owner: Any, newer: str, older: str) -> Any:
    return getattr(owner, newer, None) or getattr(owner, older)


copy_rows = _first_of(async_copy, "async_load", "async_copy_global_to_shared")
copy_block = _first_of(tma, "async_load", "async_copy_global_to_shared")
reinterpret = _first_of(gl.shared_memory_descriptor, "reinterpret", private.OLD_REINTERPRET)


@gluon.jit
def count_bits(mask: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [mask], gl.int32, True, 1)


@gluon.jit
def swap_lanes(values: gl.tensor, BIT: gl.constexpr) -> gl.tensor:
    """Exchanges float32 values between the threads of a warp whose numbers differ in this bit."""
    return gl.inline_asm_elementwise(
        "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;",
        "=f,f,r",
        [values, gl.to_tensor(BIT)],
        gl.float32,
        False,
        1,
    )


@gluon.constexpr_function
def _on_pairs(template: str, dtype: gl.dtype) -> str:
    return template.replace("PAIR", "f16x2" if dtype == gl.float16 else "bf16x2")


# The next three take 16-bit values in pairs, which the compiler would handle one at a time.
@gluon.jit
def rounded(values: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    if DTYPE.primitive_bitwidth == 16:
        code: gl.constexpr = _on_pairs("cvt.rn.PAIR.f32 $0, $2, $1;", DTYPE)
        values = gl.inline_asm_elementwise(code, "=r,f,f", [values], DTYPE.value, True, 2)
    return values


@gluon.jit
def added(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    if a.dtype.primitive_bitwidth == 16:
        code: gl.constexpr = _on_pairs("add.rn.PAIR $0, $1, $2;", a.dtype)
        return gl.inline_asm_elementwise(code, "=r,r,r", [a, b], a.dtype, True, 2)
    else:
        return a + b


@gluon.jit
def gated(values: gl.tensor, gate: gl.tensor) -> gl.tensor:
    """Zero where the gate is at most zero. A gate that is NaN is open."""
    if values.dtype.primitive_bitwidth == 16:
        code: gl.constexpr = _on_pairs(
            "{ .reg .b32 m; mov.b32 m, 0; set.gtu.u32.PAIR m, $2, m; and.b32 $0, $1, m; }",
            values.dtype,
        )
        return gl.inline_asm_elementwise(code, "=r,r,r", [values, gate], values.dtype, True, 2)
    else:
        return gl.where(gate <= 0, 0.0, values)


@gluon.jit
def next_stage(at: gl.tensor, barriers: gl.tensor) -> tuple[gl.tensor, ...]:
    """A place in the ring is a stage and the parity of the lap, which its barriers count too."""
    stage, phase = at
    wraps = stage == barriers.shape[0] - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)
