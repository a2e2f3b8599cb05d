"""`xr.open_dataset(path, engine="slabwise")`."""

from __future__ import annotations

from typing import Any

import xarray
from xarray.backends import BackendEntrypoint


class _Opened(xarray.Variable):
    """xarray wraps a backend's arrays, which would hide ours from the chunk manager.

    This variable ignores that one assignment, and is an ordinary one from then on.
    """

    __slots__ = ()

    def _ignore(self, wrapped: Any) -> None:
        self.__class__ = xarray.Variable  # type: ignore[assignment]

    data = property(xarray.Variable.data.fget, _ignore)  # type: ignore[attr-defined]


class Backend(BackendEntrypoint):
    """It claims no file, and so is used only when it is named."""

    description = "Opens a Zarr, N5, HDF5 or npz group as lazy slabwise arrays"

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: Any = None,
        group: str | None = None,
        storage_options: Any = None,
    ) -> Any:
        from slabwise.array.groups.group import open_group

        found = open_group(filename_or_obj, group, storage_options=storage_options)
        dropped = [drop_variables] if isinstance(drop_variables, str) else [*(drop_variables or ())]
        dataset = found[[key for key in found if key not in dropped]].to_xarray()
        for name in dataset.variables.keys() - dataset.xindexes.keys():
            dataset.variables[name].__class__ = _Opened
        return dataset
