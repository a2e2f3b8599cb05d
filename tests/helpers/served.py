"""Servers that end with their test, a plain HTTP client, and a real browser."""

import http.client
import json
import shutil
import time
import urllib.parse
from typing import NamedTuple

import numpy as np
import pytest
import zarr
from support import require_program

import slabwise as sw

CONTIGS, SAMPLES = ["chr1", "chr2"], ["NA001", "NA002", "HG 3", "<b>4</b>", "HG005"]


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        assert self.status == 200, self.body
        return json.loads(self.body)


def ask(url, method="GET", **headers):
    """Sends a request, and gives its connection without waiting for the answer."""
    parts = urllib.parse.urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=60)
    target = parts.path + (f"?{parts.query}" if parts.query else "")
    connection.request(method, target, headers={k.replace("_", "-"): v for k, v in headers.items()})
    return connection


def answer_of(connection):
    try:
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read())
    finally:
        connection.close()


def fetch(url, method="GET", **headers):
    return answer_of(ask(url, method, **headers))


def wait_until(is_done):
    deadline = time.monotonic() + 60
    while not (found := is_done()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def cohort(count=130):
    """A VCF Zarr that zarr itself wrote, with a variant every ten bases, and its fields."""
    rng = np.random.default_rng(0)
    calls = rng.integers(-1, 3, (count, len(SAMPLES), 2), "i1")
    calls[::7, 1, 1] = -2
    fields = {
        "call_genotype": (calls, ["variants", "samples", "ploidy"]),
        "call_genotype_phased": (rng.random(calls.shape[:2]) < 0.5, ["variants", "samples"]),
        "variant_contig": ((np.arange(count) >= 30).astype("i1"), ["variants"]),
        "variant_position": (np.arange(count, dtype="i4") * 10 + 1000, ["variants"]),
        "variant_allele": (np.array([["A", "C", "GT"]] * count, "T"), ["variants", "alleles"]),
        "contig_id": (np.array(CONTIGS, "T"), ["contigs"]),
        "sample_id": (np.array(SAMPLES, "T"), ["samples"]),
    }
    root = zarr.open_group("cohort.vcz", attributes={"source": "a test"})
    for key, (values, names) in fields.items():
        root.create_array(key, data=values, chunks=(16, *values.shape[1:]), dimension_names=names)
    return sw.open_group("cohort.vcz"), {key: values for key, (values, _) in fields.items()}


def call_texts(fields, rows, columns):
    """As a VCF file has them."""

    def text(row, column):
        alleles = [str(a).replace("-1", ".") for a in fields["call_genotype"][row, column]]
        mark = "|" if fields["call_genotype_phased"][row, column] else "/"
        return mark.join(allele for allele in alleles if allele != "-2")

    return [[text(row, column) for column in columns] for row in rows]


@pytest.fixture
def serve():
    servers = []

    def start(*arrays, **named):
        servers.append(sw.serve(*arrays, block=False, **named))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture(scope="module")
def _chromium():
    require_program("chromium")
    from playwright.sync_api import sync_playwright

    # Without a graphics card, WebGL needs these. No name resolves, so nothing leaves loopback.
    flags = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def page(_chromium):
    """A tab, which fails the test if a script does, or if it asks for anything but loopback."""
    context, faults = _chromium.new_context(viewport={"width": 900, "height": 640}), []
    context.set_default_timeout(60_000)
    context.on("weberror", lambda error: faults.append(error.error.stack))
    own = ("http://127.0.0.1:", "http://localhost:", "blob:", "data:")
    context.on("request", lambda sent: sent.url.startswith(own) or faults.append(sent.url))
    yield context.new_page()
    context.close()
    assert not faults
