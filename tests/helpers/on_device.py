"""The devices that are present, and a spy that runs expressions on one of them."""

import contextlib
import itertools

import numpy as np
from support import assert_same

import slabwise as sw
from slabwise.graph import device_chains
from slabwise.kernels.devices import choosing
from slabwise.kernels.devices.session import Session


def _present():
    for back_end, allows_float64 in itertools.product(choosing.BACK_ENDS, (True, False)):
        with contextlib.suppress(ImportError, OSError):
            yield from (found.name for found in choosing.devices_of(back_end, allows_float64))


NAMES = list(_present())


class Spy:
    """Notes which kernels ran, and which nodes were filled on the device."""

    def __init__(self, name, monkeypatch):
        self.name, self.device = name, choosing.device_named(name)
        self.is_simulated = "Oclgrind" in self.device.model
        self.kernels, self.declined = [], []
        launch, fill = Session.launch, device_chains._Held.fill

        def noting(session, program, kernel, *arguments):
            self.kernels.append(kernel)
            launch(session, program, kernel, *arguments)

        def watching(held, step, *arguments):
            fill(held, step, *arguments)
            if step not in held.there:
                self.declined.append(step.node)

        monkeypatch.setattr(Session, "launch", noting)
        monkeypatch.setattr(device_chains._Held, "fill", watching)

    def seeds(self, count):
        """The simulator is a thousand times slower than a device, so it gets every seventh case."""
        return range(0, count, 7 if self.is_simulated else 1)

    def __call__(self, lazy, kernel=None, **settings):
        self.kernels.clear()
        self.declined.clear()
        with sw.options(device=self.name, **settings), sw.counters() as self.counted:
            result = lazy.compute()
        assert kernel in self.kernels if kernel else self.kernels or not result.any()
        return result

    def check(self, lazy, is_exact=False, kernel=None, **settings):
        """The same bits as the CPU's, or without float64 the manual's tolerance."""
        found, expected = self(lazy, kernel, **settings), lazy.compute()
        if self.device.has_float64 or is_exact:
            assert_same(found, expected)
        else:
            allowed = 1e-5 * np.nanmax(np.abs(expected)) if expected.dtype.kind == "f" else 1
            assert found.dtype == expected.dtype
            np.testing.assert_allclose(found.astype(float), expected, 0, allowed)
