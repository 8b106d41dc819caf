"""`import hpc`, for processes that have this folder on their path. It holds nothing else."""

import sys

from warploom.integrations import hpc as _adapter
from warploom.integrations.hpc import *  # noqa: F403

__all__, __getattr__ = _adapter.__all__, _adapter.__getattr__

# HPC-Ops' own modules, as in `from hpc.sampler import SoftmaxPolicy`.
for _name in ("act", "attention", "fuse_moe", "gemm", "group_gemm", "normalization", "rope", "sampler", "stem"):
    sys.modules[f"{__name__}.{_name}"] = _adapter
    globals().setdefault(_name, _adapter)  # `hpc.fuse_moe` stays the call.
