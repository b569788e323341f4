"""torch_points.py FOLDER DEVICE OPERATION SETTINGS: a point operation without custom kernels.

It reads FOLDER/inputs.npz, writes FOLDER/result.npy, and prints its time and memory as JSON.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from torch_peer import peak, seconds


def sampling(cloud: torch.Tensor, *, centres: int, **_: float) -> torch.Tensor:
    rows, gaps = torch.arange(len(cloud), device=cloud.device), cloud[..., 0] + torch.inf
    chosen = [torch.zeros_like(rows)]
    for _step in range(centres - 1):
        gaps = gaps.minimum((cloud - cloud[rows, chosen[-1], None]).square().sum(dim=-1))
        chosen.append(gaps.argmax(dim=1))
    return torch.stack(chosen, dim=1)


def ball_query(
    cloud: torch.Tensor, around: torch.Tensor, *, radius: float, neighbours: int, **_: float
) -> torch.Tensor:
    count = cloud.shape[1]
    numbers = torch.arange(count, device=cloud.device, dtype=torch.int32)
    inside = torch.where(torch.cdist(around, cloud) < radius, numbers, count)
    first = inside.topk(neighbours, largest=False).values
    return torch.where(first < count, first, first[..., :1])


def grouping(values: torch.Tensor, indices: torch.Tensor, **_: float) -> torch.Tensor:
    return values[torch.arange(len(values), device=values.device)[:, None, None], indices]


def interpolation(
    values: torch.Tensor, known: torch.Tensor, wanted: torch.Tensor, **_: float
) -> torch.Tensor:
    exact = torch.cdist(wanted, known, compute_mode="donot_use_mm_for_euclid_dist")
    distances, indices = exact.topk(3, largest=False)
    weights = torch.nn.functional.normalize(1 / (distances + 1e-8), p=1, dim=-1)
    return (weights[..., None] * grouping(values, indices)).sum(dim=2)


def main(folder: str, device: str, name: str, settings: str) -> None:
    inputs = [torch.tensor(x, device=device) for x in np.load(Path(folder, "inputs.npz")).values()]

    def run() -> torch.Tensor:
        return globals()[name.replace(" ", "_")](*inputs, **json.loads(settings))

    before = peak(device)
    print(json.dumps([min(seconds(run, device) for _ in range(3)), peak(device) - before]))
    np.save(Path(folder, "result.npy"), run().cpu().numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
