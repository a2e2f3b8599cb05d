"""`slabwise view --follow`, in real napari."""

import numpy as np
import pytest
from screens import colours_at, run_until

import slabwise as sw
from slabwise.cli.main import app
from slabwise.viewer import levels

pytestmark = pytest.mark.usefixtures("display")


def frames(start, stop):
    values = np.arange(start, stop, dtype="u1")[:, None, None] * 20 + 130
    return sw.asarray(np.tile(values, (1, 40, 60)), axes="tyx")


def test_the_slider_grows_and_stays_on_the_newest_frame_unless_it_was_moved(monkeypatch):
    import napari

    monkeypatch.setattr(napari, "run", lambda force: None)
    # From the fourth frame on, the movie needs another level.
    monkeypatch.setattr(levels, "_MOST_VOXELS", 3 * 40 * 60)
    frames(0, 1).save("live.zarr", append="t")
    sw.zeros((40, 60), "u1", axes="yx").save("mask.tif")
    app(["view", "live.zarr", "--follow", "--labels", "mask.tif"], standalone_mode=False)
    viewer = napari.current_viewer()

    def shown():
        return colours_at(viewer, [(10, 30)])[0, 0]

    frames(1, 3).save("live.zarr", append="t")
    run_until(lambda: (viewer.dims.nsteps[0], viewer.dims.current_step[0], shown()) == (3, 2, 170))
    viewer.dims.set_current_step(0, 1)
    viewer.layers[0].contrast_limits = 0, 200
    frames(3, 6).save("live.zarr", append="t")
    run_until(lambda: viewer.dims.nsteps[0] == 6 and abs(shown() - 150 * 255 / 200) < 2)
    assert [layer.name for layer in viewer.layers] == ["live", "mask"]
    viewer.dims.set_current_step(0, 3)
    run_until(lambda: abs(shown() - 190 * 255 / 200) < 2)
