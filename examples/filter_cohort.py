"""Keeps the good variants of a cohort in VCF Zarr, and saves them with their allele counts.

Usage: python filter_cohort.py SOURCE TARGET.vcz MIN_QUALITY SAMPLE [SAMPLE ...]
"""

import sys

import numpy as np

import slabwise as sw


def main(source, target, min_quality, *names):
    callset = sw.open_group(source)
    samples = callset["sample_id"].compute().tolist()
    if unknown := set(names) - set(samples):
        sys.exit(f"{source} has no sample {min(unknown)!r}")
    subset = callset.isel(
        variants=callset["variant_quality"] >= float(min_quality),
        samples=[samples.index(name) for name in names],
    ).save(target)

    # A missing call is negative, and so equals no allele.
    calls = subset["call_genotype"]
    alleles = range(subset.sizes["alleles"])
    counts = np.stack([(calls == allele).sum(("samples", "ploidy")) for allele in alleles], 1)
    counts = counts.with_meta(axes=("variants", "alleles"), attrs=None)
    saved = counts.save(target, "variant_allele_count", chunks=(calls.chunks[0], -1))
    print(f"Saved {len(saved):,} variants; calls per allele: {saved.sum('variants').compute()}")


if __name__ == "__main__":
    if len(sys.argv) < 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
