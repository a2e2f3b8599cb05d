"""Finding a device, checking it, and doing without one."""

import functools
import multiprocessing
import os
import re
import sys
import warnings

import numpy as np
import pytest
from command import slabwise
from on_device import NAMES
from scipy import ndimage
from support import assert_same, noise, run_python

import slabwise as sw
from slabwise.cli.commands import devices
from slabwise.kernels.devices import checks, choosing, cuda, opencl
from slabwise.kernels.devices import device as base


def test_a_device_is_chosen_by_number_or_model_and_an_absent_one_raises(first):
    back_end = first.name.split(":")[0]
    for name in (back_end.upper(), f"{back_end}: {first.device.model[:5]}"):
        with sw.options(device=name):
            assert choosing.device_in_force() is first.device
    for name in (f"{back_end}:99", f"{back_end}:abacus"):
        with pytest.raises(ValueError, match=f"there is no device {name}: {first.name} is "):
            sw.options(device=name)
    with pytest.raises(ValueError, match="device: 'gpu' is not cpu, auto, opencl or cuda"):
        sw.options(device="gpu")
    assert sw.options().device == "cpu"


@pytest.mark.parametrize(("name", "module"), [("opencl", "pyopencl"), ("cuda", "cupy")])
def test_a_missing_library_says_what_to_install(name, module, monkeypatch):
    back_end = {"opencl": opencl, "cuda": cuda}[name]
    monkeypatch.setattr(choosing, "devices_of", lambda *_: back_end.find())
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install 'slabwise\[{name}\]'"):
        sw.options(device=name)
    monkeypatch.setenv("SLABWISE_DEVICE", name)
    with pytest.raises(ModuleNotFoundError):
        sw.zoom(np.ones(9), 2).compute()


def test_a_missing_driver_says_what_to_install(monkeypatch):
    if not any(name.startswith("opencl") for name in NAMES):
        pytest.skip("no OpenCL")
    os.mkdir("none")
    monkeypatch.setenv("OCL_ICD_VENDORS", os.path.abspath("none"))
    monkeypatch.setenv("POCL_DEVICES", "none")
    script = (
        "import slabwise as sw\ntry: sw.options(device='opencl')\nexcept OSError as e: print(e)"
    )
    assert "install the OpenCL driver" in run_python(script).stdout


def test_a_pocl_that_does_not_know_the_processor_says_what_to_install(monkeypatch):
    if not any("Portable" in choosing.device_named(name).model for name in NAMES):
        pytest.skip("no PoCL")
    import pyopencl as cl

    def refuse(*_):
        raise cl.RuntimeError("error: unknown target CPU 'generic'")

    pocl = [each for each in cl.get_platforms() if each.name.startswith("Portable")]
    monkeypatch.setattr(cl, "get_platforms", lambda: pocl)
    monkeypatch.setattr(cl.Program, "build", refuse)
    with pytest.raises(OSError, match=r"too old to know this processor.*pocl-cpu"):
        opencl.find()


def _zoom_and_report(pipe):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pipe.send((sw.zoom(np.arange(9.0), 2).compute(), [str(w.message) for w in caught]))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_forked_child_says_that_it_uses_the_cpu(first):
    context = multiprocessing.get_context("fork")
    mine, theirs = context.Pipe()
    with sw.options(device=first.name):
        (child := context.Process(target=_zoom_and_report, args=[theirs], daemon=True)).start()
    assert mine.poll(60)
    values, (message,) = mine.recv()
    child.join()
    assert_same(values, sw.zoom(np.arange(9.0), 2).compute())
    assert "cannot be used after a fork" in message


def test_the_commands(first):
    listing = slabwise("devices")
    assert f"{first.name:<10}{first.device.model}" in listing
    assert listing.count("agrees with the CPU") >= 9
    np.save("a.npy", mask := noise((20, 30), "?"))
    assert f"label, on {first.name}" in slabwise(
        "label", "a.npy", "b.npy", "--device", first.name, "--explain"
    )
    slabwise("label", "a.npy", "b.npy", "--device", first.name)
    assert_same(np.load("b.npy"), ndimage.label(mask)[0])


@pytest.fixture
def anew(first, monkeypatch):
    """Finds the devices again, so that they have compiled nothing yet, and takes them for GPUs."""

    @functools.cache
    def found(back_end, *_):
        listed = {"opencl": opencl, "cuda": cuda}[back_end].find()
        for device in listed:
            device.is_gpu = True
        return listed

    for module in (choosing, devices):
        monkeypatch.setattr(module, "devices_of", found)
    choosing._best_device.cache_clear()
    yield
    choosing._best_device.cache_clear()


def change_source(monkeypatch, old, new):
    source_of = base.source_of
    monkeypatch.setattr(base, "source_of", lambda *given: source_of(*given).replace(old, new))


def test_the_check_notices_a_wrong_kernel(anew, monkeypatch, capsys):
    change_source(monkeypatch, "> limits", ">= limits")
    with pytest.raises(OSError, match=r"\d checks? failed"):
        devices.devices()
    assert "balls: DIFFERS" in capsys.readouterr().out


def test_a_compiler_that_fuses_is_caught_and_auto_leaves_its_device_out(anew, monkeypatch, capsys):
    change_source(monkeypatch, "FP_CONTRACT OFF", "FP_CONTRACT ON")
    monkeypatch.setattr(cuda, "OPTIONS", ())
    # Only these two, since every kernel would be compiled again.
    monkeypatch.setattr(checks, "_CHECKS", {n: checks._CHECKS[n] for n in ("arithmetic", "filter")})
    with pytest.raises(OSError, match="checks failed"):
        devices.devices()
    listing = capsys.readouterr().out
    assert re.search("arithmetic: DIFFERS .*; its compiler fuses multiplications with add", listing)
    assert "filter: DIFFERS" in listing
    with pytest.warns(UserWarning, match="is left out, as it fails the check of arithmetic"):
        auto = sw.options(device="auto")
    with auto:
        assert choosing.device_in_force() is None


def test_auto_takes_a_gpu_that_passes_its_check(anew):
    values = noise((9, 20), "f4")
    with sw.options(device="auto"), sw.counters() as counted:
        assert_same(sw.gaussian_filter(values, 1), ndimage.gaussian_filter(values, 1))
        assert sw.options().device == "auto"
    assert counted.bytes_from_device == values.nbytes


def test_auto_takes_the_cpu_without_a_gpu_or_a_library(monkeypatch):
    if any(choosing.device_named(name).is_gpu for name in NAMES):
        pytest.skip("there is a GPU")
    with sw.options(device="auto"):
        assert choosing.device_in_force() is None
    monkeypatch.setenv("SLABWISE_DEVICE", "auto")
    script = "import sys; sys.modules.update(pyopencl=None, cupy=None); import slabwise as sw\n"
    assert (
        run_python(f"{script}print(sw.zoom([1, 3], 2, order=0).compute())").stdout == "[1 1 3 3]\n"
    )
