"""Trains a small 3D network to find balls in noise, on the CPU: python examples/train.py FOLDER"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import slabwise as sw


def make_subjects(folder, count=8, shape=(48, 56, 48)):
    rng, subjects = np.random.default_rng(0), []
    for number in range(count):
        seg = sw.balls(rng.uniform(8, 40, (5, 3)), shape, radius=5).astype("u1")
        t1 = (200.0 * seg + rng.normal(500, 120, shape)).astype("i2")
        subjects.append({key: folder / f"{number}_{key}.nii.gz" for key in ("t1", "seg")})
        t1.save(subjects[-1]["t1"], overwrite=True)
        seg.save(subjects[-1]["seg"], overwrite=True)
    return subjects


def standardise(subject):
    t1 = subject["t1"]
    return {**subject, "t1": ((t1 - t1.mean()) / t1.std()).astype("f4")}


def flip(item, rng):
    axes = tuple(axis for axis in (1, 2, 3) if rng.random() < 0.5)
    return {**item, "t1": np.flip(item["t1"], axes), "seg": np.flip(item["seg"], axes)}


def main(folder):
    patches = sw.Patches(
        make_subjects(folder),
        16,
        per_subject=8,
        labels=["seg"],
        sampler=sw.LabelSampler("seg"),
        prepare=standardise,
        transform=flip,
        cache=sw.Cache(folder / "cache"),
        seed=0,
    )
    loader = patches.loader(batch_size=4, num_workers=2, persistent_workers=True)
    torch.manual_seed(0)
    layers = nn.Conv3d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv3d(8, 1, 3, padding=1)
    network = nn.Sequential(*layers)
    optimiser = torch.optim.Adam(network.parameters(), 0.01)
    for epoch in range(4):
        total = 0
        for batch in loader:
            loss = nn.BCEWithLogitsLoss()(network(batch["t1"]), batch["seg"].float())
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
