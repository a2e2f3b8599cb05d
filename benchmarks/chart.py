"""Draws the chart of the manual's page of benchmarks, from the ratios in that page's tables."""

from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
BARS = (
    ("Window a movie", "hand-made thread pool", "with a hand-made lookup table"),
    ("Window a movie", "Dask, tuned", "Dask, chunks of (1, 55, 250, 500)"),
    ("Linear zoom", "PyTorch", "PyTorch, given"),
    ("Cubic zoom", "SciPy", "The same, order 3"),
    ("Gaussian", "dask-image", "Gaussian, sigma 2", -1),
    ("Median", "DIPlib", "Median of 3x3x3", -1),
    ("Watershed", "bioimage-cpp", "| bioimage-cpp:"),
    ("Gram matrix", "BLAS, in memory", "The Gram matrix"),
    ("Augmented patches", "batchgeneratorsv2", "batchgeneratorsv2"),
    ("Inference", "MONAI", "A small 3D network"),
    ("Label", "cc3d", "Label a thresholded image"),
    ("Page of genotypes", "tensorstore, by hand", "tensorstore, given only"),
    ("Training patches", "memory maps, by hand", "Memory-mapped npy files"),
    ("Training patches", "TorchIO", "TorchIO's `Queue`"),
)


def ratio(page, words, which=0):
    """From the column "Ratio" of the first row that holds `words`."""
    for table in (part.splitlines() for part in page.split("\n\n") if part.startswith("|")):
        names = [name.strip() for name in table[0].split("|")]
        for row in (row for row in table if words in row and "Ratio" in names):
            return float(row.split("|")[names.index("Ratio")].split(",")[which])
    raise LookupError(f"no row of the page holds {words!r}")


def main():
    from matplotlib.figure import Figure

    page = (DOCS / "concepts/benchmarks.md").read_text("utf-8")
    bars = sorted((ratio(page, *where), f"{job}: {peer}") for job, peer, *where in BARS)
    ratios, names = zip(*bars)
    axes = (figure := Figure((8, 5), 100, layout="constrained")).subplots()
    colours = ["#2a6fb0" if value > 1 else "#c4552d" for value in ratios]
    axes.bar_label(
        axes.barh(names, [r - 1 for r in ratios], left=1, color=colours),
        [f" {r:g} " for r in ratios],
    )
    axes.set(
        xscale="log",
        xlim=(0.5, 2 * max(ratios)),
        xlabel="The peer's time over slabwise's, on two cores",
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "pictures/benchmarks.png")


if __name__ == "__main__":
    main()
