"""From a name such as "opencl:1,float32" to a device. One that is absent raises."""

from __future__ import annotations

import importlib
import os
import re
import sys
import threading
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slabwise.devices.device import Device

BACK_ENDS = ("opencl", "cuda")
_NAME = re.compile(r"cpu|(opencl|cuda)(?::([^,]+))?(,float32)?")

_found: dict[tuple[str, bool], list[Device]] = {}
_inherited: set[str] = set()
_lock = threading.Lock()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _inherited.update(back_end for back_end, _ in _found)
    if "pyopencl" in sys.modules:
        _inherited.add("opencl")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def parse_name(value: Any) -> str:
    name = re.sub(r"\s*([:,])\s*", r"\1", str(value).strip().lower())
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{value!r} is not cpu, opencl or cuda, with perhaps a number or a part of a model's "
            "name, as in opencl:1 or opencl:radeon"
        )
    return name


def is_inherited(name: str) -> bool:
    """Whether the driver was started before a fork. Using it would then hang or fail."""
    return name.startswith(tuple(_inherited))


def devices_of(back_end: str, allows_float64: bool = True) -> list[Device]:
    with _lock:
        if (back_end, allows_float64) not in _found:
            found = importlib.import_module(f"slabwise.devices.{back_end}").find()
            for device in [] if allows_float64 else found:
                device.has_float64, device.name = False, f"{device.name},float32"
            _found[back_end, allows_float64] = found
        return _found[back_end, allows_float64]


def device_named(name: str) -> Device | None:
    """None for the CPU."""
    if name == "cpu" or is_inherited(name):
        return None
    match = _NAME.fullmatch(name)
    assert match
    back_end, which = match[1], match[2] or "0"
    devices = devices_of(back_end, not match[3])
    for number, device in enumerate(devices):
        if which == str(number) or (not which.isdecimal() and which in device.model.lower()):
            return device
    listing = "; ".join(f"{device.name} is {device.model}" for device in devices)
    raise ValueError(f"there is no device {name}: {listing}")
