"""What a server is called, who may reach it, and how much it takes."""

import ipaddress
import re
import socket
from dataclasses import dataclass, field

from warploom.runtime.errors import InputError


@dataclass(frozen=True)
class Settings:
    name: str
    api_key: str | None = field(default=None, repr=False)
    max_queue: int = 1024
    max_body_bytes: int = 4 * 2**20
    drain_seconds: int = 60
    origins: tuple[str, ...] = ()  # Of the web pages that may call it.

    def __post_init__(self) -> None:
        key = self.api_key
        if key is not None and not (key and all("!" <= letter <= "~" for letter in key)):
            raise InputError("--api-key: expected one or more ASCII characters, with no spaces")
        for origin in self.origins:  # A browser sends it in just this form, and any other would never match.
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", origin):
                raise InputError(
                    f"--allow-origin: expected * or an origin such as http://localhost:3000, in lower case and with no "
                    f"path, got {origin!r:.80}"
                )


def listen(host: str, port: int, may_be_public: bool) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (may_be_public or ipaddress.ip_address(address[0]).is_loopback):
            raise InputError(
                f"--host {host} lets other machines in: set --api-key or WARPLOOM_API_KEY, "
                f"or pass --allow-anyone"
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from error
    # Connections inherit this. asyncio sets it only on sockets that name their protocol.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
