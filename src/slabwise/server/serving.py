"""The public `serve`, and the server that it returns."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import errno
import getpass
import html
import operator
import secrets
import socket
import threading
from typing import TYPE_CHECKING, Any, Self

from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.tuning import tuning
from slabwise.runtime.extras import require_installed
from slabwise.viewer.inputs import setting_among
from slabwise.viewer.window import should_wait

if TYPE_CHECKING:
    from slabwise.server.items import Item

_LAST_PORT = 65535
_IDLE_CONNECTION_S = 120
_LAST_ANSWERS_S = 0.5


def serve(
    *arrays: Any, host: str = "127.0.0.1", port: int = 0, block: bool | None = None, **named: Any
) -> Server:
    """Serves arrays, groups and tables to browsers and Zarr clients, and saves nothing.

    A chunk is computed when it is asked for. A keyword names what it is given, and the others are
    "0", "1" and so on. Paths are opened. Whoever has the link can read what is served, and only
    from this machine or through a tunnel to it, unless `host` says otherwise. `port=0` takes any
    free port. In a script this prints the link and waits for Ctrl-C; in a notebook or at a prompt
    it returns at once. `block` decides otherwise.

    >>> import numpy as np, slabwise as sw
    >>> with sw.serve(doubled=2 * sw.asarray(np.eye(2)), block=False) as server:
    ...     sw.open(server.urls["doubled"]).compute()
    array([[2., 0.],
           [0., 2.]])
    """
    if not arrays and not named:
        raise TypeError("serve needs an array, a group, a table or a path")
    if name := setting_among(named):
        raise TypeError(
            f"a keyword of serve names what it is given, so {name}= sets nothing; set axes and "
            "spacing in sw.open or with .with_meta"
        )
    return serve_all(arrays, named, host, port, should_wait(block))


def serve_all(unnamed: Any, named: Any, host: str, port: int, waits: bool) -> Server:
    """Does the work of `serve`. Here a name may be "host" or "port", as a file's name may."""
    require_installed(("starlette", "uvicorn", "neuroglancer"), "serve", "serving")
    from slabwise.server.items import items_of

    if not isinstance(host, str) or not host:
        raise TypeError(f'host must be a name or an address, such as "127.0.0.1", not {host!r}')
    if not 0 <= operator.index(port) <= _LAST_PORT:
        raise ValueError(f"the port must be from 0 to {_LAST_PORT}, not {port}")
    server = Server(items_of(unnamed, named), host, port)
    if waits:
        with server, contextlib.suppress(KeyboardInterrupt):
            print(f"{server!r}\nPress Ctrl-C to stop.", flush=True)
            server._wait()
    return server


class Server:
    """A running server, made by `serve`. A notebook shows its page, and `with` closes it."""

    url: str
    """The page, for a browser."""
    urls: dict[str, str]
    """For each name, its Zarr 3 store or its CSV file. An image's is an OME-Zarr 0.5."""
    zarr2_urls: dict[str, str]
    """The same stores in Zarr 2, for older clients. An image's is an OME-Zarr 0.4."""

    def __init__(self, items: dict[str, Item], host: str, port: int) -> None:
        import uvicorn

        from slabwise.server.guard import is_loopback
        from slabwise.server.items import LiveItem, Stored
        from slabwise.server.routes import application
        from slabwise.server.work import Workers

        self._is_local = is_loopback(host)
        if not self._is_local:
            warn(
                f"other machines can reach {host}. The link is then the only lock, and the traffic "
                "is not encrypted; prefer the default host and an SSH tunnel"
            )
        self._workers, token = Workers(), secrets.token_hex(16)
        config = uvicorn.Config(
            application(items, self._workers, token, host),
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            log_config=None,
            # The log would hold the token.
            access_log=False,
            timeout_keep_alive=_IDLE_CONNECTION_S,
        )
        config.load()
        self._server, self._socket = uvicorn.Server(config), _listening(host, port)
        address, self._port = self._socket.getsockname()[:2]
        name = socket.gethostname() if address in ("0.0.0.0", "::") else host
        self._host = f"[{name}]" if ":" in name else name
        self.url = f"http://{self._host}:{self._port}/{token}/"
        self.urls = {item.name: self.url + item.path for item in items.values()}
        stores = (item for item in items.values() if isinstance(item, Stored))
        self.zarr2_urls = {item.name: self.url + item.zarr2_path for item in stores}
        self._live = [item for item in items.values() if isinstance(item, LiveItem)]
        for item in self._live:
            item.movie.watch(item.grow)
        self._is_closing, self._has_ended = threading.Event(), threading.Event()
        run = contextvars.Context().run
        threading.Thread(target=run, args=[self._run], name="slabwise", daemon=True).start()

    def _run(self) -> None:
        try:
            asyncio.run(self._serve())
        finally:
            # A forked child, such as a DataLoader's worker, has a copy that would go on listening.
            with self._socket, contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._has_ended.set()

    async def _serve(self) -> None:
        serving = asyncio.ensure_future(self._server.serve([self._socket.dup()]))
        while not (serving.done() or (self._is_closing.is_set() and self._server.started)):
            await asyncio.wait([serving], timeout=tuning.tick_s)
        self._workers.close()
        self._server.should_exit = True
        await asyncio.wait([serving], timeout=_LAST_ANSWERS_S)
        # A client that does not take its answer must not keep the server.
        self._server.force_exit = True
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await serving
        await asyncio.sleep(0)

    def _wait(self) -> None:
        # On Windows, a wait without a time limit does not notice Ctrl-C.
        while not self._has_ended.wait(tuning.tick_s):
            pass

    def close(self) -> None:
        """Stops the server and its computations, and frees the port. It may be called again."""
        for item in self._live:
            item.movie.close()
        self._is_closing.set()
        self._wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _tunnel(self) -> str:
        machine = socket.gethostname()
        # A container's user may have no name.
        with contextlib.suppress(KeyError, OSError):
            machine = f"{getpass.getuser()}@{machine}"
        return f"ssh -N -L {self._port}:{self._host}:{self._port} {machine}"

    def __repr__(self) -> str:
        if self._is_closing.is_set():
            return "A closed slabwise server"
        tunnel = f"\nFrom another machine, first run there: {self._tunnel()}"
        return f"Serving at {self.url}{tunnel if self._is_local else ''}"

    def _repr_html_(self) -> str | None:
        if self._is_closing.is_set():
            return None
        url, style = html.escape(self.url), "width: 100%; height: 640px; border: 1px solid #888"
        tunnel = f" If the page stays empty, first run <code>{html.escape(self._tunnel())}</code>."
        return (
            f'<p><a href="{url}" target="_blank" rel="noreferrer">Open in its own tab</a>.'
            f"{tunnel if self._is_local else ''}</p>"
            f'<iframe src="{url}" title="slabwise" allow="clipboard-write" style="{style}">'
            "</iframe>"
        )


def _listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            reason = f"the port {port} is in use; choose another, or leave {spelled('port')} out"
        else:
            reason = f"cannot listen on the port {port} of {host!r}: {error.strerror}"
        raise OSError(error.errno, reason) from None
    # Connections inherit this. Without it, a short answer waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
