"""`warploom serve` or `vllm serve` as a job, on a free port of loopback."""

import contextlib
import dataclasses
import http.client
import json
import socket
import time

from benchmarks.report import Report
from benchmarks.side_by_side import schedule
from benchmarks.side_by_side.processes import Process

NAME = "model"  # What requests call it.


@dataclasses.dataclass(eq=False)
class Server(schedule.Job):
    """A subclass has `context`, `own_options()` and `warm_up()`, which gives the time of the first answer."""

    report: Report | None
    port: int = dataclasses.field(default=0, init=False)

    @property
    def environment(self):
        return {"VLLM_USE_RUST_FRONTEND": "auto"} | super().environment

    def rehearsal(self):
        return dataclasses.replace(super().rehearsal(), report=None)

    def start(self, is_warm):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.process = Process([self.python, "-m", *self.command()], self.log, self.environment)
        self.process.wait_for(lambda: self.get("/health") is not None, schedule.LONGEST_START)
        seconds = self.warm_up() - self.process.launched
        if self.report:
            if not self.is_ours and (version := self.get("/version")):
                self.report.add_version("vllm", json.loads(version)["version"])
            how = {"rehearsed": is_warm} if self.is_ours else {"Rust": b"frontend=rust" in self.log.read_bytes()}
            self.add("start", {"seconds": seconds, **how})

    def command(self):
        if self.is_ours:
            command = ["warploom", "serve"]
            options = {
                "model": self.path, "name": NAME, "device": self.device, "quantize": self.model.quantize,
                "max_context": self.context, "cache_tokens": self.cache_tokens
            }
        else:
            command = ["vllm.entrypoints.cli.main", "serve", self.path]
            options = self.vllm_options() | {
                "served_model_name": NAME, "max_model_len": self.context, "disable_log_stats": True,
                "disable_uvicorn_access_log": True
            }
        for name, value in ({"host": "127.0.0.1", "port": self.port} | options | self.own_options()).items():
            flag, text = f"--{name.replace('_', '-')}", json.dumps(value) if isinstance(value, dict) else str(value)
            command += [] if value is None else [flag] if value is True else [flag, text]
        return command if self.is_ours else command + self.options.vllm_serve_args

    def add(self, case, found):
        self.report.add(f"{self.model_name}, {self.engine}: {case}", found)

    def get(self, path, timeout=1):
        """The body of a good reply, or else None after a moment."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=timeout)
        with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
            connection.request("GET", path)
            if (reply := connection.getresponse()).status == 200:
                return reply.read()
        time.sleep(0.2)
        return None

    def metrics(self):
        """Warploom's, by their names without its own."""
        if (text := self.get("/metrics", timeout=30)) is None:
            raise RuntimeError("the server gives no metrics")
        samples = (line.rpartition(" ") for line in text.decode().splitlines() if not line.startswith("#"))
        return {name.removeprefix("warploom_"): float(value) for name, _, value in samples}
