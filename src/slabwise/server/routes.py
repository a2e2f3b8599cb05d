"""Which URL gives what. All of them lie below the link's token.

```text
/                               the page, and below page/ its files
zarr3/NAME/KEY, zarr2/NAME/KEY  the Zarr stores
tables/NAME.csv                 a table
v/client/                       Neuroglancer, and below views/ what it reads
api/                            what the page reads
```
"""

from __future__ import annotations

import functools
import importlib.util
import pathlib
import re
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from slabwise.graph.cache import chunk_cache
from slabwise.server import responses
from slabwise.server.guard import Guard, refusal_response
from slabwise.server.items import ArrayItem, GroupItem, Item, LiveItem, Stored, TableItem
from slabwise.server.scenes import LAYOUTS, Scene, scene_of
from slabwise.server.stores import Chunk, ServedStore
from slabwise.server.thumbnails import thumbnail
from slabwise.server.work import Refusal, Workers

Result = TypeVar("Result")
Kind = TypeVar("Kind", bound=Item)

MAX_PAGE_ROWS = 500
MAX_PAGE_SAMPLES = 200
_MAX_INDEX = 2**53
_MAX_PIXELS = 2**15
_PAGE = pathlib.Path(__file__).with_name("page")
_POLICY = "default-src 'self'; img-src 'self' blob: data:; base-uri 'none'; form-action 'self'"
_NO_SUCH_KEY = "there is no such key; a Zarr client can open the store's own URL"


