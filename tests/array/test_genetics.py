"""Regions of a VCF Zarr, added fields, and counts of alleles."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from command import slabwise, vcztools_query
from support import CORPUS, Chunked, assert_same, require_corpus, require_program

import slabwise as sw
from slabwise.geometry.tuning import tuning

CONTIGS = ["chr1", "HLA-A*01:01", "chr3", "empty"]


def calls_of(shape, dtype="i1", alleles=3):
    low = -2 * (np.dtype(dtype).kind == "i")
    return np.random.default_rng(0).integers(low, alleles, shape).astype(dtype)


def counted(calls, alleles):
    flat = calls.reshape(len(calls), -1)
    return np.stack([(flat == n).sum(1) for n in range(alleles)], 1).astype("i4")


@pytest.mark.parametrize("dtype", ["i1", "u1", ">i2", "u8"])
@pytest.mark.parametrize(
    ("shape", "chunks", "alleles"),
    [((50, 9, 2), (7, 4, 2), 3), ((9, 5000, 3), (4, 1500, 1), 11), ((20, 6), (20, 6), 3)],
)
def test_counts_are_numpy_s(dtype, shape, chunks, alleles):
    calls = calls_of(shape, dtype, alleles)
    lazy, cohorts = sw.asarray(Chunked(calls, chunks)), np.arange(shape[1]) % 4 * 5 - 5
    assert_same(sw.count_alleles(lazy, alleles), counted(calls, alleles))
    expected = np.stack([counted(calls[:, cohorts == own], alleles) for own in (0, 5, 10)], 1)
    found = sw.count_alleles(lazy, alleles, cohorts=cohorts)
    assert found.axes == ("variants", "cohorts", "alleles")
    assert_same(found, expected)
    assert_same(found[::-3, 1:, [2, 0]], expected[::-3, 1:, [2, 0]])
    with sw.options(memory="1MB"):
        assert_same(found.T, expected.T)


def test_blank_cohorts_are_left_out():
    calls = calls_of((8, 7, 2))
    expected = np.stack([counted(calls[:, own], 3) for own in ([3], [0, 6])], 1)
    text = ["UK", "", None, "Mali", np.nan, " ", "UK"]
    numbers = [2, -1, np.nan, 1, -3, np.nan, 2]
    for cohorts in (text, pd.Series(text, dtype="string"), numbers, pd.Categorical(text)):
        assert_same(sw.count_alleles(calls, 3, cohorts=cohorts), expected)
    assert sw.count_alleles(calls, 3, cohorts=[-1] * 7).shape == (8, 0, 3)
    assert_same(sw.count_alleles(np.full((2, 3, 2), -1), 2), np.zeros((2, 2), "i4"))
    assert_same(sw.count_alleles(calls[:, :0], 2), np.zeros((8, 2), "i4"))


@pytest.mark.parametrize("cohorts", [None, [0, 1, 1]])
@pytest.mark.parametrize(("dtype", "allele"), [("i1", 2), ("i1", 127), ("u8", 2**63 + 1)])
def test_an_allele_beyond_the_count_raises(cohorts, dtype, allele):
    calls = np.zeros((5, 3, 2), dtype)
    calls[3, 0, 1] = allele
    with pytest.raises(ValueError, match="variant 3 has a call of allele"):
        sw.count_alleles(calls, 2, cohorts=cohorts).compute()
    assert sw.count_alleles(calls, 2, cohorts=[-1, 0, 0]).sum().compute() == 20


def test_more_alleles_than_the_dtype_holds():
    calls = calls_of((6, 5, 2))
    assert_same(sw.count_alleles(calls, 300), counted(calls.astype(int), 300))


@pytest.mark.parametrize(
    ("calls", "alleles", "cohorts", "message"),
    [
        (np.zeros((2, 3, 2), "i1"), 2, [0, 1], "each of the 3 samples"),
        (np.zeros((2, 3, 2), "i1"), 2, [0, "a", 1], "all numbers or all text"),
        (np.zeros((2, 3, 2), "i1"), 0, None, "from 1 up"),
        (np.zeros((2, 3, 2), "i1"), 10**9, None, "exceed"),
        (np.zeros((2, 3, 2)), 2, None, "whole numbers"),
        (sw.asarray(np.zeros((2, 3), "i1"), axes=["samples", "variants"]), 2, None, "and then"),
    ],
)
def test_bad_arguments_for_counting(calls, alleles, cohorts, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sw.count_alleles(calls, alleles, cohorts=cohorts)


def callset(kind, contigs=CONTIGS, is_sorted=True):
    """`kind` says whether it has an index, only lengths, or neither."""
    rng = np.random.default_rng(1)
    contig = np.sort(rng.integers(0, 3, 300))
    at = np.concatenate([np.sort(rng.integers(1, 1000, n)) for n in np.bincount(contig)])
    fields = {"variant_contig": contig, "variant_position": at if is_sorted else at[::-1]}
    if kind != "neither":
        fields["variant_length"] = rng.choice([1, 1, 1, 5, 300], 300)
    for key, values in (fields | {"variant_id": np.arange(300)}).items():
        sw.asarray(values.astype("i4"), axes=["variants"]).save("a.vcz", key, chunks=16)
    calls = sw.asarray(calls_of((300, 3, 2)), axes=["variants", "samples", "ploidy"])
    calls.save("a.vcz", "call_genotype", chunks=(16, 3, 2))
    root = zarr.open_group("a.vcz")
    for key, names in [("contig", contigs), ("sample", ["007", "B", "C"])]:
        root.create_array(f"{key}_id", shape=len(names), dtype=str, dimension_names=[f"{key}s"])
        root[f"{key}_id"][:] = names
    if kind != "index":
        return sw.open_group("a.vcz"), fields
    root.create_array("region_index", shape=(1, 6), dtype="i4")
    return sw.open_group("a.vcz").isel(variants=slice(None)).save("b.vcz"), fields


def overlapping(fields, contig, first, last):
    at = fields["variant_position"]
    reach = at + fields.get("variant_length", 1) - 1
    return (fields["variant_contig"] == contig) & (at <= last) & (reach >= first)


def ids(group):
    return group["variant_id"].compute().tolist()


def test_a_built_index_is_cached_until_a_field_changes_or_it_is_damaged(monkeypatch):
    monkeypatch.setattr(tuning, "fewest_cached_variants", 0)
    _, fields = callset("lengths")

    def reads():
        with sw.counters() as counted:
            found = sw.open_group("a.vcz").region("chr3:500-510")
        assert ids(found) == np.flatnonzero(overlapping(fields, 2, 500, 510)).tolist()
        return counted.chunks_read

    all_chunks = 50
    assert reads() >= all_chunks > 2 * reads()
    zarr.open_array("a.vcz/variant_length")[:] = fields["variant_length"] = np.full(300, 40)
    assert reads() >= all_chunks > 2 * reads()
    (entry,) = Path(sw.Cache().folder).glob("*/entries/*/*")
    data = bytearray(entry.read_bytes())
    data[len(data) // 2] ^= 1
    entry.write_bytes(data)
    assert reads() >= all_chunks > 2 * reads()


@pytest.mark.parametrize("kind", ["index", "lengths", "neither"])
def test_regions_are_those_of_a_mask(kind):
    (group, fields), rng = callset(kind), np.random.default_rng(2)
    for _ in range(40):
        spans = [(rng.integers(4), *sorted(rng.integers(0, 1400, 2))) for _ in range(2)]
        masks = [overlapping(fields, *span) for span in spans]
        texts = [f"{CONTIGS[contig]}:{first:,}-{last}" for contig, first, last in spans]
        assert ids(group.region(texts[0])) == np.flatnonzero(masks[0]).tolist()
        assert ids(group.region(texts)) == np.flatnonzero(masks[0] | masks[1]).tolist()
        assert ids(group.region(texts[0]).region(texts[0])) == ids(group.region(texts[0]))
    for text, span in {
        "HLA-A*01:01": (1, 0, 9999),
        "{HLA-A*01:01}:500-": (1, 500, 9999),
        f" chr1:{fields['variant_position'][7]} ": (0, *[fields["variant_position"][7]] * 2),
        f"chr1:1-{10**19}": (0, 0, 9999),
    }.items():
        assert ids(group.region(text)) == np.flatnonzero(overlapping(fields, *span)).tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1:5-9", r"nearest are \['chr1', 'CHR1'\]"),
        ("chr1:9-5", "ends before it starts"),
        ("chr1:1.5M-2M", "is no region"),
        ("chr1:1,00-200", "is no region"),
        ("chr1:7", "put the name in braces"),
    ],
)
def test_a_bad_region_is_explained(text, message):
    with pytest.raises(ValueError, match=message):
        callset("neither", ["chr1", "chr1:7", "CHR1"])[0].region(text)


@pytest.mark.parametrize("kind", ["index", "lengths", "neither"])
def test_unsorted_positions_get_the_right_variants_or_an_error(kind):
    group, fields = callset(kind, is_sorted=False)
    if kind == "neither":
        with pytest.raises(ValueError, match="not sorted"):
            group.region("chr1:200-400")
    else:
        expected = np.flatnonzero(overlapping(fields, 0, 200, 400)).tolist()
        assert ids(group.region("chr1:200-400")) == expected


def test_an_index_of_other_positions_is_refused():
    callset("index")
    zarr.open_group("b.vcz")["variant_position"][:100] += 3
    with pytest.raises(ValueError, match="does not describe"):
        sw.open_group("b.vcz").region("chr1:200-400")


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="vcztools needs Rust here")
@pytest.mark.parametrize("region", ["20:1234568-1235237", "20:14370", "X:11-", "19"])
def test_a_real_region_is_vcztools_s(region):
    require_corpus()
    sw.open_group(CORPUS / "vcf_zarr/sample.vcz.zip").save("sample.vcz")
    expected = vcztools_query("sample.vcz", "%POS\\n", "-r", region)
    found = sw.open_group("sample.vcz").region(region)["variant_position"].compute()
    assert expected
    assert list(map(str, found)) == expected


def test_regions_are_bcftools_s_also_for_deletions():
    require_program("bcftools")
    names = ["chr1", "chr2", "chr3"]
    group, fields = callset("index", names)
    lines = ["##fileformat=VCFv4.3", *(f"##contig=<ID={name}>" for name in names)]
    lines.append("#CHROM POS ID REF ALT QUAL FILTER INFO")
    for number, (contig, at, length) in enumerate(zip(*fields.values())):
        lines.append(f"{names[contig]} {at} {number} {'A' * length} C . . .")
    Path("a.vcf").write_text("\n".join(lines).replace(" ", "\t") + "\n")
    subprocess.run(["bcftools", "view", "-Ob", "-o", "a.bcf", "a.vcf"], check=True)
    subprocess.run(["bcftools", "index", "a.bcf"], check=True)
    for regions in ["chr1:500", "chr2:900-", "chr3", "chr1:100-300,chr1:250-400,chr3:1001-1100"]:
        rows = subprocess.check_output(["bcftools", "view", "-H", "-r", regions, "a.bcf"])
        expected = [int(row.split()[2]) for row in rows.splitlines()]
        assert ids(group.region(regions.split(","))) == expected
    assert group.region("chr1:500")["variant_position"].min() < 500


def test_a_region_reads_only_the_chunks_on_its_edges():
    group, _ = callset("index")
    group.region("empty")
    sw.clear_cache()
    with sw.counters() as read:
        group.region("chr1:100-")
    assert 0 < read.chunks_read <= 6


def test_fields_are_added_chosen_and_saved():
    group, fields = callset("index")
    counts, moved = sw.count_alleles(group["call_genotype"], 3), group["variant_position"] + 50
    wider = group.assign(variant_AC=counts, variant_rank=np.arange(300.0), variant_position=moved)
    keys = [key for key in wider if key != "call_genotype"]
    saved = wider[keys].save("c.vcz")
    assert sorted(saved) == sorted(keys)
    assert "variant_AC" not in group
    assert (saved["variant_AC"].chunks, saved["variant_rank"].axes) == ((16, 3), ("variants",))
    wanted = overlapping(fields, 2, 200, 400)
    assert_same(saved.region("chr3:250-450")["variant_AC"], counts.compute()[wanted])


def test_a_field_that_does_not_fit_is_refused():
    group, _ = callset("neither")
    with pytest.raises(ValueError, match="has 10 variants, and"):
        group.assign(short=group["variant_id"][:10])
    with pytest.raises(ValueError, match="axis of 7 without a name"):
        group.assign(odd=np.zeros(7))
    with pytest.raises(KeyError, match="no key 'nope'"):
        group[["variant_id", "nope"]]


@pytest.mark.parametrize("samples", ["C,007", "names"])
def test_the_command_selects_regions_and_samples(samples):
    group, fields = callset("index")
    Path("names").write_bytes(b"\xef\xbb\xbfC\r\n\r\n007\r\n")
    regions = ["--region", "chr1:1-100", "--region", "chr3"]
    slabwise("select", "b.vcz", "c.vcz", *regions, "--samples", samples)
    wanted = overlapping(fields, 0, 1, 100) | overlapping(fields, 2, 0, 9999)
    expected = group["call_genotype"].compute()[wanted][:, [2, 0]]
    assert_same(sw.open("c.vcz", "call_genotype"), expected)


@pytest.mark.parametrize("contig", [[0] * 8 + [2] * 4 + [1] * 4, [1] * 4 + [0] * 12])
def test_contigs_in_another_order_than_the_header_s_are_not_taken_for_empty(contig):
    for key, values in {"contig": contig, "position": range(1, 17)}.items():
        sw.asarray(np.array(values), axes=["variants"]).save("a.vcz", f"variant_{key}", chunks=2)
    zarr.open_group("a.vcz").attrs["contigs"] = ["1", "2", "10"]
    with pytest.raises(ValueError, match="not sorted"):
        sw.open_group("a.vcz").region("2")


def test_a_store_that_xarray_has_changed_has_no_stale_index():
    group, fields = callset("index")
    dataset = group.to_xarray()
    moved = dataset.assign(variant_position=dataset.variant_position + 5000)
    moved.to_zarr("moved.vcz", zarr_format=2, consolidated=False)
    found = sw.open_group("moved.vcz").region(np.array(["chr1:5001-5400"]))
    assert ids(found) == np.flatnonzero(overlapping(fields, 0, 1, 400)).tolist()


def test_masked_padded_and_dotted_cohorts_and_a_lazy_number_of_alleles():
    calls = calls_of((8, 4, 2))
    expected = np.stack([counted(calls[:, own], 3) for own in ([0, 2], [3])], 1)
    for cohorts in (["a", ".", "a ", "b"], np.ma.array([0, 1, 0, 1], mask=[0, 1, 0, 0])):
        assert_same(sw.count_alleles(calls, sw.asarray(calls).max() + 1, cohorts=cohorts), expected)
    with pytest.raises(TypeError, match="each sample's cohort"):
        sw.count_alleles(calls, 3, cohorts={"a": [0, 1]})


def test_text_from_pandas_can_be_assigned_and_saved():
    group, _ = callset("neither")
    saved = group.assign(sample_country=pd.Series(["UK", "Mali", "UK"], dtype=object)).save("c.vcz")
    assert saved["sample_country"].tolist() == ["UK", "Mali", "UK"]


def test_windows_without_a_variant_in_xarray():
    dataset = callset("neither")[0].to_xarray()
    sums = [
        own.variant_id.groupby_bins(dataset.variant_position.compute(), [-9, 0, 500, 1000]).sum()
        for own in (dataset, dataset.compute())
    ]
    np.testing.assert_array_equal(*sums)
