"""The page and Neuroglancer in a real browser: their text, and their pixels."""

import io
import re
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
from PIL import Image
from playwright.sync_api import expect
from served import SAMPLES, call_texts, cohort, wait_until
from support import Chunked

import slabwise as sw
from slabwise.server import work

expect.set_options(timeout=60_000)
HOSTILE = "<img src=x onerror=\"document.title='run'\">"
_VIEW = """() => {
  const layers = window.viewer?.layerManager.managedLayers ?? [];
  if (!layers.length || !viewer.isReady()) return null;
  viewer.showAxisLines.value = viewer.showScaleBar.value = false;
  viewer.showDefaultAnnotations.value = false;
  const {width, height, x, y} = [...viewer.display.panels][0].element.getBoundingClientRect();
  return {...viewer.state.toJSON(), box: {width, height, x, y}};
}"""


class View:
    """Neuroglancer's first panel, once it has all that it wants to draw."""

    def __init__(self, page):
        self._page, element = page, page.wait_for_selector("iframe")
        self.state = element.content_frame().wait_for_function(_VIEW).json_value()
        outer, self._box = element.bounding_box(), self.state["box"]
        self._box["x"] += outer["x"]
        self._box["y"] += outer["y"]
        self.layers = [layer["name"] for layer in self.state["layers"]]

    def colours(self, voxels, steps=(1, 1)):
        """At (row, column) voxels. `steps` are their sizes, and negative along a flipped axis."""
        pixels = np.asarray(Image.open(io.BytesIO(self._page.screenshot(clip=self._box))), int)
        away = np.subtract(voxels, self.state["position"][-2:]) * steps
        places = np.rint(away / self.state["crossSectionScale"] + np.divide(pixels.shape[:2], 2))
        return pixels[tuple(places.astype(int).T)][:, :3]


def cells(page, selector="tbody tr"):
    rows = page.locator(selector)
    return rows.evaluate_all("rows => rows.map(row => [...row.cells].map(c => c.textContent))")


def test_the_page_lists_what_is_served_as_text_also_in_a_narrow_window(serve, page):
    image = sw.asarray(np.eye(32)[None], axes="cyx", spacing=(1, 0.5, 0.25), units="um")
    image = image.with_meta(channel_names=[HOSTILE], attrs={HOSTILE: 1})
    server = serve(cohort()[0], np.arange(3), **{HOSTILE: sw.gaussian_filter(image, 1)})
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.set_viewport_size({"width": 340, "height": 1600})
    page.goto(server.url)
    expect(page.locator("h2")).to_have_text(["0: cohort genotypes", "1 array", f"{HOSTILE} image"])
    card = page.locator("article").last
    for text in ("(1, 32, 32), float64", "c, y, x", "y 0.5 µm, x 0.25 µm", "gaussian_filter"):
        expect(card).to_contain_text(text)
    expect(card.locator("img")).to_have_js_property("naturalHeight", 256)
    assert (page.locator("img").count(), page.title()) == (1, "What is served · slabwise")
    assert page.locator("main").evaluate("main => main.scrollWidth <= main.clientWidth")
    card.get_by_role("button", name="Copy the Python").press("Enter")
    expect(card).to_contain_text("Copied")
    copied = eval(page.evaluate("navigator.clipboard.readText()"), {"slabwise": sw})
    assert np.array_equal(copied, sw.gaussian_filter(image, 1))
    page.goto(f"{server.url}?show=absent")
    expect(page.locator("main")).to_contain_text("Nothing is served as “absent”")
    server.close()
    expect(page.locator("#failures")).to_contain_text("The server does not answer")


