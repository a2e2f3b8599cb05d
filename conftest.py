"""Every test and doctest runs in an empty folder, with default settings and an empty cache."""

import os

import pytest
from hypothesis import HealthCheck, settings

import slabwise as sw

_QUIET = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("seeded", max_examples=300, derandomize=True, **_QUIET)
settings.register_profile("long", max_examples=5000, derandomize=False, **_QUIET)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


@pytest.fixture(autouse=True)
def _isolated(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("SLABWISE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SLABWISE_SCRATCH", str(tmp_path_factory.mktemp("scratch")))
    sw.clear_cache()
