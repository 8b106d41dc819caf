"""Child processes that keep a log, and that end with all that they started."""

import contextlib
import os
import signal
import subprocess
import time
from multiprocessing import Pipe
from pathlib import Path

import psutil

_ROOT = Path(__file__).parents[2]
_TAIL_LINES, _LINE_WIDTH, _PATIENCE = 40, 240, 15


class Process:
    def __init__(self, command, log, environment=None, pass_fds=()):
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_ROOT)]))
        environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"} | (environment or {})
        log.parent.mkdir(parents=True, exist_ok=True)
        self._log, self._is_stopped, self.launched = log, False, time.time()
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [*map(str, command)], stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment,
                pass_fds=pass_fds, process_group=0
            )

    @property
    def pid(self):
        return self._process.pid

    def wait_for(self, is_ready, seconds):
        """`is_ready` should itself wait a moment."""
        deadline = time.monotonic() + seconds
        while not is_ready():
            if (status := self._process.poll()) is not None:
                raise RuntimeError(f"its process ended with status {status}")
            if time.monotonic() > deadline:
                self.stop()
                raise TimeoutError(f"no answer in {seconds:.0f} s")

    def tail(self):
        lines = self._log.read_text(errors="replace").splitlines()[-_TAIL_LINES:]
        return "\n".join([f"The end of {self._log}:", *(line[:_LINE_WIDTH] for line in lines)])

    def stop(self):
        """Returns when the device's memory is free again."""
        if self._is_stopped:
            return
        self._is_stopped, children = True, []
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self._process.pid).children(recursive=True)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        deadline = time.monotonic() + _PATIENCE
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
                while (child.status() != psutil.STATUS_ZOMBIE
                       or child.num_threads() > 1) and time.monotonic() < deadline:
                    time.sleep(0.02)


class WorkerProcess(Process):
    """Runs `worker` on the `Engine` of a module. It imports at once, and loads a model only when told to."""
    def __init__(self, python, module, log, environment=None):
        self._connection, theirs = Pipe()
        with theirs:
            command = [python, "-m", "benchmarks.side_by_side.worker", theirs.fileno(), module, time.time()]
            super().__init__(command, log, environment, [theirs.fileno()])

    def call(self, method, *args, seconds):
        try:
            self._connection.send((method, args))
            self.wait_for(lambda: self._connection.poll(0.2), seconds)
            result, error = self._connection.recv()
        except (EOFError, ConnectionError):
            with contextlib.suppress(subprocess.TimeoutExpired):  # It may still be writing its traceback.
                self._process.wait(_PATIENCE)
            raise RuntimeError(f"its process ended with status {self._process.poll()}") from None
        if error:
            raise CallError(error)
        return result


class CallError(RuntimeError):
    """A call raised, and the worker can take another."""