def test_neuroglancer_draws_channels_labels_and_points_in_place_and_goes_to_a_row(serve, page):
    values = np.zeros((2, 2, 3, 64, 96))
    values[0, 0, 1, 8:24, 8:24] = values[0, 1, 1, 40:56, 8:24] = values[0, :, 1, 8:24, 64:80] = 900
    place = {"spacing": (30, 1, 2, 0.5, 0.5), "origin": (7, 0, 0.3, 100.2, -40)}
    movie = sw.asarray(values, axes="tczyx", units=("s", None, "um", "um", "um"), **place)
    # The labels are a flipped, coarser crop, in a dtype that Neuroglancer does not take.
    part = movie[:, 0, :, :, 48:][:, :, ::-2, ::2]
    labels = (part > 0).astype("i8") * 2**40
    spots = pd.DataFrame({"frame": [0, 1], "z": [1, 2], "y": [48, 30], "x": [72, 20.0]})
    server = serve(movie=movie, nuclei=labels.with_meta(kind="labels"), spots=spots)
    page.goto(server.url)
    page.get_by_role("link", name="Open in Neuroglancer").first.press("Enter")
    view = View(page)
    assert view.layers == ["movie 0", "movie 1", "nuclei", "spots"]
    assert view.state["position"] == [0, 1, 32, 48]
    assert [view.state["dimensions"][name] for name in "tx"] == [[30, "s"], [5e-7, "m"]]
    inside = [(8, 8), (23, 23), (40, 8), (55, 23)]
    outside = [
        (7, 16),
        (24, 16),
        (16, 7),
        (16, 24),
        (6, 72),
        (25, 72),
        (16, 61),
        (16, 81),
        (30, 20),
    ]
    expected = [[0, 255, 0]] * 2 + [[255, 0, 255]] * 2 + [[0, 0, 0]] * len(outside)
    wait_until(lambda: view.colours(inside + outside).tolist() == expected)
    # Both channels make white, which the label tints.
    tints = view.colours([(9, 65), (22, 78), (16, 72)])
    assert (tints == tints[0]).all()
    assert np.ptp(tints[0]) > 40
    assert tints.min() > 140
    ring = view.colours([(48, 72 + step) for step in np.linspace(-1.5, 1.5, 40)])
    assert (ring[:, :2].min(1) - ring[:, 2]).max() > 200

    page.goto(f"{server.url}?show=spots")
    page.locator("tbody tr").first.press("ArrowDown")
    page.keyboard.press("Enter")
    wait_until(lambda: View(page).state["position"] == [1, 2, 30, 20])
    page.locator("tbody tr").first.click()
    wait_until(lambda: View(page).state["position"] == [0, 1, 48, 72])
    assert len(View(page).layers) == 4


def test_a_scan_is_shown_as_radiologists_expect_in_three_views_with_its_mask(serve, page):
    values = np.full((40, 30, 10), -1000, "i8")
    values[30:, 20:], mask = 2**40, np.zeros(values.shape, bool)
    mask[:10, :10] = True
    scan = sw.asarray(values, axes="xyz").with_meta(affine=np.diag([1, 2, 3, 1.0]))
    server = serve(scan, sw.asarray(mask, like=scan))
    page.goto(f"{server.url}?show=1&layout=blocks")
    view = View(page)
    assert (view.state["layout"], view.layers) == ("4panel", ["0", "1"])
    page.get_by_role("link", name="One view").click()
    page.wait_for_url(re.compile("planes#!"))
    view = View(page)
    # The patient's right and front are at the top left.
    voxels, steps = [(25, 35), (25, 5), (5, 35), (5, 5)], (-2, -1)
    wait_until(lambda: view.colours(voxels, steps)[:3].tolist() == [[255] * 3, [0] * 3, [0] * 3])
    assert np.ptp(view.colours(voxels, steps)[3]) > 40


def test_the_genotype_browser_shows_a_region_s_calls_and_the_url_keeps_them(serve, page):
    group, fields = cohort()
    page.goto(serve(group).url)
    page.get_by_role("link", name="Browse the genotypes").press("Enter")
    expect(page.locator("th.sample")).to_have_text(SAMPLES)
    page.get_by_label("Region").fill("chr2:1,400-1,950")
    page.get_by_label("Samples", exact=True).fill("<b>4</b>, NA*")
    page.keyboard.press("Enter")
    expect(page.locator("main")).to_contain_text("1 to 50 of 56 variants")
    assert [row[4:] for row in cells(page)] == call_texts(fields, range(40, 90), [3, 0, 1])
    kinds = {"0/0": "ref", "0|1": "het", "2/1": "het", "1/1": "alt", "./1": "missing"}
    for call, kind in kinds.items():
        expect(page.get_by_role("cell", name=call, exact=True).first).to_have_class(f"call {kind}")
    page.get_by_role("button", name="Next variants").press("Enter")
    expect(page.locator("main")).to_contain_text("51 to 56 of 56 variants")
    expect(page.get_by_role("button", name="Next variants")).to_be_focused()
    page.reload()
    expect(page.locator("tbody tr")).to_have_count(6)
    assert cells(page)[0] == ["chr2", "1,900", "A", "C,GT", *call_texts(fields, [90], [3, 0, 1])[0]]
    for region, said in {"chr1:5-6": "No variants lie", "chr9": "no contig is named"}.items():
        page.get_by_label("Region").fill(region)
        page.keyboard.press("Enter")
        expect(page.locator(".state")).to_contain_text(said)
    page.go_back()
    expect(page.get_by_label("Region")).to_have_value("chr1:5-6")


