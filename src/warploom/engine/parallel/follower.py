"""A rank other than 0: `python -m warploom.engine.parallel.follower FOLDER RANK PARENT`."""

import contextlib
import os
import pickle
import shutil
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

from warploom.engine.parallel.link import Link
from warploom.engine.parallel.place import Place
from warploom.engine.parallel.rank import RankArgs, RankRunner, join
from warploom.models.checkpoints import open_checkpoint
from warploom.models.checkpoints.checkpoint import Checkpoint
from warploom.runtime.backends import backend
from warploom.runtime.errors import CheckpointError, RankError, WarploomError

# The status of a rank that knew why it ended: it has reported an error, or lost another rank.
GAVE_UP = 75


def follow(link: Link, order: RankArgs) -> None:
    """Runs rank 0's steps until it closes."""
    try:
        if (device := link.place.device(order.device, link.settings)[0]).type == "cuda":
            torch.cuda.set_device(device)
        model = order.model
        checkpoint = (model if isinstance(model, Checkpoint) else open_checkpoint(model, order.revision))
        _obey(link, RankRunner(link, *join(link, order, checkpoint)))
    except RankError as error:
        raise RankError(link.reported() or link.silence) from error
    except BaseException as error:
        link.report(error)
        raise


def _obey(link: Link, runner: RankRunner) -> None:
    link.meet("ready", 0, check=lambda: None)
    while (message := link.hear()) is not None:
        step, scored, forced = message
        with backend(forced) if forced else contextlib.nullcontext():
            if scored:
                with contextlib.suppress(CheckpointError):  # Rank 0 sees the same NaN.
                    runner.score(iter([step]), scored)
            else:
                runner.launch(step)


def _end_with(parent: int, folder: Path) -> None:
    """Whatever this rank is waiting for, it does not outlive rank 0."""
    while os.getppid() == parent:
        time.sleep(0.1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(GAVE_UP)


def main() -> None:
    folder, rank, parent = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    watcher = threading.Thread(target=_end_with, args=(parent, folder), daemon=True)
    watcher.start()
    order, ranks, settings, threads = pickle.loads((folder / "order").read_bytes())
    torch.set_num_threads(threads)
    link = Link(dist.FileStore(str(folder / "store")), Place(rank, ranks, rank, ranks), settings)
    try:
        follow(link, order)
    except WarploomError:
        watcher.join(0.5)  # If rank 0 was killed, nobody else removes the folder.
        os._exit(GAVE_UP)
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(GAVE_UP)
    os._exit(0)  # It holds nothing to save, and NCCL's teardown would wait for the other ranks.


if __name__ == "__main__":
    main()
