"""Where a rank stands in its job, and the settings that the environment gives."""

import os
from typing import NamedTuple

import torch

from warploom.runtime.errors import DeviceError, InputError

COLLECTIVES = ("nccl", "fused", "gloo")


class Settings(NamedTuple):
    timeout: float  # Seconds that a rank waits for the others.
    collectives: str  # On GPUs.

    @classmethod
    def from_environment(cls) -> "Settings":
        timeout = os.environ.get("WARPLOOM_RANK_TIMEOUT", "300")
        if not (timeout.isdecimal() and 1 <= int(timeout) <= 10**6):
            raise InputError(f"WARPLOOM_RANK_TIMEOUT: expected whole seconds from 1 to 1000000, got {timeout!r}")
        if (collectives := os.environ.get("WARPLOOM_COLLECTIVES", "nccl")) not in COLLECTIVES:
            raise InputError(f"WARPLOOM_COLLECTIVES: expected {' or '.join(COLLECTIVES)}, got {collectives!r}")
        return cls(int(timeout), collectives)


class Place(NamedTuple):
    rank: int
    ranks: int
    local_rank: int  # Among those on its host.
    local_ranks: int

    @classmethod
    def from_torchrun(cls, ranks: int) -> "Place | None":
        """None unless torchrun started this process, and the model is to be shared."""
        if ranks == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
            return None
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        place = cls(*(int(os.environ[name]) for name in names))
        if place.ranks != ranks:
            raise InputError(
                f"tensor_parallel: expected the {place.ranks} ranks that torchrun started, "
                f"got {ranks}"
            )
        return place

    @classmethod
    def is_follower(cls, ranks: int) -> bool:
        """Whether torchrun started this process as a rank other than 0."""
        return (place := cls.from_torchrun(ranks)) is not None and place.rank > 0

    def device(self, first: torch.device, settings: Settings) -> tuple[torch.device, int]:
        """This rank's device, and how many ranks at most share its memory."""
        if first.type == "cpu":
            return first, self.local_ranks
        count = torch.cuda.device_count() - first.index
        if count < self.local_ranks and settings.collectives != "gloo":
            raise DeviceError(
                f"tensor_parallel: {self.local_ranks} ranks need a GPU each from {first} on, "
                f"and this host has {count}"
            )
        index = first.index + self.local_rank % count
        return torch.device("cuda", index), -(-self.local_ranks // count)
