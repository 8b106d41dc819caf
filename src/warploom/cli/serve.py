"""`warploom serve`."""

import contextlib
import signal
from typing import Annotated, Any

from typer import Option

from warploom.cli import options
from warploom.cli.progress import follow_if_told, load, note, warm_up
from warploom.runtime.errors import WarploomError
from warploom.server.settings import Settings, listen


@options.takes(*options.MODEL)
def serve(
    host: Annotated[str, Option(help="Beyond loopback it needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="WARPLOOM_API_KEY", help="What clients must send.")] = None,
    allow_anyone: Annotated[bool, Option("--allow-anyone", help="Listen beyond loopback with no API key.")] = False,
    allow_origin: Annotated[list[str] | None,
                            Option(help="Lets web pages of this origin call. Repeatable.")] = None,
    name: Annotated[str | None, Option(help="What clients call it. Default: --model.")] = None,
    max_queue: Annotated[int, Option(min=0, help="Most requests beyond a full batch.")] = Settings.max_queue,
    max_body_bytes: Annotated[int, Option(min=1, help="Of a call.")] = Settings.max_body_bytes,
    drain_seconds: Annotated[
        int, Option(min=1, help="How long open calls may go on after SIGTERM.")] = Settings.drain_seconds,
    prefix_cache: Annotated[bool, Option(help="Share work on prompts that start alike.")] = True,
    http_process: Annotated[
        bool | None, Option(help="Speak HTTP in a second process. Default: on a GPU.", show_default=False)] = None,
    **given: Any,
) -> None:
    """Serves a model in the OpenAI protocol."""
    try:
        from warploom.server.placement import OwnProcess, SameProcess, settle
    except ModuleNotFoundError as error:
        advice = "install it with `pip install 'warploom[serve]'`"
        raise WarploomError(f"the server needs {error.name}: {advice}") from error

    origins = tuple(allow_origin or ())
    settings = Settings(name or given["model"], api_key, max_queue, max_body_bytes, drain_seconds, origins)
    follow_if_told(given)
    with listen(host, port, may_be_public=allow_anyone or api_key is not None) as listener:
        llm = load(**given, prefix_cache=prefix_cache)
        if not llm.can_chat:
            note("The model has no chat template, so only /v1/completions will answer.")
        is_apart = llm.device.type == "cuda" if http_process is None else http_process
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        server = OwnProcess(llm, settings, listener) if is_apart else SameProcess(llm, settings, listener)
        with contextlib.closing(server):
            warm_up(llm)
            llm.core.capture_graphs()
            settle(llm)
            server.wait_until_ready()
            for number in (signal.SIGTERM, signal.SIGINT) if is_apart else (signal.SIGTERM,):
                signal.signal(number, lambda number, _: server.stop(number))
            if llm.job is not None:
                llm.job.on_failure = server.stop
                llm.job.check()
            note(f"Serving {settings.name} at http://{address}/v1")
            server.run()
        if llm.job is not None:
            llm.job.check()
