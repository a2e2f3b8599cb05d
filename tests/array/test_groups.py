"""Groups: selecting by dimension name, and saving so that other tools read the result."""

import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from command import slabwise, vcztools_query
from support import CORPUS, assert_same, noise, require_corpus, snapshot, write_zarr

import slabwise as sw

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:.*Zarr V3 spec")
NANS = np.array([0x7F800001, 0x7F800002, 0, 0x80000000] * 5, "u4").view("f4")
KEEP = np.arange(20) % 3 != 1
ARRAYS = {
    "calls": (noise((20, 6), "i1"), ["variants", "samples"], -1),
    "quality": (NANS, ["variants"], np.nan),
    "names": (np.array(["é", "", "b", "c", "<d>", "e"], "T"), ["samples"], ""),
    "inner/kinship": (noise((6, 6), "f8"), ["samples", "samples"], 0),
    "inner/version": (np.array(3), [], 0),
}


def make_group(zarr_format=3, path="g.zarr"):
    group = zarr.create_group(path, zarr_format=zarr_format, attributes={"study": "µ"})
    group.create_group("inner", attributes={"depth": 1})
    for key, (values, names, fill) in ARRAYS.items():
        naming = {"dimension_names": names} if zarr_format == 3 else {}
        attrs = {"key": key} | ({} if naming else {"_ARRAY_DIMENSIONS": names})
        chunks = (4,) * values.ndim
        group.create_array(
            key, data=values, chunks=chunks, fill_value=fill, attributes=attrs, **naming
        )
    return sw.open_group(path)


def open_with_zarr(path):
    return zarr.open_group(
        zarr.storage.ZipStore(path) if str(path).endswith(".zip") else path, mode="r"
    )


@pytest.mark.parametrize("target", ["out.zarr", "out.zarr.zip"])
@pytest.mark.parametrize(("source_format", "asked"), [(2, None), (3, None), (2, 3), (3, 2)])
def test_a_saved_selection_keeps_everything(source_format, asked, target):
    subset = make_group(source_format).isel(variants=KEEP, samples=[4, 0, 0])
    saved = pickle.loads(pickle.dumps(subset)).save(target, zarr_format=asked)
    assert (list(saved), saved.sizes) == (sorted(ARRAYS), {"variants": 13, "samples": 3})
    theirs = open_with_zarr(target)
    assert theirs.metadata.zarr_format == (asked or source_format)
    assert (theirs.attrs["study"], theirs["inner"].attrs["depth"]) == ("µ", 1)
    for key, (values, names, _) in ARRAYS.items():
        for axis, name in enumerate(names):
            values = values[(slice(None),) * axis + (KEEP if name == "variants" else [4, 0, 0],)]
        assert_same(np.asarray(theirs[key][...]), values)
        attrs = saved[key].attrs
        if (source_format, asked) == (2, 3):
            attrs.pop("_FillValue", None)
        assert (saved[key].axes or (), attrs) == (tuple(names), {"key": key})
    assert theirs["quality"][...].tobytes() == NANS[KEEP].tobytes()
    assert (theirs["calls"].fill_value, theirs["calls"].chunks) == (-1, (4, 4))
    assert sorted(os.listdir()) == ["g.zarr", target]


def test_a_group_is_a_mapping():
    group = make_group()
    assert ("calls" in group, "inner" in group, len(group)) == (True, False, 5)
    assert (list(group["inner"]), group["inner"].attrs) == (["kinship", "version"], {"depth": 1})
    assert list(sw.open_group("g.zarr/inner")) == list(sw.open_group("g.zarr", "inner"))
    assert "calls  (20, 6) int8 [variants, samples]" in repr(group)
    one = group.isel({"variants": group["calls"][:, 0] > 0}, samples=2).save("one.zarr")
    values = ARRAYS["calls"][0]
    assert_same(one["calls"], values[values[:, 0] > 0, 2])
    with pytest.raises(KeyError, match="no key 'call'; its keys are 'calls'"):
        group["call"]


def test_consolidated_metadata_and_a_null_fill_value_survive():
    xr.Dataset({"n": ("x", [0, 0, 0, 4])}).to_zarr("a.zarr", zarr_format=2, consolidated=True)
    sw.open_group("a.zarr").isel(x=[0, 1]).save("b.zarr")
    assert_same(xr.open_zarr("b.zarr", consolidated=True)["n"].values, [0, 0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g: g.isel(variant=0), ValueError, "the dimensions are 'variants', 'samples'"),
        (lambda g: g.isel(samples=KEEP), IndexError, "axis 'samples'; size of axis is 6 but"),
        (lambda g: g.isel(samples=[6]), IndexError, "axis 'samples' with size 6"),
        (lambda g: g.save("old.zarr"), FileExistsError, "overwrite=True"),
        (lambda g: g.save("notes.zarr", overwrite=True), FileExistsError, "inner/notes.txt"),
        (lambda g: g.save("photos.zip", overwrite=True), FileExistsError, "never replaced"),
        (lambda g: g.save("g.zarr", overwrite=True), ValueError, "the expression reads"),
        (lambda g: g.save("new.zarr", compression="best"), ValueError, "compression must be"),
        (lambda g: sw.open_group("g.zarr/calls"), ValueError, "is an array, not a group"),
        (
            lambda g: sw.open_group("broken.zarr").save("old.zarr", overwrite=True),
            OSError,
            "damaged",
        ),
    ],
)
def test_a_refusal_or_a_failure_changes_nothing(call, error, message):
    group, *_ = (make_group(3, f"{name}.zarr") for name in ("g", "old", "notes", "broken"))
    Path("notes.zarr/inner/notes.txt").write_text("mine")
    Path("broken.zarr/quality/c/1").write_bytes(b"junk")
    with zipfile.ZipFile("photos.zip", "w") as archive:
        archive.writestr("cat.jpg", "precious")
    before = snapshot()
    with pytest.raises(error, match=message):
        call(group)
    assert snapshot() == before


