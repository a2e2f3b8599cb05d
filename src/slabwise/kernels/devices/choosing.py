"""Finds the device for a name such as "opencl:1,float32", and raises if there is none."""

from __future__ import annotations

import functools
import importlib
import sys
import threading
from typing import TYPE_CHECKING

from slabwise.geometry.messages.warning import warn
from slabwise.runtime.options import DEVICE_NAME, setting
from slabwise.runtime.process_local import ProcessLocal, after_fork

if TYPE_CHECKING:
    from slabwise.kernels.devices.device import Device

BACK_ENDS = ("opencl", "cuda")

_found: dict[tuple[str, bool], list[Device]] = {}
_inherited: set[str] = set()
_lock, _choosing_lock = ProcessLocal(threading.Lock), ProcessLocal(threading.Lock)


def _note_inherited_drivers() -> None:
    _warn_of_fork.cache_clear()
    _best_device.cache_clear()
    _inherited.update(back_end for back_end, _ in _found)
    if "pyopencl" in sys.modules:
        _inherited.add("opencl")


after_fork(_note_inherited_drivers)


def is_inherited(name: str) -> bool:
    """Whether the driver was started before a fork. Using it would then hang or fail."""
    return name.startswith(tuple(_inherited))


def devices_of(back_end: str, allows_float64: bool = True) -> list[Device]:
    with _lock.get():
        if (back_end, allows_float64) not in _found:
            found = importlib.import_module(f"slabwise.kernels.devices.{back_end}").find()
            for device in [] if allows_float64 else found:
                device.has_float64, device.name = False, f"{device.name},float32"
            _found[back_end, allows_float64] = found
        return _found[back_end, allows_float64]


def device_named(name: str) -> Device | None:
    """The device with this name. None means the CPU."""
    if name == "auto":
        with _choosing_lock.get():
            return _best_device()
    if name == "cpu" or is_inherited(name):
        return None
    match = DEVICE_NAME.fullmatch(name)
    assert match
    back_end, which = match[1], match[2] or "0"
    devices = devices_of(back_end, not match[3])
    for number, device in enumerate(devices):
        if which == str(number) or (not which.isdecimal() and which in device.model.lower()):
            return device
    listing = "; ".join(f"{device.name} is {device.model}" for device in devices)
    raise ValueError(f"there is no device {name}: {listing}")


@functools.cache
def _best_device() -> Device | None:
    """The first GPU that gives the CPU's results. One without float64 would not."""
    from slabwise.kernels.devices.checks import faults_of

    for back_end in ("cuda", "opencl"):
        try:
            devices = [] if is_inherited(back_end) else devices_of(back_end)
        except (ImportError, OSError):
            continue
        for device in (own for own in devices if own.is_gpu and own.has_float64):
            faults = (f"{name}: {fault}" for name, fault in faults_of(device) if fault)
            if not (fault := next(faults, None)):
                return device
            warn(f"{device.name} ({device.model}) is left out, as it fails the check of {fault}")
    return None


def device_in_force() -> Device | None:
    """The device that `sw.options` has chosen. None means the CPU."""
    if is_inherited(name := setting("device")):
        _warn_of_fork(name)
    return device_named(name)


@functools.cache
def _warn_of_fork(name: str) -> None:
    warn(
        f"{name} cannot be used after a fork, so this process uses the CPU; to use the device, "
        'start processes with multiprocessing_context="spawn"'
    )
