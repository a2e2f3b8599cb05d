"""One rank of a training run: three epochs with four fresh workers each. test_loader.py runs it."""

import json
import os
import sys
import warnings
from pathlib import Path

import torch

import slabwise as sw


def prepare(subject):
    t1 = subject["t1"]
    return {**subject, "t1": ((t1 - t1.mean()) / float(t1.std())).astype("f4")}


def main(rank):
    warnings.simplefilter("ignore")
    torch.distributed.init_process_group(
        "gloo", f"file://{os.getcwd()}/group", rank=rank, world_size=2
    )
    subjects = json.loads(Path("subjects.json").read_text())
    settings = {"per_subject": 3, "sampler": sw.LabelSampler("seg"), "cache": sw.Cache("c")}
    datasets = [
        sw.Patches(subjects[::2], 8, seed=0, **settings),
        sw.Patches(subjects[1::2], 8, prepare=prepare, **settings),
    ]
    loaders, seen = [patches.loader(2, num_workers=4) for patches in datasets], []
    for epoch in range(3):
        for loader in loaders:
            batches = [torch.column_stack([b["subject"], b["corner"]]) for b in loader]
            seen.append(torch.cat(batches).tolist())
        torch.distributed.barrier()
        Path(f"epoch-{epoch}-is-over").touch()
        torch.distributed.barrier()
    Path(f"seen-{rank}.json").write_text(json.dumps(seen))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]))
