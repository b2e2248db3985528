"""Opens the server's socket. That comes before the model, so that a wrong address is told at once."""

import ipaddress
import os
import socket

from ..errors import SpillwayError
from ..sources.checks import blaming, require


def listen(host: str, port: int, may_be_public: bool) -> socket.socket:
    with blaming(f"--host {host}", UnicodeError):
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    require(
        may_be_public or ipaddress.ip_address(address[0]).is_loopback,
        f"--host {host} lets other machines use the model; give --api-key KEY, or --no-api-key to let anyone",
    )
    try:
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        cause = os.strerror(error.errno or 0).lower()
        raise SpillwayError(
            f"cannot listen on {host}, port {port}: {cause}; see --host and --port"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit this
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
