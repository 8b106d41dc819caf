"""Where the HTTP server runs: beside the engine, or in a process of its own.

Parsing, templates and streams take more Python than steps do. In one process they keep the GIL from the steps, and a
GPU waits. As a program, this is that other process: `python -m warploom.server.placement CONNECTION LISTENER`.
"""

import contextlib
import gc
import signal
import socket
import sys
import threading

from warploom.engine.frontend import Frontend
from warploom.engine.llm import LLM
from warploom.runtime.errors import CheckpointError, WarploomError
from warploom.runtime.processes import start_module
from warploom.server import messages
from warploom.server.app import make_server
from warploom.server.settings import Settings
from warploom.server.worker import Worker

_INTERRUPTED = 130
# Python's 700 would stop every stream for milliseconds, twice a second, to walk objects that are still in use.
_OBJECTS_BEFORE_A_COLLECTION = 20_000


def settle(frontend: Frontend) -> None:
    """Does now what would hold up streams later."""
    with contextlib.suppress(CheckpointError):  # Then only the calls with a grammar fail.
        frontend.grammars.load()
    gc.freeze()  # A full collection would walk torch's modules.
    gc.set_threshold(_OBJECTS_BEFORE_A_COLLECTION)


class SameProcess:
    """`run` serves until `stop` is called, from any thread, and the open calls have drained."""
    def __init__(self, llm: LLM, settings: Settings, listener: socket.socket) -> None:
        self._connection, self._theirs = socket.socketpair()
        self._llm, self._listener, self._server = llm, listener, make_server(llm, self._theirs, settings)

    def wait_until_ready(self) -> None:
        pass

    def run(self) -> None:
        """In the main thread, uvicorn takes SIGINT and SIGTERM. It drains, and then hands the signal on."""
        steps = threading.Thread(target=Worker(self._llm, self._connection).run, name="steps", daemon=True)
        steps.start()
        try:
            self._server.run([self._listener])
        finally:
            self._theirs.close()
            steps.join()

    def stop(self, _signal: int = signal.SIGTERM) -> None:
        self._server.should_exit = True

    def close(self) -> None:
        self._theirs.close()
        self._connection.close()


class OwnProcess:
    """The same, but the process starts at once, and loads its tokenizer while the engine warms up.

    It takes no call before `run`, and ends when this process does, however that happens.
    """
    def __init__(self, llm: LLM, settings: Settings, listener: socket.socket) -> None:
        self._connection, theirs = socket.socketpair()
        self._llm, self._listener, numbers = llm, listener, (theirs.fileno(), listener.fileno())
        with theirs:
            # In our process group, the terminal's Ctrl-C would reach it twice.
            self._process = start_module(__name__, *numbers, pass_fds=numbers, process_group=0)
        arguments = messages.encode((llm.frontend_args, settings))  # A tokenizer among them outgrows the socket.
        threading.Thread(target=self._send, args=(arguments,), daemon=True).start()

    def wait_until_ready(self) -> None:
        with contextlib.suppress(ConnectionError):
            if self._connection.recv(1):
                return
        self._check_status()

    def run(self) -> None:
        self._send(b"\0")
        self._listener.close()  # Or new calls would wait, and not be refused, while it drains.
        Worker(self._llm, self._connection).run()
        self._check_status()

    def stop(self, number: int = signal.SIGTERM) -> None:
        self._process.send_signal(number)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def _send(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # Its status tells why.
            self._connection.sendall(data)

    def _check_status(self) -> None:
        if (status := self._process.wait()) == _INTERRUPTED:
            raise KeyboardInterrupt
        if status:
            how = f"was ended by signal {-status}" if status < 0 else f"ended with status {status}"
            raise WarploomError(f"the HTTP server's process {how}")


def main() -> None:
    connection, listener = (socket.socket(fileno=int(number)) for number in sys.argv[1:])
    with contextlib.suppress(EOFError, ConnectionError):  # The engine has gone.
        with connection.makefile("rb") as file:
            arguments, settings = messages.read(file)
        settle(frontend := Frontend(arguments))
        server, signals = make_server(frontend, connection, settings), list[int]()

        def stop(number: int, _frame: object) -> None:
            server.should_exit = True
            signals.append(number)

        for number in (signal.SIGINT, signal.SIGTERM):  # For one that comes early, or that uvicorn hands on.
            signal.signal(number, stop)
        connection.sendall(b"\0")
        if connection.recv(1):
            server.run([listener])
        sys.exit(_INTERRUPTED if signal.SIGINT in signals else 0)


if __name__ == "__main__":
    main()
