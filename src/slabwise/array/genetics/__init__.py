"""What is particular to genotypes: the layout of VCF Zarr, regions, and counts of alleles."""
