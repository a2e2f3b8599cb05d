"""On Windows, skips a test at the moment when it asks for something that is not to be had there."""

import multiprocessing
import os
import sys

import pytest


def _context(method=None, get_context=multiprocessing.get_context):
    if method in ("fork", "forkserver"):
        pytest.skip("Windows cannot fork")
    return get_context(method)


def _link(*arguments, **keywords):
    pytest.skip("Windows lets few users make symbolic links, and Wine only pretends to")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    if sys.platform != "win32":
        return (yield)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multiprocessing, "get_context", _context)
        patch.setattr(os, "symlink", _link)
        try:
            return (yield)
        except ModuleNotFoundError as error:
            if any(name in str(error) for name in ("bio2zarr", "pysam", "pyvips")):
                pytest.skip("the libraries for VCF, and pyvips, have no wheels for Windows")
            raise
