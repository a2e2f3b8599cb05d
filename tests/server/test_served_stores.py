"""What real Zarr clients read from the server, and how it speaks HTTP."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import tensorstore
import zarr
from scipy import ndimage
from screens import view
from served import SAMPLES, call_texts, cohort, fetch
from support import Untouchable, assert_same, noise, reads_of, stored

import slabwise as sw
from slabwise.server import images

MOVIE = noise((2, 2, 3, 40, 600))
SPACE = {"spacing": (30, 1, 2, 0.5, 0.5), "units": ("s", None, "um", "um", "um")}


def movie():
    array = stored(MOVIE, (1, 1, 2, 16, 100)).with_meta(axes="tczyx", **SPACE)
    return array.with_meta(origin=(0, 0, 4, -3, 7), channel_names=["DAPI", "<GFP>"])


def with_tensorstore(url, driver):
    return tensorstore.open({"driver": driver, "kvstore": f"{url}/"}).result().read().result()


def test_every_client_reads_an_expression_exactly(serve, monkeypatch):
    from ome_zarr_models import v04, v05

    monkeypatch.setattr(images, "PLANE_EDGE", 256)
    source = movie().with_meta(attrs={"note": "kept", "bad": float("nan"), "worse": object()})
    server = serve(sw.gaussian_filter(source, 1))
    expected = ndimage.gaussian_filter(MOVIE, (0, 0, 1, 1, 1))
    versions = (server.urls["0"], "zarr3", v05), (server.zarr2_urls["0"], "zarr", v04)
    for url, driver, models in versions:
        group = zarr.open_group(url, mode="r")
        assert sorted(group) == ["0", "1", "2"]
        models.image.Image.from_zarr(group)
        assert_same(group["0"][...], expected)
        assert_same(with_tensorstore(f"{url}/0", driver), expected)
        for level, step in enumerate((1, 2, 4)):
            opened = sw.open(url, level=level)
            assert_same(opened, expected[..., ::step, ::step])
            assert opened.spacing == (30, 1, 2, 0.5 * step, 0.5 * step)
            assert (opened.origin, opened.units) == (
                source.origin,
                ("second", None, *["micrometer"] * 3),
            )
            assert (opened.channel_names, opened.attrs) == (("DAPI", "<GFP>"), {"note": "kept"})


def test_napari_shows_what_is_served(serve, display):
    viewer = view(serve(movie()[:, :, :, :, :200] // 3).urls["0"])
    for channel, layer in enumerate(viewer.layers):
        assert_same(layer._slice.image.raw, MOVIE[0, channel, 1, :, :200] // 3)
    assert [layer.name for layer in viewer.layers] == ["0 DAPI", "0 <GFP>"]


@pytest.mark.parametrize("dtype", ["?", "i1", ">u2", "i8", "u8", "f2", "f8"])
def test_the_dtype_is_kept(serve, dtype):
    values = noise((3, 5, 7), dtype)
    server = serve(values)
    for url in (server.urls["0"], server.zarr2_urls["0"]):
        assert_same(zarr.open_array(f"{url}/0", mode="r")[...], values)


@pytest.mark.parametrize(
    "values",
    [
        np.float32(3),
        noise(9),
        noise((0, 4)),
        noise((2,) * 6),
        noise((3, 3), "c8"),
        np.array(["é", ""], "T"),
    ],
    ids=["scalar", "line", "empty", "six axes", "complex", "text"],
)
def test_what_is_no_image_is_a_plain_array(serve, values):
    server = serve(values)
    for url in (server.urls["0"], server.zarr2_urls["0"]):
        assert_same(np.asarray(zarr.open_group(url, mode="r")["0"][...]), values)
        assert_same(sw.open(url, "0"), values)
    assert fetch(f"{server.url}api/items").json()[0]["kind"] == "array"


def test_axes_are_put_in_ome_zarr_s_order_and_labels_stay_labels(serve):
    values = noise((6, 5, 4), "u1")
    server = serve(sw.asarray(values, axes="xyz", spacing=(1, 2, 3)), labels=values[..., 0])
    opened = sw.open(server.urls["0"])
    assert (opened.axes, opened.spacing) == (("z", "y", "x"), (3, 2, 1))
    assert_same(opened, values.T)
    assert sw.open(server.urls["labels"]).kind == "labels"


def test_metadata_reads_no_voxel_and_has_the_channels_if_their_contrast_is_known(serve):
    saved = movie().save("a.ome.zarr")
    server, found = serve(saved, sw.gaussian_filter(saved, 1)), []
    sw.clear_cache()
    for url in server.urls.values():
        assert reads_of(lambda url=url: found.append(fetch(f"{url}/zarr.json").json())) == 0
    stated = zarr.open_group("a.ome.zarr").attrs["ome"]["omero"]["channels"]
    channels = found[0]["attributes"]["ome"]["omero"]["channels"]
    assert [channel["label"] for channel in channels] == ["DAPI", "<GFP>"]
    assert channels[1]["window"]["end"] == stated[1]["window"]["end"]
    assert "omero" not in found[1]["attributes"]["ome"]


def test_a_table_s_points_keep_their_place_on_every_grid(serve):
    values = np.zeros((100, 100), "u2")
    values[70:80, 20:30] = 9
    image = sw.asarray(values, axes="yx", spacing=0.5, units="um")
    labels, spot = sw.label(image[50:] > 0), pd.DataFrame({"y": [74.5], "x": [24.5]})
    tables = {"cells": sw.measure(labels), "spot": spot}
    server = serve(image, image[::2, ::2], image[60:], labels, **tables)
    for number, place in enumerate([(74.5, 24.5), (37.25, 12.25), (14.5, 24.5)]):
        for name in tables:
            point = fetch(f"{server.url}views/of-{number}/points/{name}/rows/0").body
            assert tuple(np.frombuffer(point, "<f4")) == place


def test_coarse_levels_come_from_the_stored_pyramid(serve):
    values = noise((2048, 2048), "u1")
    saved = sw.asarray(values, axes="yx").save("a.ome.zarr", levels=2, chunks=512, shards=False)
    url, halved = serve(saved // 2).urls["0"], sw.open("a.ome.zarr", level=1).compute() // 2
    sw.clear_cache()
    assert reads_of(lambda: fetch(f"{url}/3/c/0/0")) == 4
    assert_same(sw.open(url, level=1), halved)
    assert_same(sw.open(url, level=3), halved[::4, ::4])


def test_no_chunk_of_a_huge_image_spans_much_of_it(serve):
    group = zarr.open_group(serve(Untouchable((10**5, 10**5), "f8")).urls["0"], mode="r")
    assert max(group[str(len(group) - 1)].shape) <= 256
    for number, level in group.arrays():
        assert np.prod(level.chunks) * 8 <= 2**21
        assert max(level.chunks) * 2 ** int(number) <= 4096


def test_a_selection_of_a_group_is_served_as_a_group(serve):
    group, fields = cohort()
    server = serve(group.isel(variants=slice(20, 70), samples=[4, 0]))
    for url in (server.urls["0"], server.zarr2_urls["0"]):
        theirs, ours = zarr.open_group(url, mode="r"), sw.open_group(url)
        assert sorted(theirs) == sorted(ours) == sorted(fields)
        assert dict(theirs.attrs) == {"source": "a test"}
        assert_same(theirs["call_genotype"][...], fields["call_genotype"][20:70, [4, 0]])
        assert theirs["sample_id"][...].tolist() == ["HG005", "NA001"]
        assert_same(ours.region("chr2")["variant_position"], fields["variant_position"][30:70])


def test_pages_of_genotypes(serve):
    group, fields = cohort()
    url = f"{serve('cohort.vcz').url}api/genotypes/0"
    page = fetch(f"{url}?region=chr2:1,400-1,900&start=40&samples=HG005,HG+3,+NA0*+NA001").json()
    assert (page["total"], page["samples"]) == (51, ["HG005", "HG 3", "NA001", "NA002"])
    assert page["calls"] == call_texts(fields, range(80, 91), [4, 2, 0, 1])
    assert page["variants"][0] == ["chr2", "1,800", "A", "C,GT"]
    page = fetch(f"{url}?count=2&first_sample=3&region=chr2:1300;chr1:1000").json()
    assert (page["samples"], page["calls"]) == (SAMPLES[3:], call_texts(fields, [0, 30], [3, 4]))
    for beyond in ("start=9000000000", "region=chr1:5"):
        assert fetch(f"{url}?{beyond}").json()["calls"] == []
    bare = fetch(f"{serve(group[['call_genotype']]).url}api/genotypes/0?start=129").json()
    assert (bare["variants"], bare["samples"]) == ([["129"]], list("01234"))


def test_a_table_is_sorted_paged_and_downloaded_as_text(serve):
    table = pd.DataFrame(
        {"id": [2**63 - 1, 5, -7], "=name": ["=1+1", None, "b"], "mixed": [10, "a", 9]},
        pd.Index(list("pqr"), name="well"),
    )
    server = serve(table)
    table.iloc[0, 0] = 0
    rows = f"{server.url}api/tables/0"
    assert fetch(rows).json()["rows"][0] == ["p", "9223372036854775807", "=1+1", "10"]
    assert fetch(f"{rows}?sort=1&count=2").json()["numbers"] == [2, 1]
    assert fetch(f"{rows}?sort=2&descending=1&start=1").json()["numbers"] == [0, 1]
    assert fetch(f"{rows}?sort=3").json()["numbers"] == [0, 2, 1]
    read = pd.read_csv(f"{server.urls['0']}?sort=1")
    assert list(read) == ["well", "id", "'=name", "mixed"]
    assert (read["id"].tolist(), read["'=name"][2]) == ([-7, 5, 2**63 - 1], "'=1+1")


def test_a_long_table_is_downloaded_whole(serve):
    table = pd.DataFrame(noise((3000, 200), "i4")).rename(columns=str)
    pd.testing.assert_frame_equal(pd.read_csv(serve(table).urls["0"], dtype="i4"), table)


def test_a_table_s_file_needs_no_coordinates(serve, tmp_path):
    (tmp_path / "a.csv").write_bytes(
        "\ufeffA title;;\r\nsample;höhe;sample\r\n007;1,5;x\r\nB;;y\r\n".encode()
    )
    page = fetch(f"{serve('a.csv').url}api/tables/0").json()
    assert page["rows"] == [["007", "1.5", "x"], ["B", "", "y"]]
    assert page["columns"][:2] == ["sample", "höhe"]


def test_any_name_gets_a_url_of_its_own(serve):
    names = ["a/b", "a b", "a.b", "../é?#%", "", "A" * 500]
    server = serve(**{name: np.full((2, 2), number) for number, name in enumerate(names)})
    assert [sw.open(server.urls[name]).compute()[0, 0] for name in names] == list(range(6))


def test_a_replaced_source_is_not_served_from_the_cache(serve):
    values = noise((4, 4))
    url = f"{serve(sw.asarray(values, axes='yx').save('a.zarr')).urls['0']}/0"
    old = fetch(f"{url}/c/0/0")
    sw.asarray(values + 1, axes="yx").save("a.zarr", overwrite=True)
    assert fetch(f"{url}/c/0/0", If_None_Match=old.headers["ETag"]).status == 200
    assert_same(zarr.open_array(url, mode="r")[...], values + 1)


@pytest.mark.parametrize("key", ["0/c/0/0", "zarr.json"])
def test_head_ranges_and_etags(serve, key):
    url = f"{serve(noise((1024, 1024))).urls['0']}/{key}"
    whole, head = fetch(url), fetch(url, "HEAD")
    size, etag = len(whole.body), whole.headers["ETag"]
    assert (head.status, head.body, head.headers["ETag"]) == (200, b"", etag)
    assert head.headers["Content-Length"] == str(size)
    spans = {"2-5": slice(2, 6), "7-": slice(7, size), "-4": slice(size - 4, size)}
    for text, span in (spans | {f"1-{10 * size}": slice(1, size)}).items():
        part = fetch(url, Range=f"bytes={text}", If_Range=etag)
        assert (part.status, part.body) == (206, whole.body[span])
        assert part.headers["Content-Range"] == f"bytes {span.start}-{span.stop - 1}/{size}"
    for text in (f"{size}-", "-0"):
        beyond = fetch(url, Range=f"bytes={text}")
        assert (beyond.status, beyond.headers["Content-Range"]) == (416, f"bytes */{size}")
    for headers in ({"Range": "bytes=5-2"}, {"Range": "bytes=0-1", "If_Range": '"old"'}):
        assert fetch(url, **headers).body == whole.body
    sw.clear_cache()
    with sw.counters() as counted:
        assert fetch(url, If_None_Match=f'"old", W/{etag}').status == 304
    assert not counted.chunks_read


def test_what_is_sent_is_compressed(serve):
    server = serve(np.zeros((1000, 1000)), pd.DataFrame({"a": np.zeros(10_000)}))
    assert len(fetch(f"{server.urls['0']}/0/c/0/0").body) < 10_000
    assert len(fetch(server.urls["1"], Accept_Encoding="gzip").body) < 1000


def test_a_key_that_does_not_exist_is_a_404(serve):
    server = serve(noise((2, 4, 4)), pd.DataFrame({"y": [1], "x": [1]}))
    keys = ["", ".zmetadata", ".zgroup", ".zattrs", "0/.zarray", "0/.zmetadata", "1/zarr.json"]
    keys += [
        "0",
        "labels/zarr.json",
        "0/c/2/0/0",
        "0/c/0/0",
        "0/c/0/0/0/0",
        "0/c/-1/0/0",
        "0/0/0/0",
    ]
    keys += ["0/c/00/0/0", "0/c/%D9%A0/0/0", f"0/c/{'9' * 5000}/0/0", "0/c", "%00", "%ff"]
    urls = [f"{server.urls['0']}/{key}" for key in keys]
    urls += [f"{server.zarr2_urls['0']}/{key}" for key in ("zarr.json", "0/c/0/0/0", "0/0.0.0")]
    paths = ["zarr4/0.ome.zarr/zarr.json", "zarr3/1.zarr/zarr.json", "tables/0.csv", "api/views/x"]
    paths += ["api/genotypes/0", "views/all/planes/1/zarr.json", "views/all/points/1/rows/1"]
    paths += ["page/../routes.py", "page/%2e%2e/routes.py", "v/client/../__init__.py"]
    paths += [f"zarr{'3' * 5000}/a/b", f"views/all/planes/{'9' * 5000}/zarr.json", "page/%00"]
    for url in [*urls, *(server.url + path for path in paths)]:
        assert fetch(url).status == 404, url


def test_bad_requests_get_a_plain_reason(serve):
    server = serve(cohort()[0], pd.DataFrame({"a": [1]}), noise((4, 4)))
    reasons = {
        "genotypes/0?count=1000000000": "count must be a whole number from 1 to 500",
        "genotypes/0?sample_count=0": "from 1 to 200",
        "genotypes/0?start=-1": "start must be",
        f"genotypes/0?start={'9' * 5000}": "start must be",
        "genotypes/0?region=chr1:9-x": "is no region",
        "genotypes/0?region=chr1:9-1": "ends before it starts",
        "genotypes/0?region=1:5": "the nearest are ['chr1']",
        "genotypes/0?samples=nobody": "no sample is named 'nobody'",
        "genotypes/0?samples=" + "+*" * 21: "limit of 20 patterns",
        "tables/1?count=1e9": "count must be",
        "tables/1?sort=1": "has 1 column",
        "tables/1/position?row=1": "row must be",
        "tables/1/position": "has no coordinates",
        "views/all?layout=cubes": "planes or blocks",
    }
    for path, reason in reasons.items():
        answer = fetch(f"{server.url}api/{path}")
        assert (answer.status, answer.headers.get_content_type()) == (400, "text/plain"), path
        assert reason in answer.body.decode()
    assert fetch(f"{server.url}api/status").json()["failures"] == []


def test_only_the_link_opens_the_server(serve):
    server = serve(values := noise((4, 4)))
    root, token = server.url.rstrip("/").rsplit("/", 1)
    assert len(token) >= 32
    assert token not in serve(values).url
    for path in ("/", "/page/main.js", f"/{token[:-1]}/", f"/{token}0/", "/%ff/", f"//{token}/"):
        assert fetch(root + path).status == 401, path
    # A client that outlives its server must not take another's refusals for empty chunks.
    with pytest.raises(Exception, match="401"):
        zarr.open_array(f"{server.urls['0']}/0".replace(token, token[::-1]), mode="r")
    for host in ("example.invalid", "localhost.example.invalid:80", "192.0.2.1", ""):
        assert fetch(server.url, Host=host).status == 400
    for host in ("localhost:9999", "127.0.0.1", "[::1]:8"):
        assert fetch(server.url, Host=host).status == 200
    for method in ("PUT", "POST", "DELETE"):
        assert fetch(f"{server.urls['0']}/0/c/0/0", method).status == 405
    assert fetch(server.url).headers["Referrer-Policy"] == "no-referrer"


def test_a_thumbnail_is_the_middle_plane_in_proportion(serve):
    from PIL import Image

    values = np.zeros((3, 32, 32), "u1")
    values[1, :8, 16:] = 255
    server = serve(sw.asarray(values, axes="zyx", spacing=(1, 1, 2)))
    picture = np.asarray(Image.open(io.BytesIO(fetch(f"{server.url}api/thumbnails/0").body)))
    assert_same(picture[..., 0], values[1].repeat(4, 0).repeat(8, 1))


def test_a_row_without_coordinates_finds_its_object_by_label_and_frame(serve):
    labels = np.zeros((2, 20, 30), "i4")
    labels[0, 1:4, 1:4], labels[1, 10:15, 20:23] = 7, 7
    coarse = sw.asarray(labels, axes="tyx", spacing=(1, 2, 2))
    image = sw.asarray(np.zeros((2, 40, 60)), axes="tyx", spacing=(1, 1, 1))
    table = pd.DataFrame({"frame": [1, 0, 0], "label": [7, 7, 8]})
    url = f"{serve(image, table, labels=coarse).url}api/tables/1/position?row="
    assert [json.loads(fetch(f"{url}{row}").body) for row in (0, 1)] == [[1, 24, 42], [0, 4, 4]]
    assert fetch(f"{url}2").body == b"there is no object with the label 8"
