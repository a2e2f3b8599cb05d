"""The order and the sharing of the server's work, its failures, and its start and end."""

import contextlib
import os
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numcodecs
import numpy as np
import pytest
import zarr
from command import slabwise
from scipy import ndimage
from served import answer_of, ask, cohort, fetch, wait_until
from support import Chunked, assert_same, noise, stored, write_zarr

import slabwise as sw
from slabwise.geometry.tuning import tuning
from slabwise.server import work

FRAMES = np.arange(6, dtype="u1")[:, None, None] + np.zeros((6, 8, 8), "u1")


class Gated:
    """Frames that are read only once the test opens the gate. It lists those that were begun."""

    def __init__(self, values=FRAMES, chunks=(1, 8, 8)):
        self.gate, self.begun = threading.Event(), []
        self.array = sw.asarray(Chunked(values, chunks, self._read), axes="tyx")

    def _read(self, box):
        self.begun.append(box[0].start)
        assert self.gate.wait(60)


def waiters(server):
    return sum(each.waiters for each in list(server._workers._works.values()))


def frame_url(server, frame, name="0"):
    return f"{server.zarr2_urls[name]}/0/{frame}/0/0"


def decoded(answer, like):
    assert answer.status == 200, answer.body
    return np.frombuffer(numcodecs.Blosc().decode(answer.body), like.dtype).reshape(like.shape)


@pytest.mark.parametrize(("patience_s", "order"), [(3600, [0, 4, 3, 1]), (0, [0, 4, 1, 3])])
def test_the_newest_goes_first_equal_ones_share_and_a_dropped_one_is_not_computed(
    serve, monkeypatch, patience_s, order
):
    monkeypatch.setattr(tuning, "patience_s", patience_s)
    source, frames, connections = Gated(), [0, 1, 2, 3, 1, 4], []
    with sw.options(workers=1):
        server = serve(source.array)
        for count, frame in enumerate(frames, 1):
            connections.append(ask(frame_url(server, frame)))
            wait_until(lambda count=count: waiters(server) == count and source.begun)
        # One of the two clients of frame 1 hangs up, and the only one of frame 2.
        for _ in range(2):
            connections.pop(1).close()
            frames.pop(1)
        wait_until(lambda: waiters(server) == 4)
        source.gate.set()
        for frame, connection in zip(frames, connections):
            assert_same(decoded(answer_of(connection), FRAMES[0]), FRAMES[frame])
        assert_same(decoded(fetch(frame_url(server, 3)), FRAMES[0]), FRAMES[3])
    assert source.begun == order


def test_running_work_is_cancelled_when_its_client_hangs_up(serve, small_regions):
    values, is_slow = noise((64, 64)), True
    source = Chunked(values, (4, 4), lambda box: time.sleep(0.3 if is_slow else 0))
    with sw.options(workers=2):
        url = f"{(server := serve(source)).zarr2_urls['0']}/0/0/0"
        with contextlib.closing(ask(url)):
            wait_until(lambda: source.asked)
        wait_until(lambda: not server._workers._works)
    assert len(source.asked) < 256
    is_slow = False
    assert_same(decoded(fetch(url), values), values)


def test_a_barrier_runs_once_with_its_progress_and_holds_up_nothing_else(serve, monkeypatch):
    monkeypatch.setattr(work, "PATIENCE_S", 0.05)
    source = Gated()
    server = serve(
        source.array.cumsum(0, "u1").max() - sw.asarray(FRAMES, axes="tyx"), other=FRAMES
    )
    with contextlib.closing(ask(frame_url(server, 0))):
        (running,) = wait_until(lambda: fetch(f"{server.url}api/status").json()["running"])
    assert (running["name"], running["label"].split()[0]) == ("0", "computing")
    assert "(" in running["label"]
    connections = [ask(frame_url(server, frame)) for frame in range(1, 6)]
    assert_same(decoded(fetch(frame_url(server, 2, "other")), FRAMES[0]), FRAMES[2])
    # Neuroglancer asks again, and needs its connections for the other layers meanwhile.
    assert fetch(f"{server.url}views/of-0/planes/0/0/c/0/0/0").status == 503
    source.gate.set()
    for frame, connection in enumerate(connections, 1):
        assert_same(decoded(answer_of(connection), FRAMES[0]), 15 - FRAMES[frame])
    sw.clear_cache()
    assert_same(sw.open(server.urls["0"]), 15 - FRAMES)
    assert sorted(source.begun) == list(range(6))