@pytest.mark.parametrize("target", ["out.zarr", "out.zip"])
def test_overwrite_replaces_the_whole_group(target):
    group = make_group()
    group.save(target)
    assert list(group["inner"].save(target, overwrite=True)) == ["kinship", "version"]


def test_a_dimension_with_two_lengths_is_not_guessed():
    group = make_group()
    write_zarr("g.zarr", noise(7), (7,), name="other/ids", dimension_names=["samples"])
    with pytest.raises(ValueError, match="6 in 'calls' and 7 in 'other/ids'"):
        sw.open_group("g.zarr").isel(samples=0)
    assert group["inner"].isel(samples=0)["kinship"].shape == ()


needs_vcztools = pytest.mark.skipif(sys.version_info >= (3, 12), reason="vcztools needs Rust here")


def _query(path, *arguments):
    return vcztools_query(path, "%CHROM %POS %REF %ALT %QUAL[ %GT]\\n", *arguments)


@needs_vcztools
@pytest.mark.parametrize(
    ("name", "region"),
    [
        ("sample.vcz.zip", "20:1230000-1235237"),
        ("sample.vcz3.zip", "20:1230000-1235237"),
        ("chr22.vcz.zip", "chr22:10511500-10513000"),
        ("field_type_combos.vcz.zip", "2:150-205"),
    ],
)
@pytest.mark.slow
def test_a_subset_of_real_vcf_zarr_serves_xarray_and_vcztools(name, region):
    require_corpus()
    source = sw.open_group(CORPUS / "vcf_zarr" / name)
    source.save("whole.vcz")
    assert_same(source.isel(variants=slice(None))["region_index"], source["region_index"].compute())
    keep = np.arange(source.sizes["variants"]) % 3 != 1
    samples = [source.sizes["samples"] - 1, 0]
    source.isel(variants=keep, samples=samples).save("subset.vcz")
    whole, subset = (xr.open_zarr(p, consolidated=False) for p in ("whole.vcz", "subset.vcz"))
    expected = whole.isel(variants=keep, samples=samples).drop_vars("region_index")
    xr.testing.assert_identical(subset.drop_vars("region_index"), expected)
    original = open_with_zarr(CORPUS / "vcf_zarr" / name)
    assert (
        sw.open("subset.vcz", "variant_quality").compute().tobytes()
        == original["variant_quality"][...][keep].tobytes()
    )
    if "call_genotype" in source:
        contig, _, span = region.partition(":")
        first, last = map(int, span.split("-"))
        rows = [line.split() for line in _query("subset.vcz")]
        wanted = [row for row in rows if row[0] == contig and first <= int(row[1]) <= last]
        assert 0 < len(wanted) < len(rows) == keep.sum()
        assert [line.split() for line in _query("subset.vcz", "-r", region)] == wanted


def test_the_example_counts_alleles_of_a_real_cohort():
    require_corpus()
    source = CORPUS / "vcf_zarr/sample.vcz.zip"
    script = Path(__file__).parents[2] / "examples/filter_cohort.py"
    arguments = [source, "out.vcz", "10", "NA00003", "NA00001"]
    subprocess.run([sys.executable, script, *arguments], check=True)
    original = open_with_zarr(source)
    calls = original["call_genotype"][...][original["variant_quality"][...] >= 10][:, [2, 0]]
    expected = [np.bincount(row[row >= 0], minlength=4) for row in calls]
    assert (calls < 0).any()
    assert_same(zarr.open_array("out.vcz/variant_allele_count")[...], expected)


@pytest.mark.parametrize(("source_format", "asked"), [(2, 3), (3, 2), (2, 2), (3, 3)])
def test_xarray_reads_the_same_in_either_version(source_format, asked):
    values = {"packed": ("x", [1.5, np.nan, 3]), "plain": ("x", [0.0, np.nan, 1]), "one": ((), 3)}
    encoding = {"packed": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -9999}}
    xr.Dataset(values).to_zarr("a.zarr", zarr_format=source_format, encoding=encoding)
    sw.open_group("a.zarr").save("b.zarr", zarr_format=asked)
    sw.asarray([0, 1, 0], axes=["x"]).save("b.zarr", "counts")
    xr.testing.assert_identical(
        xr.open_zarr("b.zarr"), xr.Dataset(values | {"counts": ("x", [0, 1, 0])})
    )


