"""A virtual screen, and real napari windows on it."""

import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

import slabwise as sw


@pytest.fixture(scope="session")
def _screen():
    """The name of a display. Where there is no X server to start, the desktop is used."""
    if sys.platform != "linux":
        yield ""
        return
    if not shutil.which("Xvfb"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the viewer's tests need Xvfb")
    # Qt would end this process if the server went first, so the server waits for Qt to go.
    command = "Xvfb -displayfd 1 -screen 0 1280x900x24 -nolisten tcp -noreset"
    watched = f"exec 3<&0; {command} & (read _ <&3; kill $!) &"
    pipe = subprocess.PIPE
    with subprocess.Popen(["sh", "-c", watched], stdin=pipe, stdout=pipe, text=True) as shell:
        os.dup(shell.stdin.fileno())
        number = shell.stdout.readline().strip()
    yield f":{number}"


@pytest.fixture
def display(_screen, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DISPLAY", _screen)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    for name in ("XDG_CONFIG_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path_factory.getbasetemp() / name))
    yield
    if "napari" in sys.modules:
        from slabwise.viewer.layers.planes import prefetcher

        prefetcher.get().flush()
        sys.modules["napari"].Viewer.close_all()


def run_until(is_done, limit_s=30):
    """Lets Qt work."""
    from qtpy.QtWidgets import QApplication

    deadline = time.monotonic() + limit_s
    while not is_done():
        assert time.monotonic() < deadline
        QApplication.processEvents()
        time.sleep(0.005)


def view(*arrays, **named):
    return sw.view(*arrays, block=False, **named)


def colours_at(viewer, points):
    """What the screen shows at world coordinates."""
    picture, camera = viewer.screenshot(flash=False), viewer.scene.camera
    signs = [1 if str(way) in ("down", "right") else -1 for way in camera.orientation2d]
    places = (np.array(points) - camera.center[-2:]) * camera.zoom * signs
    rows, columns = np.moveaxis(places + np.divide(picture.shape[:2], 2), -1, 0).astype(int)
    return picture[rows, columns, :3].astype(int)
