"""An HTTP server and an S3 server on loopback."""

import contextlib
import functools
import http.server
import os
import re
import threading
import time
import uuid

import pytest


class Handler(http.server.SimpleHTTPRequestHandler):
    """Python's own file server, with ranges and with faults to order."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def end_headers(self):
        for name, value in self.server.extra_headers.items():
            self.send_header(name, str(value))
        super().end_headers()

    def do_GET(self):
        server = self.server
        with server.lock:
            server.requests.append(self.path)
            server.under_way += 1
            server.most_at_once = max(server.most_at_once, server.under_way)
            server.lock.notify_all()
            if "/c/" in self.path:
                server.lock.wait_for(lambda: server.most_at_once >= server.crowd, 20)
        time.sleep(server.delay_s)
        with server.lock:
            server.under_way -= 1
        with contextlib.suppress(ConnectionError):
            self.answer(server.fault(self.path), self.translate_path(self.path))

    def do_HEAD(self):
        self.server.heads.append(self.path)
        path = self.translate_path(self.path)
        if self.server.fault(self.path) or not os.path.isfile(path):
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(os.path.getsize(path)))
        self.send_header("ETag", str(os.stat(path).st_mtime_ns))
        return self.end_headers()

    def answer(self, fault, path):
        wanted = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if isinstance(fault, int):
            return self.send_error(fault)
        if fault == "silence":
            return None
        if os.path.isdir(path) and not self.server.lists:
            return self.send_error(404)
        if not (wanted and self.server.has_ranges and os.path.isfile(path)):
            return super().do_GET()
        with open(path, "rb") as file:
            data = file.read()
        start = int(wanted[1]) if wanted[1] else max(len(data) - int(wanted[2]), 0)
        part = data[start : int(wanted[2]) + 1 if wanted[1] and wanted[2] else None]
        if not part:
            return self.send_error(416)
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{start + len(part) - 1}/{len(data)}")
        self.send_header("Content-Length", str(len(part)))
        self.send_header("ETag", str(os.stat(path).st_mtime_ns))
        self.end_headers()
        self.close_connection = fault == "cut"
        with self.server.lock:
            self.server.bytes_sent += len(part)
        self.wfile.write(part[: len(part) // 2] if fault == "cut" else part)
        return None


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128
    block_on_close = False
    has_ranges = lists = True
    delay_s = under_way = most_at_once = bytes_sent = 0
    crowd = 0
    """No chunk is sent until this many requests have been under way at once."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), functools.partial(Handler, directory=os.getcwd()))
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock, self.requests, self.heads = threading.Condition(), [], []
        self.extra_headers = {}
        self.fault = lambda path: None

    def handle_error(self, request, address):
        pass


@pytest.fixture
def web():
    """Serves the test's folder."""
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def s3_endpoint():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


class Bucket:
    def __init__(self, endpoint):
        self.name = uuid.uuid4().hex
        self.url, self.options = f"s3://{self.name}", {"endpoint_url": endpoint}
        import boto3

        self.client = boto3.client("s3", endpoint_url=endpoint)
        self.client.create_bucket(Bucket=self.name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def objects(self):
        found = self.client.list_objects_v2(Bucket=self.name).get("Contents", [])
        return {item["Key"]: item["ETag"] for item in found}


@pytest.fixture
def credentials(monkeypatch):
    """Dummies, and no place but the environment to look for others."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": "dummy",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": os.devnull,
        "SHARED_CREDENTIALS_FILE": os.devnull,
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)


@pytest.fixture
def bucket(credentials, s3_endpoint):
    return Bucket(s3_endpoint)
