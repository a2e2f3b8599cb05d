"""`slabwise devices`."""

from typing import Annotated

import typer

from slabwise.geometry.messages.text import counted, format_bytes, printable
from slabwise.kernels.devices.checks import faults_of
from slabwise.kernels.devices.choosing import BACK_ENDS, devices_of
from slabwise.runtime.options import setting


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
            for name, fault in faults_of(device) if check else ():
                print(f"{'':<10}{name}: {printable(fault or 'agrees with the CPU')}", flush=True)
                if fault:
                    failures += 1
    if failures:
        raise OSError(f"{counted(failures, 'check')} failed")