def test_a_table_is_sorted_paged_and_downloaded(serve, page):
    table = pd.DataFrame({"n": np.arange(60) * 7 % 60, HOSTILE: [HOSTILE, "=1+1"] * 30})
    page.goto(f"{serve(table).url}?show=0")
    for order in ("ascending", "descending"):
        page.get_by_role("button", name="n", exact=True).press("Enter")
        expect(page.locator("th").first).to_have_attribute("aria-sort", order)
    page.get_by_role("button", name="Last rows").click()
    expect(page.locator("tbody tr")).to_have_count(10)
    ordered = table.sort_values("n", ascending=False)
    assert cells(page) == ordered[50:].astype(str).to_numpy().tolist()
    assert not page.locator("img").count()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    read = pd.read_csv(download.value.path())
    assert read.to_numpy().tolist() == ordered.replace("=1+1", "'=1+1").to_numpy().tolist()


def test_the_page_shows_a_barrier_s_progress_and_a_function_s_error(serve, page, monkeypatch):
    monkeypatch.setattr(work, "PATIENCE_S", 0.05)
    gate = threading.Event()
    slow = sw.asarray(Chunked(np.eye(8), (8, 8), lambda box: gate.wait(60)))

    def failing(frame):
        raise ValueError(HOSTILE)

    broken = sw.map_frames(failing, sw.asarray(np.ones((1, 8, 8)), axes="tyx"), dtype="f4")
    page.goto(serve(nuclei=sw.label(slow > 0), broken=broken).url)
    expect(page.locator("#running")).to_contain_text("nuclei: computing (label")
    expect(page.locator("#failures")).to_contain_text(f"broken failed: ValueError: {HOSTILE}")
    expect(page.locator(".thumbnail")).to_have_text(["Loading…", "No picture"])
    gate.set()
    expect(page.locator("img")).to_have_count(1)
    expect(page.locator("#running")).to_be_empty()
    page.get_by_role("button", name="Dismiss").click()
    expect(page.locator("#failures")).to_be_empty()


def test_another_origin_shows_the_page_inline_and_reads_a_range(serve, page):
    server, notebook = serve(np.eye(4)), serve(np.eye(4))
    page.goto(notebook.url.replace("127.0.0.1", "localhost") + "api/status")
    read = """async (url) => {
      const answer = await fetch(url, {headers: {Range: "bytes=-4", "If-None-Match": '"old"'}});
      return [answer.status, answer.headers.get("Content-Range").split(" ")[0]];
    }"""
    assert page.evaluate(read, f"{server.urls['0']}/0/c/0/0") == [206, "bytes"]
    page.evaluate("(html) => (document.body.innerHTML = html)", server._repr_html_())
    expect(page.frame_locator("iframe").locator("h2")).to_have_text("0 image")


def test_a_followed_movie_grows_in_neuroglancer_and_for_zarr_clients(page):
    def frames(start, stop):
        values = np.tile(np.arange(start, stop, dtype="u1")[:, None, None] * 20 + 130, (1, 40, 60))
        values[:, :, :4], values[:, :, -4:] = 0, 255
        return sw.asarray(values, axes="tyx")

    command = [sys.executable, "-m", "slabwise", "serve", "live.ome.zarr", "--follow"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as server:
        try:
            assert "Waiting for the first frame" in server.stderr.readline()
            frames(0, 2).save("live.ome.zarr", append="t", levels=2)
            url = server.stdout.readline().split()[-1]
            page.goto(f"{url}?show=live")
            inner = page.wait_for_selector("iframe").content_frame()
            inner.wait_for_function("window.viewer?.position.value[0] >= 1")
            frames(2, 5).save("live.ome.zarr", append="t")
            inner.wait_for_function(
                "viewer.coordinateSpace.value.bounds.upperBounds[0] > 4 "
                "&& viewer.position.value[0] >= 4"
            )
            wait_until(lambda: abs(View(page).colours([(20, 30)])[0, 0] - 210) < 2)
            assert np.array_equal(sw.open(f"{url}zarr3/live.ome.zarr"), frames(0, 5))
        finally:
            server.kill()
