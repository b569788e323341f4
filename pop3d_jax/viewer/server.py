"""A viser server that keeps the data on this machine."""

import contextlib
import functools
import io
import ipaddress
import re
import socket
from collections.abc import Iterator
from typing import Any
from unittest import mock

from etils import epy

from data_pipeline.errors import InputError

with epy.lazy_imports():
    import viser
    from websockets.asyncio import server as websocket_server

_LOCAL_PAGES = re.compile(r"http://(localhost|127(\.\d+){3}|\[::1\])(:\d+)?")


@contextlib.contextmanager
def serving(address: str = "127.0.0.1", port: int = 0) -> Iterator["viser.ViserServer"]:
    """Takes the first free port from `port` on; with 0, any."""
    try:  # viser would wait for ever on an address that is not this machine's.
        with socket.create_server((address, 0)) as probe:
            local = ipaddress.ip_address(probe.getsockname()[0]).is_loopback
    except OSError as error:
        raise InputError(f"Cannot listen on {address!r}: {error.strerror}.") from error

    # Browsers let any website open a socket to this machine, and viser has no option against it.
    origins = [_LOCAL_PAGES] if local else None
    serve: Any = functools.partial(websocket_server.serve, origins=origins)
    with mock.patch("websockets.asyncio.server.serve", serve), _quiet():
        server = viser.ViserServer(address, port, label="pop3d", verbose=False)
    # Sharing would send everything through a public relay.
    server.request_share_url = lambda verbose=True: None  # type: ignore[method-assign]
    server.gui.configure_theme(control_width="large", show_logo=False, show_share_button=False)
    try:
        yield server
    finally:
        with _quiet():
            server.stop()


def _quiet() -> contextlib.AbstractContextManager[Any]:
    """viser prints a banner even when it is not verbose."""
    return contextlib.redirect_stdout(io.StringIO())