def application(items: dict[str, Item], workers: Workers, token: str, host: str) -> ASGIApp:
    site, packed = _Site(items, workers), [Middleware(GZipMiddleware, compresslevel=5)]
    page = [
        Route("/", site.page),
        Mount("/page", StaticFiles(directory=_PAGE)),
        Route("/v/client/", site.viewer),
        Mount("/v/client", StaticFiles(directory=_client_folder())),
        Route("/tables/{slug}.csv", site.download),
        Route("/api/items", site.listing),
        Route("/api/status", site.status),
        Route("/api/thumbnails/{slug}", site.thumbnail),
        Route("/api/views/{scene}", site.view),
        Route("/api/tables/{slug}", site.rows),
        Route("/api/tables/{slug}/position", site.position),
        Route("/api/genotypes/{slug}", site.genotypes),
    ]
    routes = [
        Route(f"/{token}/zarr{{format}}/{{store}}/{{key:path}}", site.zarr),
        Route(f"/{token}/views/{{scene}}/points/{{slug}}/{{key:path}}", site.points),
        Route(f"/{token}/views/{{scene}}/{{layout}}/{{number}}/{{key:path}}", site.picture),
        Mount(f"/{token}", routes=page, middleware=packed),
    ]
    app = Starlette(routes=routes, exception_handlers={Refusal: _refused})
    return CORSMiddleware(
        Guard(app, token, host),
        allow_origins=["*"],
        allow_methods=["GET", "HEAD"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["Accept-Ranges", "Content-Length", "Content-Range", "ETag"],
    )


def _client_folder() -> pathlib.Path:
    """Importing the package would take a second, and only its files are needed."""
    spec: Any = importlib.util.find_spec("neuroglancer")
    return pathlib.Path(spec.origin).with_name("static") / "client"


async def _refused(request: Request, refusal: Any) -> Response:
    return refusal_response(refusal)


def _number(request: Request, name: str, usual: int, least: int = 0, most: int = _MAX_INDEX) -> int:
    text = request.query_params.get(name) or str(usual)
    if not (re.fullmatch(r"[0-9]{1,20}", text) and least <= int(text) <= most):
        raise Refusal(
            400, f"{name} must be a whole number from {least} to {most:,}, not {text!r:.40}"
        )
    return int(text)


async def _hung_up(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


class _Site:
    """The answer to each kind of request."""

    def __init__(self, items: dict[str, Item], workers: Workers) -> None:
        self._items, self._workers = items, workers
        self._live = [item for item in items.values() if isinstance(item, LiveItem)]
        self._scenes: dict[str, tuple[list[int], Scene]] = {}

    def _scene(self, key: str) -> Scene:
        """What follows a "~" in the key only makes Neuroglancer ask for the shapes again."""
        key, lengths = key.partition("~")[0], [item.array.shape[0] for item in self._live]
        if key not in self._scenes or self._scenes[key][0] != lengths:
            self._scenes[key] = lengths, scene_of(key, self._items)
        return self._scenes[key][1]

    def _item(self, request: Request, kind: type[Kind]) -> Kind:
        item = self._items.get(slug := request.path_params["slug"])
        if not isinstance(item, kind):
            raise Refusal(404, f"nothing of this kind is served as {slug!r}")
        return item

    async def _quickly(self, name: str, function: Callable[[], Result]) -> Result:
        """For what reads at most metadata, and so need not queue behind computations."""
        try:
            return await run_in_threadpool(function)
        except Refusal:
            raise
        except Exception as error:
            raise self._workers.failed(name, error) from None

    async def _queued(
        self,
        request: Request,
        name: str,
        function: Callable[[], Result],
        key: Hashable = None,
        can_retry: bool = True,
    ) -> Result:
        key = key or (request.scope["path"], request.scope["query_string"])
        return await self._workers.run(name, key, function, _hung_up(request), can_retry)

    async def page(self, request: Request) -> Response:
        headers = {"Content-Security-Policy": _POLICY}
        return HTMLResponse((_PAGE / "index.html").read_bytes(), headers=headers)

    async def viewer(self, request: Request) -> Response:
        """Neuroglancer's own page, with one script before its own."""
        text = (_client_folder() / "index.html").read_text("utf-8")
        ours = '<script src="../../page/standalone.js"></script><link rel="icon" href="data:,">'
        return HTMLResponse(text.replace("<script", f"{ours}<script", 1))

    async def listing(self, request: Request) -> Response:
        items = self._items.values()
        return JSONResponse([await self._quickly(item.name, item.listing) for item in items])

    async def status(self, request: Request) -> Response:
        status = self._workers.status()
        if self._live:
            status["frames"] = [item.array.shape[0] for item in self._live]
            status["failures"] += [
                {"name": f"Following {item.name}", "reason": str(item.movie.error), "count": 1}
                for item in self._live
                if item.movie.error
            ]
        return JSONResponse(status)

    async def zarr(self, request: Request) -> Response:
        zarr_format, store = request.path_params["format"], request.path_params["store"]
        item = self._items.get(store.partition(".")[0])
        if not (isinstance(item, Stored) and zarr_format in ("2", "3") and item.folder == store):
            raise Refusal(404, f"nothing is served as {store!r} in Zarr {zarr_format}")
        return await self._from_store(
            request, item.name, lambda: item.store(int(zarr_format)), can_retry=False
        )

    async def picture(self, request: Request) -> Response:
        scene, layout = await self._scene_of(request), request.path_params["layout"]
        numbers = {str(number): number for number in range(len(scene.pictures))}
        if layout not in LAYOUTS or (number := numbers.get(request.path_params["number"])) is None:
            raise Refusal(404, _NO_SUCH_KEY)
        name = scene.pictures[number].array_name
        return await self._from_store(
            request, name, lambda: scene.store(layout, number), can_retry=True
        )

    async def _from_store(
        self, request: Request, name: str, store: Callable[[], ServedStore], can_retry: bool
    ) -> Response:
        key = request.path_params["key"].lstrip("/")

        def look_up() -> Chunk | bytes | None:
            return store().chunk_at(key) or store().document_at(key)

        found = await self._quickly(name, look_up)
        if found is None:
            raise Refusal(404, _NO_SUCH_KEY)
        if isinstance(found, bytes):
            return responses.with_bytes(request, found, "application/json")
        if unchanged := responses.not_modified(request, etag := responses.etag_of(found.version)):
            return unchanged
        data = chunk_cache.peek(found.version)
        data = data or await self._queued(request, name, found.compute, found.version, can_retry)
        return responses.with_bytes(request, data, responses.BINARY, etag)

    async def _scene_of(self, request: Request, key: str = "") -> Scene:
        key = key or request.path_params["scene"]

        def compose() -> Scene:
            try:
                return self._scene(key)
            except (ValueError, TypeError) as error:
                raise Refusal(400, f"these cannot be shown together: {error}") from None

        return await self._quickly("the view", compose)

    async def view(self, request: Request) -> Response:
        scene, layout = await self._scene_of(request), request.query_params.get("layout", "planes")
        if layout not in LAYOUTS:
            raise Refusal(400, f"layout must be {' or '.join(LAYOUTS)}, not {layout!r:.40}")
        width, height = (_number(request, n, 800, 1, _MAX_PIXELS) for n in ("width", "height"))
        name = scene.pictures[0].array_name if scene.pictures else "the view"
        state = functools.partial(scene.state, layout, (width, height))
        return JSONResponse(await self._queued(request, name, state))

    async def points(self, request: Request) -> Response:
        scene, item = await self._scene_of(request), self._item(request, TableItem)
        points, key = scene.points.get(item.slug), request.path_params["key"]
        data = points and points.file(key, scene.dimensions(points.axis_names))
        if not data:
            raise Refusal(404, _NO_SUCH_KEY)
        return responses.with_bytes(request, data, responses.BINARY)

    async def thumbnail(self, request: Request) -> Response:
        item = self._item(request, ArrayItem)

        def draw() -> bytes:
            if not item.is_image:
                raise Refusal(404, f"{item.name} is no image")
            return thumbnail(item.name, item.array)

        return responses.with_bytes(
            request, await self._queued(request, item.name, draw), "image/png"
        )

    async def _order(self, request: Request, item: TableItem) -> Any:
        column = _number(request, "sort", 0) if request.query_params.get("sort") else None
        is_descending = bool(_number(request, "descending", 0, 0, 1))
        return await self._queued(
            request, item.name, lambda: item.table.order(column, is_descending)
        )

    async def rows(self, request: Request) -> Response:
        item = self._item(request, TableItem)
        start, count = _number(request, "start", 0), _number(request, "count", 50, 1, MAX_PAGE_ROWS)
        page = functools.partial(item.table.page, await self._order(request, item), start, count)
        return JSONResponse(await self._quickly(item.name, page))

    async def download(self, request: Request) -> Response:
        item = self._item(request, TableItem)
        text = item.table.csv(await self._order(request, item))
        headers = {"Content-Disposition": f'attachment; filename="{item.slug}.csv"'}
        return StreamingResponse(text, headers=headers, media_type="text/csv")

    async def position(self, request: Request) -> Response:
        item = self._item(request, TableItem)
        row = _number(request, "row", 0, 0, len(item.table.frame) - 1)
        scene = await self._scene_of(request, f"of-{item.slug}")
        find = functools.partial(scene.position_of, item, row)
        return JSONResponse(await self._queued(request, item.name, find))

    async def genotypes(self, request: Request) -> Response:
        item, asked = self._item(request, GroupItem), request.query_params
        if item.genotypes is None:
            raise Refusal(404, f"{item.name} has no call_genotype")
        start, count = _number(request, "start", 0), _number(request, "count", 50, 1, MAX_PAGE_ROWS)
        first = _number(request, "first_sample", 0)
        width = _number(request, "sample_count", 50, 1, MAX_PAGE_SAMPLES)
        texts = asked.get("region", ""), asked.get("samples", "")
        spans = slice(start, start + count), slice(first, first + width)
        page = functools.partial(item.genotypes.page, *texts, *spans)
        return JSONResponse(await self._queued(request, item.name, page))
