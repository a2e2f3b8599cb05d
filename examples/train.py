"""Trains a small U-Net on the CPU, and labels scans that it has not seen.

Run it as: python examples/train.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import slabwise as sw

AFFINE = [[-1, 0, 0, 30], [0, 1, 0, -20], [0, 0, 2, 5], [0, 0, 0, 1]]
LEAST_DICE = 0.8


def make_subject(folder, number):
    """A stand-in for a scan with thick slices: a noisy head in the air, with some bright balls."""
    rng = np.random.default_rng(number)
    grid = sw.asarray(np.zeros((56, 56, 28)), axes="xyz").with_meta(affine=AFFINE)
    x, y, z = (np.indices(grid.shape).T * [1, 1, 2]).T
    centres = rng.uniform(18, 38, (4, 3))
    seg = np.any([(x - a) ** 2 + (y - b) ** 2 + (z - c) ** 2 < 36 for a, b, c in centres], axis=0)
    head = (x - 28) ** 2 + (y - 28) ** 2 + (z - 28) ** 2 < 24**2
    images = {"t1": (head * (300 * seg + rng.normal(600, 120, grid.shape))).astype("i2")}
    images["seg"] = seg.astype("u1")
    paths = {name: folder / f"{number}_{name}.nii.gz" for name in images}
    for name, values in images.items():
        sw.asarray(values, like=grid).save(paths[name], overwrite=True)
    return paths


def prepare(subject):
    """Crops to the head, resamples to 1.5 mm, and standardises. All of it is lazy."""
    box = sw.bounding_box(subject["t1"] != 0)
    t1 = sw.resample(subject["t1"][box].astype("f4"), spacing=1.5)
    return {"t1": (t1 - t1.mean()) / t1.std(), "seg": sw.resample(subject["seg"], like=t1)}


class UNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.fine = nn.Sequential(nn.Conv3d(1, width, 3, padding=1), nn.LeakyReLU())
        self.coarse = nn.Sequential(
            nn.Conv3d(width, 2 * width, 3, stride=2, padding=1),
            nn.LeakyReLU(),
            nn.ConvTranspose3d(2 * width, width, 2, stride=2),
            nn.LeakyReLU(),
        )
        self.last = nn.Conv3d(2 * width, 2, 1)

    def forward(self, batch):
        fine = self.fine(batch)
        return self.last(torch.cat([fine, self.coarse(fine)], dim=1))


def train(subjects, cache):
    patches = sw.Patches(
        subjects,
        16,
        per_subject=8,
        labels=["seg"],
        sampler=sw.LabelSampler("seg"),
        prepare=prepare,
        augment=sw.Augment.nnunet(),
        cache=cache,
        seed=0,
    )
    loader = patches.loader(batch_size=4)
    torch.manual_seed(0)
    network = UNet()
    optimiser = torch.optim.Adam(network.parameters(), 0.01)
    for epoch in range(8):
        for batch in loader:
            loss = nn.functional.cross_entropy(network(batch["t1"]), batch["seg"][:, 0].long())
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")
    return network


def label(network, subject, target):
    """Goes back to the scan's own grid, where all that lies outside the crop is background."""
    scan, seg = sw.open(subject["t1"]), sw.open(subject["seg"], kind="labels")
    chances = sw.predict(
        prepare({"t1": scan, "seg": seg})["t1"], network, 16, mirror=True, activation="softmax"
    )
    found = sw.resample(chances, like=scan, outside=0).argmax("c").astype("u1")
    return sw.compare_labels(found.save(target, overwrite=True), seg)


def main(folder):
    folder.mkdir(exist_ok=True)
    subjects = [make_subject(folder, number) for number in range(8)]
    network = train(subjects[:6], sw.Cache(folder / "cache"))
    for number in (6, 7):
        scores = label(network, subjects[number], folder / f"{number}_found.nii.gz")
        print(f"subject {number}: Dice {scores.dice[0]:.2f}, HD95 {scores.hausdorff95[0]:.1f} mm")
        if scores.dice[0] < LEAST_DICE:
            sys.exit(f"the Dice score is below {LEAST_DICE}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
