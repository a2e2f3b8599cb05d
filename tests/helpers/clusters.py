"""A Dask cluster whose worker is in this process, so that `sw.counters` counts its reads."""

import pytest


@pytest.fixture(scope="module")
def nearby_cluster(tmp_path_factory):
    import dask
    import distributed

    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    settings |= {"local_directory": str(tmp_path_factory.mktemp("dask")), "protocol": "tcp"}
    with dask.config.set({"distributed.worker.profile.enabled": False}):
        local = distributed.LocalCluster(
            n_workers=1, threads_per_worker=2, processes=False, **settings
        )
    with local, distributed.Client(local, set_as_default=False) as client:
        yield client