def test_a_function_s_frame_serves_all_planes_levels_and_versions(serve):
    values, calls = noise((1, 3, 8, 300)), []
    flipped = sw.map_frames(
        lambda frame: calls.append(1) or frame[::-1], sw.asarray(values, axes="tzyx"), dtype="u2"
    )
    server = serve(flipped)
    assert_same(zarr.open_array(f"{server.urls['0']}/0", mode="r")[...], values[:, ::-1])
    assert_same(sw.open(server.zarr2_urls["0"], level=1), values[:, ::-2, ::2, ::2])
    assert len(calls) == 1


@pytest.mark.parametrize("error", [ZeroDivisionError, FileNotFoundError, SystemExit])
def test_a_failed_chunk_is_a_500_and_the_server_lives(serve, caplog, error):
    def fussy(frame):
        if frame.max() == 2 and is_fussy:
            raise error("no <i>twos</i>")
        return frame

    is_fussy, server = True, serve(sw.map_frames(fussy, sw.asarray(FRAMES, axes="tyx"), dtype="u1"))
    for _ in range(2):
        failed = fetch(frame_url(server, 2), Origin="http://localhost:1")
        assert (failed.status, failed.headers["Access-Control-Allow-Origin"]) == (500, "*")
        assert failed.body.startswith(f"{error.__name__}: no <i>twos</i>".encode())
    (failure,) = fetch(f"{server.url}api/status").json()["failures"]
    assert (failure["name"], failure["count"], caplog.text.count("in fussy")) == ("0", 2, 1)
    with pytest.raises(Exception, match="500"):
        zarr.open_array(f"{server.urls['0']}/0", mode="r")[2]
    is_fussy = False
    assert_same(sw.open(server.urls["0"]), FRAMES)


def test_many_clients_of_which_some_hang_up_get_the_right_chunks(serve):
    values = noise((40, 64, 64))
    source = stored(values, (7, 20, 20)).with_meta(axes="zyx")
    expected = {"0": ndimage.uniform_filter(values, 3), "1": ndimage.label(values > 50_000)[0]}

    def client(seed):
        rng = random.Random(seed)
        for _ in range(8):
            name, plane = rng.choice("01"), rng.randrange(40)
            connection, right = ask(frame_url(server, plane, name)), expected[name][plane]
            if rng.random() < 0.3:
                connection.close()
            else:
                assert_same(decoded(answer_of(connection), right), right)

    with sw.options(memory="8MB"), ThreadPoolExecutor(64) as pool:
        server = serve(sw.uniform_filter(source, 3), sw.label(source > 50_000))
        list(pool.map(client, range(64)))
    assert fetch(f"{server.url}api/status").json()["failures"] == []


def assert_is_free(port):
    socket.create_server(("127.0.0.1", port)).close()


def test_closing_answers_those_who_wait_and_frees_the_port(serve):
    source, threads = Gated(), set(threading.enumerate())
    server = serve(source.array, noise((1024, 1024)))
    port, waiting = urlsplit(server.url).port, ask(frame_url(server, 0))
    with pytest.raises(OSError, match=f"the port {port} is in use; choose another"):
        sw.serve(FRAMES, port=port, block=False)
    wait_until(lambda: source.begun)
    with socket.create_connection(("127.0.0.1", port)) as stalled:
        # It asks for much, and takes nothing.
        path = urlsplit(server.urls["1"]).path
        stalled.sendall(f"GET {path}/0/c/0/0 HTTP/1.1\r\nHost: localhost\r\n\r\n".encode() * 20)
        stalled.recv(1)
        server.close()
    assert answer_of(waiting).status == 503
    assert_same(sw.open(serve(FRAMES, port=port).urls["0"]), FRAMES)
    assert (repr(server), server._repr_html_()) == ("A closed slabwise server", None)
    source.gate.set()
    wait_until(lambda: sum(t.name == "slabwise" for t in set(threading.enumerate()) - threads) == 1)


