"""Starting the proxy."""

import ipaddress
import os
import socket

import uvicorn

from ..core.errors import CiprError
from ..support.console import logger
from .endpoint import sendable
from .proxy import Proxy
from .settings import Prompting, Serving
from .upstream import Upstream

_BACKLOG = 2048
_IDLE_SECONDS = 75  # above what clients allow, or we might close a connection as one reuses it
_SECONDS_TO_FINISH = 30


def serve(settings: Serving) -> None:
    """Runs until it is interrupted."""
    server, listener = prepare(settings)
    with listener:
        server.run([listener])


def prepare(settings: Serving) -> tuple[uvicorn.Server, socket.socket]:
    """Says what is in force. From here on, connections wait to be served."""
    prompting, key = Prompting.of(settings), _key(settings.client_key_env, "--client-key-env")
    upstream_key = _key(settings.upstream_key_env, "--upstream-key-env")
    upstream = Upstream(settings.upstream, upstream_key, settings.timeout, passes_keys=not key)
    config = uvicorn.Config(
        Proxy(upstream, prompting, key, settings.repair),
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,  # it would show queries, where some clients put their key
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )
    listener = _listener(settings.host, settings.port)
    host, port = listener.getsockname()[:2]
    if not (key or ipaddress.ip_address(host).is_loopback):
        logger.warning("anyone who can reach this port can use the upstream: set --client-key-env")
    logger.info(f"{prompting}\nRepair: {'on' if settings.repair else 'off'}.")
    logger.info(f"Serving {upstream.shown} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
    return uvicorn.Server(config), listener


def _key(variable: str | None, flag: str) -> str:
    key = sendable(os.environ.get(variable or "", ""))
    if variable is not None and not key:
        raise CiprError(f"{flag} should name an environment variable that is set")
    return key


def _listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        raise CiprError(f"cannot listen on --host {host} --port {port}: {error}") from None
    # Connections inherit this. Without it, a body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
