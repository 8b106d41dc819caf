"""The engine's side of a server: it runs steps for the requests that an `EngineClient` sends."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue

import torch

from warploom.engine.llm import LLM
from warploom.engine.request import Inbox, Request
from warploom.runtime.errors import WarploomError
from warploom.server import messages
from warploom.server.errors import log
from warploom.server.messages import Cancel, Outcome, Status, Stepped, Submit, Update

_FAILURES_OF_A_BROKEN_DEVICE = 3  # In a row.


@dataclass(slots=True)
class _Told:
    number: int
    tokens: int = 0


class Worker:
    """The caller's thread runs steps. Another reads messages, and a pool compiles grammars."""
    def __init__(self, llm: LLM, connection: socket.socket) -> None:
        self._llm, self._core, self._connection = llm, llm.core, connection
        self._inbox: Inbox = SimpleQueue()
        self._requests, self._told = dict[int, Request](), dict[Request, _Told]()
        self._has_work, self._sending, self._closing = threading.Event(), threading.Lock(), False
        self._failures = 0

    def run(self) -> None:
        """Until the client closes its end. The requests that are then open are cancelled."""
        threading.Thread(target=self._listen, name="messages", daemon=True).start()
        while not self._closing:
            self._has_work.clear()
            failures, is_busy = self._failures, self._step()
            if (updates := self._updates()) or failures != self._failures:
                self._send(Stepped(updates, self._failures < _FAILURES_OF_A_BROKEN_DEVICE))
            if not (is_busy or self._closing):
                self._has_work.wait()

    def _step(self) -> bool:
        try:
            is_busy = self._core.step()
        except Exception as error:
            log.exception("A step failed")
            self._failures += 1
            self._core.fail_step(WarploomError(f"the step failed: {type(error).__name__}"))
            return True
        if is_busy:
            self._failures = 0
        return is_busy

    def _updates(self) -> list[Update]:
        updates = list[Update]()
        for request in dict.fromkeys([self._inbox.get() for _ in range(self._inbox.qsize())]):
            if request is None or (told := self._told.get(request)) is None:
                continue
            start, told.tokens, outcome = told.tokens, request.drawn, None
            if start == 0 or request.error is not None:
                outcome = Outcome(request.cached_tokens, request.prompt_logprobs, request.is_scored, request.error)
            updates.append(
                (told.number, request.answer(start, told.tokens), request.logprob_entries(start, told.tokens), outcome)
            )
        return updates

    def _send(self, message: Stepped | Status) -> None:
        data = messages.encode(message)
        with self._sending, contextlib.suppress(ConnectionError):  # `_listen` notices that too.
            self._connection.sendall(data)

    def _listen(self) -> None:
        compilers = ThreadPoolExecutor(thread_name_prefix="grammars")
        try:
            with self._connection.makefile("rb") as file, contextlib.suppress(EOFError, ConnectionError):
                while True:
                    self._take(messages.read(file), compilers)
        finally:
            compilers.shutdown(wait=False, cancel_futures=True)
            for request in self._requests.values():
                request.cancel()
            self._closing = True
            self._has_work.set()

    def _take(self, message: Submit | Cancel | messages.AskForStatus, compilers: ThreadPoolExecutor) -> None:
        match message:
            case Submit(number, request):
                self._requests[number], self._told[request] = request, _Told(number)
                if request.matcher:
                    compilers.submit(self._submit, request)
                else:
                    self._submit(request)
            case Cancel(number):
                del self._told[request := self._requests.pop(number)]
                request.cancel()
            case _:
                self._send(self._status())

    def _submit(self, request: Request) -> None:
        try:
            self._llm.grammars.compile([request.matcher] if request.matcher and not request.done else [])
        except Exception as error:  # The client has compiled it once, so this is no fault of the request.
            log.exception("A grammar failed")
            request.inbox = self._inbox
            request.fail(WarploomError(f"the grammar failed: {type(error).__name__}"))
        else:
            self._core.submit(request, self._inbox)
        self._has_work.set()

    def _status(self) -> Status:
        scheduler, device = self._core.scheduler, self._llm.device
        return Status(
            self._core.totals, len(scheduler.running), len(scheduler.waiting), self._core.runner.limits.pages,
            scheduler.pool.used,
            torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
        )