def test_a_forked_child_does_not_keep_the_port(serve):
    server, (reader, writer) = serve(FRAMES), os.pipe()
    if not (child := os.fork()):
        os.read(reader, 1)
        os._exit(0)
    try:
        server.close()
        assert_is_free(urlsplit(server.url).port)
    finally:
        os.write(writer, b"x")
        os.waitpid(child, 0)
        os.close(reader), os.close(writer)


def test_another_host_is_warned_of_before_anything_listens():
    # Warnings are errors here, so this never listens.
    with pytest.raises(UserWarning, match=r"the only lock, and the traffic is not encrypted"):
        sw.serve(FRAMES, host="0.0.0.0", block=False)


def test_on_another_host_its_names_and_any_address_pass():
    from slabwise.server.guard import Guard

    def status(host):
        scope = {"headers": [(b"host", host.encode())], "path": "/secret/", "method": "GET"}
        refusal = Guard(None, "secret", "0.0.0.0")._refusal(scope)
        return refusal and refusal.status

    hosts = [f"{socket.gethostname()}:80", "192.0.2.1:80", "localhost", "example.invalid"]
    assert list(map(status, hosts)) == [None, None, None, 400]


@pytest.mark.parametrize(
    ("arrays", "named", "error", "message"),
    [
        ([], {}, TypeError, "needs an array"),
        ([FRAMES], {"0": FRAMES}, ValueError, "two things would be served as '0'"),
        ([FRAMES], {"spacing": (1, 2, 2)}, TypeError, "spacing= sets nothing"),
        ([FRAMES], {"port": 70_000}, ValueError, "from 0 to 65535"),
        ([FRAMES], {"host": ""}, TypeError, "host must be"),
        ([{"a": FRAMES}], {}, TypeError, "is a mapping"),
        (["absent.zarr"], {}, FileNotFoundError, "absent.zarr"),
    ],
)
def test_bad_arguments(arrays, named, error, message):
    with pytest.raises(error, match=message):
        sw.serve(*arrays, block=False, **named)


@pytest.mark.parametrize("how", ["command", "script"])
def test_it_prints_the_link_and_the_tunnel_and_ends_on_ctrl_c(how, tmp_path):
    write_zarr("host.zarr", FRAMES, (1, 8, 8))
    cohort()
    (tmp_path / "host.csv").write_text("y,x\n1,2\n")
    arguments = {
        "command": [
            "-m",
            "slabwise",
            "serve",
            "host.zarr",
            "cohort.vcz",
            "host.csv",
            "--labels",
            "host.zarr",
        ],
        "script": ["-c", "import slabwise as sw; sw.serve('host.zarr')"],
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments[how]], **pipes) as process:
        try:
            link, tunnel, _ = (process.stdout.readline() for _ in range(3))
            port = urlsplit(url := link.split()[-1]).port
            assert re.search(rf"ssh -N -L {port}:127\.0\.0\.1:{port} \S+$", tunnel)
            items = fetch(f"{url}api/items").json()
            assert_same(sw.open(url + items[0]["path"]), FRAMES)
            if how == "command":
                kinds = {
                    "host": "image",
                    "cohort": "genotypes",
                    "host 2": "table",
                    "host 3": "labels",
                }
                assert {item["name"]: item["kind"] for item in items} == kinds
                remedy = "choose another, or leave --port out"
                said = slabwise("serve", "host.zarr", "--port", port, status=1)
                assert said == f"slabwise: the port {port} is in use; {remedy}\n"
        finally:
            process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60) == ("", "")
    assert process.returncode == {"command": 128 + signal.SIGINT, "script": 0}[how]
    assert_is_free(port)