@needs_vcztools
def test_vcztools_reads_a_group_whose_version_was_changed():
    require_corpus()
    source = sw.open_group(CORPUS / "vcf_zarr" / "sample.vcz.zip")
    source.save("2.vcz"), source.save("3.vcz", zarr_format=3)
    assert _query("3.vcz", "-r", "20") == _query("2.vcz", "-r", "20") != []


def real_callset(name="sample.vcz.zip"):
    require_corpus()
    return sw.open_group(CORPUS / "vcf_zarr" / name)


@needs_vcztools
@pytest.mark.parametrize("contigs", [["20"], ["X", "19"], slice(1, None), [True, True, False]])
def test_selecting_contigs_keeps_their_variants(contigs):
    callset = real_callset()
    callset.isel(variants=slice(1, None)).save("whole.vcz")
    subset = callset.isel(contigs=contigs, variants=slice(1, None)).save("subset.vcz")
    names, whole = subset["contig_id"].compute().tolist(), _query("whole.vcz")
    assert _query("subset.vcz") == [row for row in whole if row.split()[0] in names] != whole
    for name in names:
        assert _query("subset.vcz", "-r", name) == _query("whole.vcz", "-r", name) != []


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"contigs": "20"}, "select one in a list"),
        ({"contigs": [1, 1]}, "selected twice"),
        ({"contigs": [1], "variants": 3}, "'variant_contig' refers to them by number"),
        ({"alleles": [1, 0, 2, 3]}, "'call_genotype' refers to them by number"),
        ({"alleles": slice(2)}, "'call_genotype' refers to them by number"),
    ],
)
def test_a_selection_never_changes_what_a_number_means(selection, message):
    with pytest.raises(ValueError, match=message):
        real_callset().isel(selection)


def test_alleles_that_no_call_uses_can_be_dropped():
    callset = real_callset()
    is_biallelic = callset["call_genotype"].max(("samples", "ploidy")) < 2
    subset = callset.isel(alleles=slice(2), variants=is_biallelic)
    expected = callset["variant_allele"].compute()[is_biallelic.compute(), :2]
    assert_same(subset["variant_allele"], expected)
    assert_same(
        callset.isel(alleles=0)["variant_allele"], callset["variant_allele"][:, 0].compute()
    )


def test_a_field_is_added_with_its_own_shards_or_beside_a_broken_one():
    rate = real_callset().save("a.vcz", zarr_format=3)["variant_position"] // 2
    with pytest.warns(UserWarning, match="chunks of 7 variants"):
        assert_same(rate.save("a.vcz", "variant_a", shards=(7,)), rate.compute())
    Path("a.vcz/variant_a/zarr.json").write_text("{")
    with pytest.warns(UserWarning, match="may not fit"):
        assert_same(rate.save("a.vcz", "variant_b"), rate.compute())


def test_the_command_takes_the_numbers_of_contigs_for_their_names():
    callset = real_callset().save("a.vcz")
    slabwise("select", "a.vcz", "b.vcz", "--take", "contigs=20")
    expected = callset.isel(contigs=["20"])["variant_position"].compute()
    assert_same(sw.open_group("b.vcz")["variant_position"], expected)


@needs_vcztools
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_vcztools_reads_fields_that_were_added(zarr_format):
    callset = real_callset().save("a.vcz", zarr_format=zarr_format)
    before, depths = _query("a.vcz"), callset["call_DP"].compute()
    (callset["call_DP"] // 2).save("a.vcz", "call_HALF")
    callset["call_DP"].max("samples").save("a.vcz/variant_TOP")
    fields = "%INFO/TOP[ %HALF]\\n"
    rows = [row.replace(".", "-1").split() for row in _query("a.vcz", "-f", fields)]
    assert_same(np.array(rows, "i1"), np.column_stack([depths.max(1), depths // 2]))
    assert _query("a.vcz") == before
    written = zarr.open_group("a.vcz")
    assert written["call_HALF"].chunks == written["call_DP"].chunks
    assert written["variant_TOP"].chunks == written["call_DP"].chunks[:1]


@pytest.mark.parametrize(
    ("key", "axes", "length", "chunks", "message"),
    [
        ("variant_new", None, 9, None, "axes without names"),
        ("variant_new", ["variants"], 5, None, "has 5 variants, and other fields .* have 9"),
        ("variant_new", ["variants"], 9, 7, "gets chunks of 7 variants"),
        ("variant_position", ["variants"], 9, None, "region_index describes the old"),
    ],
)
def test_a_field_that_does_not_fit_its_vcf_zarr_is_said(key, axes, length, chunks, message):
    real_callset().save("a.vcz")
    with pytest.warns(UserWarning, match=message) as told:
        sw.asarray(np.arange(length), axes=axes).save("a.vcz", key, chunks=chunks, overwrite=True)
    assert len(told) == 1
