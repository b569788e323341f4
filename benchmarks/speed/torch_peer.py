"""torch_peer.py FOLDER DEVICE: deformable attention by `grid_sample`, the usual PyTorch fallback.

It runs in any Python that has PyTorch. It reads FOLDER/inputs.npz, writes its output and gradients
to FOLDER/results.npz, and prints its times as JSON.
"""

import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch


def attention(
    values: torch.Tensor, shapes: list[list[int]], positions: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    views, _, heads, channels = values.shape
    levels = values.split([height * width for height, width in shapes], dim=1)
    sizes = positions.new_tensor(shapes).flip(1)[:, None]
    grids = ((2 * positions + 1) / sizes - 1).transpose(1, 2).flatten(0, 1)
    weights = weights.transpose(1, 2).flatten(0, 1)[:, None]
    total = 0
    for index, (level, shape) in enumerate(zip(levels, shapes, strict=True)):
        maps = level.permute(0, 2, 3, 1).reshape(views * heads, channels, *shape)
        samples = torch.nn.functional.grid_sample(maps, grids[:, :, index], align_corners=False)
        # Summing level by level is faster than stacking the samples of all levels first.
        total = total + (samples * weights[:, :, :, index]).sum(dim=-1)
    return total.unflatten(0, (views, heads)).permute(0, 3, 1, 2)


def seconds(function: Callable[[], object], device: str) -> float:
    start = time.perf_counter()
    function()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def peak(device: str) -> int:
    host = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return torch.cuda.max_memory_allocated() if device == "cuda" else host


def main(folder: Path, device: str) -> None:
    stored = np.load(folder / "inputs.npz")
    values, positions, weights, cotangent = (
        torch.tensor(stored[name], device=device, requires_grad=True)
        for name in ("values", "positions", "weights", "cotangent")
    )
    shapes = stored["shapes"].tolist()

    @torch.no_grad()
    def forward() -> torch.Tensor:
        return attention(values, shapes, positions, weights)

    def both() -> tuple[torch.Tensor, ...]:
        output = attention(values, shapes, positions, weights)
        return output, *torch.autograd.grad(output, (values, positions, weights), cotangent)

    before = peak(device)
    times = [min(seconds(function, device) for _ in range(6)) for function in (forward, both)]
    print(json.dumps([*times, peak(device) - before]))
    np.savez(folder / "results.npz", *(each.detach().cpu().numpy() for each in both()))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
