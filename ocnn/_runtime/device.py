"""The properties of a GPU that decide how kernels are compiled and sized for it."""

import functools
from typing import Any, NamedTuple

import torch

from ocnn._runtime.settings import flag


class Gpu(NamedTuple):
    name: str
    vendor: str
    architecture: str
    shared_memory: int  # bytes that one program may use
    multiprocessors: int
    warp_size: int = 32

    @property
    def has_tf32(self) -> bool:
        return self.vendor != "amd" or self.architecture == "gfx942"


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if flag("TRITON_INTERPRET"):
        return Gpu("interpreter", "interpreter", "interpreter", 1 << 20, 32)
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        vendor, architecture = "amd", card.gcnArchName.split(":")[0]
        shared_memory = card.shared_memory_per_block
    else:
        vendor, architecture = "nvidia", f"sm_{card.major}{card.minor}"
        shared_memory = card.shared_memory_per_block_optin
    return Gpu(
        card.name, vendor, architecture, shared_memory, card.multi_processor_count, card.warp_size
    )
