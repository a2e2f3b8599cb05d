"""The files of genotypes, under the names that VCF Zarr gives their fields."""
