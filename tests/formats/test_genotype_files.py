"""PLINK, VCF and BCF, against bed-reader, bio2zarr and vcztools."""

import gzip
import os
import subprocess
import sys
from pathlib import Path

import bed_reader
import numpy as np
import pytest
from command import slabwise, vcztools_query
from support import CORPUS, assert_same, noise, require_corpus

import slabwise as sw
from slabwise.geometry.tuning import tuning

COUNTS = np.array([0, 1, 2, -127], "i1")[noise((11, 30)) % 4]
VCF = """##fileformat=VCFv4.2
##contig=<ID=1>
##contig=<ID=2>
##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">
#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT\tA\tB
1\t10\t.\tACGT\tA\t.\t.\t.\tGT\t0/1\t./.
1\t20\t.\tA\tC,G\t.\t.\t.\tGT\t2|1\t0/0
2\t5\t.\tA\tC\t.\t.\t.\tGT\t1/1\t0/1
"""


def write_bed(major="SNP"):
    fields = {
        "chromosome": ["X"] * 10 + ["1"] * 20,
        "bp_position": np.arange(30) * 10 + 1,
        "allele_1": ["A"] * 30,
        "allele_2": ["CTT"] * 30,
        "iid": ["NA", *map(str, range(10))],
    }
    bed_reader.to_bed("a.bed", COUNTS, fields, major=major)


@pytest.mark.parametrize("major", ["SNP", "individual"])
def test_any_selection_from_a_bed_in_either_order(major, monkeypatch, small_regions):
    monkeypatch.setattr(tuning, "raw_chunk_bytes", 150)
    monkeypatch.setattr(tuning, "local_gap_bytes", 4)
    write_bed(major)
    calls = np.stack([COUNTS == 2, COUNTS >= 1], 2).astype("i1").swapaxes(0, 1)
    calls[COUNTS.T < 0] = -1
    for key, expected in {
        None: COUNTS,
        "call_genotype": calls,
        "call_genotype_mask": calls < 0,
    }.items():
        for part in (
            ...,
            np.s_[3:, 5:10],
            np.s_[[9, 1, 2], ::-3],
            np.s_[..., -1],
            np.s_[::4],
            np.s_[::9, ::13],
        ):
            assert_same(sw.open("a.bed", key)[part], expected[part])


def test_a_bed_s_fields_are_those_that_bio2zarr_gives():
    from bio2zarr import plink

    write_bed()
    plink.convert("a", "theirs.vcz", worker_processes=0)
    ours, theirs = sw.open_group("a.bed"), sw.open_group("theirs.vcz")
    # bio2zarr reads the name "NA" as a missing value.
    assert ours["sample_id"][:2].tolist() == ["NA", "0"]
    for key in ours.keys() - {"filter_id", "sample_id"}:
        mine, other = (
            np.sort(g[key], -1) if key == "call_genotype" else g[key] for g in (ours, theirs)
        )
        assert (mine.tolist(), mine.axes) == (other.tolist(), other.axes)
    assert ours["variant_allele"][0].tolist() == ["CTT", "A"]
    assert ours.region("1:103-111")["variant_position"].tolist() == [101, 111]


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="vcztools needs Rust here")
def test_vcztools_reads_a_selection_from_a_bed():
    write_bed()
    slabwise("select", "a.bed", "part.vcz", "--region", "X:20-30", "--samples", "NA")
    spelled = {0: "0/0", 1: "0/1", 2: "1/1", -127: "./."}[COUNTS[0, 2]]
    assert vcztools_query("part.vcz", "%CHROM %POS %REF[ %GT]\\n", "-r", "X:22") == [
        f"X 21 CTT {spelled}"
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: os.truncate("a.bed", 50), r"a\.bed is truncated"),
        (lambda: os.remove("a.fam"), r"a\.fam does not exist; .*a\.bed needs it"),
        (lambda: Path("a.bim").write_text("1 a 0 1 A C\n"), "does not belong to its .bim"),
        (lambda: Path("a.bim").write_text("1 a 0 1 A\n" * 30), r"a\.bim .* six columns"),
        (lambda: Path("a.bim").write_text("1 a 0 x A C\n" * 30), "a position is not a number"),
    ],
)
def test_a_bad_fileset_is_named(change, message):
    write_bed()
    change()
    with pytest.raises((OSError, ValueError), match=message):
        sw.open_group("a.bed")["variant_position"]


def test_a_bim_and_a_fam_as_windows_saves_them():
    write_bed()
    expected = {key: array.tolist() for key, array in sw.open_group("a.bed").items()}
    for name in ("a.bim", "a.fam"):
        lines = Path(name).read_text().replace("\t", "  ").splitlines()
        Path(name).write_bytes(("\r\n".join(lines) + "\r\n\r\n").encode("utf-8-sig"))
    assert {key: array.tolist() for key, array in sw.open_group("a.bed").items()} == expected


def test_a_fam_with_more_columns_and_names_that_hold_spaces_and_converting_it_all():
    write_bed()
    Path("a.fam").write_text("".join(f"f\tJosé {n}\t0\t0\t0\t1\t2\n" for n in range(11)), "cp1252")
    slabwise("convert", "a.bed", "a.vcz")
    assert sw.open("a.vcz", "sample_id")[10].item() == "José 10"


def test_a_vcf_is_converted_once_and_again_when_it_changes(monkeypatch, capsys):
    Path("a.vcf").write_text(VCF)
    with sw.options(progress=True):
        group = sw.open_group("a.vcf")
    assert "Encode" in capsys.readouterr().err
    assert group.region("1:12")["call_genotype"].tolist() == [[[0, 1], [-1, -1]]]
    with monkeypatch.context() as patched:
        patched.setattr(subprocess, "Popen", None)
        assert_same(sw.open("a.vcf"), group["call_genotype"].compute())
        assert sw.open("a.vcf/sample_id").tolist() == ["A", "B"]
    Path("a.vcf").write_bytes(gzip.compress(VCF.replace("2|1", "0|2").encode()))
    assert sw.open("a.vcf")[1, 0].tolist() == [0, 2]
    assert (os.listdir(), sw.Cache().info().entries) == (["a.vcf"], 1)


def test_a_vcf_that_is_cut_or_unsorted_is_named_and_leaves_nothing():
    require_corpus()
    Path("cut.vcf.gz").write_bytes((CORPUS / "vcf/sample.vcf.gz").read_bytes()[:-28])
    with pytest.raises(OSError, match=r"cut\.vcf\.gz is damaged: it is truncated"):
        sw.open("cut.vcf.gz")
    Path("a.vcf").write_text(VCF.replace("1\t20", "1\t2"))
    with pytest.raises(ValueError, match=r"a\.vcf.*unsorted.*bcftools sort"):
        sw.open("a.vcf")
    assert sw.Cache().info().size == 0
