"""Takes frames at a camera's pace, and appends them to a store in the background.

Frames are copied into one of two buffers. Whenever the writer is idle, it takes all that the one
holds as a single append, while the other fills. So frames show soon when they come slowly, and are
written in large batches when they come fast.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.routines import rearranging
from slabwise.array.saving import storing, updating
from slabwise.array.wrapping import from_node, to_expression
from slabwise.formats.targets import updatable
from slabwise.formats.writer import check_flag
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.axis_names import usual_name
from slabwise.geometry.metadata.describe import FIELDS, names_of
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Values
from slabwise.graph.nodes.sources import InMemory
from slabwise.runtime.budget import Account
from slabwise.runtime.options import setting
from slabwise.runtime.prefetch import Prefetcher, Request
from slabwise.runtime.progress import quietly
from slabwise.storage.files import removed
from slabwise.storage.locations import PathLike, local_path
from slabwise.storage.locks import sharing_lock, write_lock


class Recording:
    """What `record` returns. It holds the store's write lock until it is closed."""

    def __init__(
        self, target: PathLike, key: str | None, axes: Any, settings: dict[str, Any]
    ) -> None:
        resumes, overwrites = settings.pop("resume", False), settings.get("overwrite", False)
        check_flag("overwrite", overwrites)
        check_flag("resume", resumes)
        if resumes and overwrites:
            raise ValueError("give either resume or overwrite, and not both")
        self._meta = {name: settings.pop(name) for name in FIELDS if name in settings}
        self._names, self._settings = names_of(axes), settings
        self._meta["axes"] = self._names
        known = inspect.signature(Array.save).parameters.keys() - {"append", "region"}
        if unknown := sorted(settings.keys() - known):
            raise TypeError(f"record takes the settings of with_meta and of save, not {unknown[0]}")
        self._place = updatable(target, key, settings.get("storage_options"))
        self._target, self._key = local_path(target), key
        self._changed, self._appending = threading.Condition(), threading.Lock()
        self._buffers: list[Values] = []
        self._waiting, self._is_writing, self._is_closed = 0, False, False
        self._error: BaseException | None = None
        self._writer = Prefetcher(is_awaited=True)
        with contextlib.ExitStack() as stack:
            stack.enter_context(write_lock(self._place.locked_path))
            self._length = 0 if overwrites else self._stored_length(resumes)
            self._account = stack.enter_context(Account())
            self._held = stack.pop_all()

    def _stored_length(self, resumes: bool) -> int:
        if (opened := self._place.open()) is None:
            return 0
        if not resumes:
            raise FileExistsError(
                f"{self._place.path} exists; pass {spelled('resume')} to go on with it, or "
                f"{spelled('overwrite')} to replace it"
            )
        reader, meta = opened
        return reader.shape[meta.find(self._names[0] or "") or 0] if reader.shape else 0

    def __len__(self) -> int:
        """How many frames the store has once all are written, those of earlier recordings too."""
        return self._length

    def append(self, frame: Any) -> None:
        """Copies a frame, which lacks the first axis. It waits if too many are yet to be written.

        The first frame, and one that is too large for the buffers, is written before this returns.
        """
        with self._appending:
            self._wait_until(lambda: True)
            is_plain = type(frame) is np.ndarray and self._fits_buffers(frame)
            if not is_plain:
                frames = self._described(to_expression(frame))
            if is_plain:
                self._enqueue(frame)
            elif self._buffers:
                self._enqueue(self._checked(frames))
            else:
                self._write(frames)
                self._make_buffers(frames)
            self._length += 1

    def _fits_buffers(self, frame: Values) -> bool:
        return any(
            (own.shape[1:], own.dtype) == (frame.shape, frame.dtype) for own in self._buffers
        )

    def _described(self, frame: Expression) -> Expression:
        """A movie of this one frame, with the recording's metadata, and otherwise its own."""
        if frame.ndim != len(self._names) - 1:
            raise ValueError(
                f"a frame must have the axes {self._names[1:]}, and this has {frame.shape}"
            )
        wanted, own = [usual_name(name) for name in self._names[1:]], frame.meta.usual_names
        if all(own) and set(own) == set(wanted):
            frame = rearranging.transpose(frame, [own.index(name) for name in wanted])
        frames = Array(rearranging.expand_dims(frame, 0)).with_meta(axes=self._names)
        described = to_expression(frames.with_meta(**self._meta))
        updating.check_appendable(to_expression(frames), described, 0, self._place.path)
        return described

    def _checked(self, frames: Expression) -> Values:
        """The frame's values. One that does not fit is refused now, and the recording goes on."""
        like = Expression(InMemory(self._buffers[0]), self._frames_meta)
        updating.check_appendable(frames, like, 0, self._place.path)
        return Array(frames)[0].compute()

    def _make_buffers(self, frames: Expression) -> None:
        room = min(setting("memory") * tuning.recorded_share, tuning.most_recorded_bytes)
        if count := int(room / 2 // max(frames.node.nbytes, 1)):
            self._buffers = [np.empty((count, *frames.shape[1:]), frames.dtype) for _ in range(2)]
            self._account.held_bytes = 2 * self._buffers[0].nbytes

    def _enqueue(self, values: Values) -> None:
        with self._changed:
            self._wait_until(lambda: self._waiting < len(self._buffers[0]))
            self._buffers[0][self._waiting] = values
            self._waiting += 1
            if not self._is_writing:
                self._is_writing = True
                self._writer.add(self, [Request(None, self._write_waiting)])

    def _write_waiting(self) -> None:
        """Runs in the background, until no frame waits."""
        try:
            while (batch := self._take_batch()) is not None:
                self._write(replace(from_node(InMemory(batch)), meta=self._frames_meta))
        except BaseException as error:
            lost = f"the recording of {self._place.path} lacks its last frames: {error}"
            self._unreported = weakref.finalize(self, warn, lost)
            with self._changed:
                self._error, self._is_writing = error, False
                self._changed.notify_all()

    def _take_batch(self) -> Values | None:
        with self._changed:
            batch, self._waiting = self._buffers[0][: self._waiting], 0
            self._is_writing = len(batch) > 0
            if self._is_writing:
                self._buffers.reverse()
            self._changed.notify_all()
            return batch if self._is_writing else None

    def _write(self, frames: Expression) -> None:
        with sharing_lock(self._place.locked_path), quietly():
            begins_anew = self._settings.get("overwrite") and not self._length
            opened = None if begins_anew else self._place.open()
            if opened is None and self._length:
                raise removed(self._place.path)
            storing.append_to(
                self._place, opened, frames, 0, self._target, self._key, self._settings
            )
        self._frames_meta = frames.meta

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Waits for `condition`, and raises if the writer has failed or the recording is closed.

        After a failure no more frames are taken, since they would leave a gap.
        """
        with self._changed:
            # A wait without a time limit can miss Ctrl-C.
            while not (self._error or condition()):
                self._changed.wait(tuning.tick_s)
        if self._error:
            self._unreported.detach()
            raise self._error
        if self._is_closed:
            raise ValueError(f"the recording of {self._place.path} is closed")

    def flush(self) -> None:
        """Waits until the store shows every frame so far. A kill can then no longer lose them."""
        self._wait_until(lambda: not self._is_writing)

    def close(self) -> None:
        """Writes the frames that still wait, and lets other programs write to the store."""
        if self._is_closed:
            return
        with self._appending, self._held:
            try:
                self.flush()
            finally:
                # After Ctrl-C, the lock must still outlast the append that is under way.
                self._writer.flush()
                self._is_closed, self._buffers = True, []

    def __enter__(self) -> Recording:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close()


def record(target: PathLike, key: str | None = None, *, axes: Any, **settings: Any) -> Recording:
    """A context manager that appends frames to a .zarr, .ome.zarr or .h5, as fast as they come.

    `axes` names the stored axes, of which the first grows. `settings` are those of `with_meta` and
    of `save`. A store that exists needs `resume=True` to go on with it, or `overwrite=True`.

    `append(frame)` copies the frame, and waits rather than drop it if the disk falls behind.
    `flush()` returns once the store shows all frames so far. Leaving the block does so too.

    >>> import numpy as np, slabwise as sw
    >>> with sw.record("recorded.zarr", axes="tyx", spacing=0.5) as recording:
    ...     for value in range(3):
    ...         recording.append(np.full((4, 4), value, "u2"))
    >>> sw.open("recorded.zarr")[:, 0, 0].tolist()
    [0, 1, 2]
    """
    return Recording(target, key, axes, settings)
