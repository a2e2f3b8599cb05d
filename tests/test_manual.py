"""Every example in the README and the manual runs."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
from command import slabwise
from numpy.testing import assert_allclose
from scipy import ndimage
from support import noise, write_zarr

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
EXAMPLES = {
    page.relative_to(ROOT).as_posix().removeprefix("docs/"): examples
    for page in [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
    if (examples := re.findall(r"```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


def check_against_simpleitk():
    import SimpleITK as sitk

    found, scan, seg = (sitk.ReadImage(f"7_{name}.nii.gz") for name in ("found", "t1", "seg"))
    # Both refuse images that do not occupy the same physical space.
    sitk.LabelOverlay(scan, found)
    (overlap := sitk.LabelOverlapMeasuresImageFilter()).Execute(found, seg)
    assert overlap.GetDiceCoefficient() > 0.8


def check_seams(rings, large, **_):
    whole, starts = ndimage.zoom(rings, 3, mode="mirror"), range(0, 100, 20)
    apart = [[ndimage.zoom(rings[i : i + 20, j : j + 20], 3) for j in starts] for i in starts]
    assert abs(np.block(apart) - whole).max() > 10 > 1e-6 > abs(large.compute() - whole).max()


def check_against_scikit_allel(calls, fields, country, frequency, diversity, fst, components, **_):
    import allel

    at = fields["position"]
    keep = (at > 500_000) & (at <= 2_500_000) & (fields["quality"] > 30) & (calls < 2).all((1, 2))
    genotypes, at = allel.GenotypeArray(calls[keep]), at[keep]
    counts = [genotypes.count_alleles(1, np.flatnonzero(country == n)) for n in np.unique(country)]
    windows = {"size": 50_000, "start": 500_001, "stop": 2_500_000}
    for number, own in enumerate(counts):
        assert_allclose(frequency[:, number].compute(), own.to_frequencies(fill=0)[:, 1])
        assert_allclose(diversity[:, number], allel.windowed_diversity(at, own, **windows)[0])
    assert_allclose(fst, allel.windowed_hudson_fst(at, *counts[:2], **windows)[0])
    is_useful = (genotypes.count_alleles(1).min(1) > 1) & (genotypes.is_called().mean(1) >= 0.9)
    dosage = np.ma.masked_less(genotypes[is_useful].to_n_alt(fill=-1), 0)
    assert dosage.mask.any()
    expected, _ = allel.pca(np.where(dosage.mask, dosage.mean(1)[:, None], dosage), 2)
    # scikit-allel scales in float16, and a component's sign is arbitrary.
    assert_allclose(abs(components), abs(expected), atol=0.05)


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(page, request, monkeypatch):
    if "sw.view(" in str(EXAMPLES[page]):
        request.getfixturevalue("display")
        monkeypatch.setattr("napari.run", lambda force: None)
    write_zarr("demo/movie.zarr", noise((6, 40, 16, 16)), (1, 20, 16, 16))
    write_zarr("demo/genotypes.zarr", noise((2000, 20, 2), "u1") % 3, (500, 10, 2))
    names, ran = {}, 0
    for language, example in EXAMPLES[page]:
        if language == "python":
            exec(example, names)
            ran += 1
        # CI itself runs the lines that start with `make`.
        for line in re.findall("^slabwise (.*)", example, re.MULTILINE):
            slabwise(*shlex.split(line, comments=True))
            ran += 1
    assert ran
    if page == "gallery/population.md":
        check_against_scikit_allel(**names)
    if page == "how-to/zoom.md":
        check_seams(**names)
    if page == "gallery/unet.md":
        check_against_simpleitk()
    if page == "concepts/how-it-works.md":
        *_, shown = re.findall(r"```text\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
        assert shown in names["plan"]
    drawing = runpy.run_path(DOCS / "_pictures.py")
    if page in drawing["DRAWINGS"]:
        name, function = drawing["DRAWINGS"][page]
        drawing["draw"](function, names, "drawn.png")
        assert f"pictures/{name}.png" in (DOCS / page).read_text("utf-8")
