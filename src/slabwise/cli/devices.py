"""`slabwise devices`."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import typer

import slabwise as sw
from slabwise.geometry.text import counted, format_bytes, printable
from slabwise.kernels.devices.choosing import BACK_ENDS, devices_of
from slabwise.kernels.devices.device import Device
from slabwise.runtime.options import setting

_FLOAT32_TOLERANCE = 1e-5


def devices(
    check: Annotated[bool, typer.Option(help="Compare a few results with the CPU's.")] = True,
) -> None:
    """List the devices that --device accepts, and check each against the CPU.

    Example: slabwise devices
    """
    print(f"{'cpu':<10}{counted(setting('workers'), 'worker')}")
    failures = 0
    for back_end in BACK_ENDS:
        try:
            found = devices_of(back_end)
        except (ImportError, OSError) as error:
            print(f"{back_end:<10}{printable(str(error))}")
            continue
        for device in found:
            real = "with" if device.has_float64 else "without"
            memory = format_bytes(device.memory_bytes)
            print(
                f"{device.name:<10}{printable(device.model)}; {memory}, {real} float64", flush=True
            )
            for name, fault in _checks(device) if check else ():
                print(f"{'':<10}{name}: {printable(fault or 'agrees with the CPU')}", flush=True)
                failures += bool(fault)
    if failures:
        raise OSError(f"{counted(failures, 'check')} failed")


def _checks(device: Device) -> Iterator[tuple[str, str | None]]:
    random = np.random.default_rng(0)
    values = random.random((20, 50, 90), np.float32)
    points = random.integers(0, values.shape, (60, 3))
    tolerance = 0 if device.has_float64 else _FLOAT32_TOLERANCE
    jobs: dict[str, Any] = {
        "balls": lambda: sw.balls(points, values.shape, 5, ids=True),
        "label": lambda: sw.label(values < 0.3),
        "zoom": lambda: sw.zoom(values, 1.3),
        "filter": lambda: sw.gaussian_filter(values, 1.5),
    }
    for name, job in jobs.items():
        with sw.options(device="cpu"):
            expected = job().compute()
        try:
            with sw.options(device=device.name):
                error = np.abs(job().compute() - expected).max()
        except (OSError, MemoryError) as failure:
            yield name, str(failure)
        else:
            yield name, None if error <= tolerance else f"DIFFERS from the CPU by {error:g}"
