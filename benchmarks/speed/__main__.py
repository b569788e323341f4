"""python -m benchmarks.speed [CASE ...] [--data NUSCENES] [--torch PYTHON]

Checks that the implementations agree, then times them. Each case runs in a process of its own,
so its peak memory is its own. Without --data, frames are generated. Weights are always random.
"""

import argparse
import functools
import sys
from pathlib import Path

from benchmarks.speed import archive, attention, host, measure, network, points

CASES = {
    "attention": attention.compare,
    "paper-prediction": functools.partial(network.prediction, "paper"),
    "paper-training": functools.partial(network.training, "paper"),
    "base-prediction": functools.partial(network.prediction, "base"),
    "base-training": functools.partial(network.training, "base"),
    "gitnet-training": network.gitnet_training,
    "points": points.compare,
    "sess-training": network.sess_training,
    "rpl-training": network.rpl_training,
    "loader": host.loader,
    "query": host.query,
    "frames": host.frames,
    "tables": archive.tables,
    "search": archive.search,
}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--data", type=Path, help="take real frames from this dataset")
    parser.add_argument("--torch", default=sys.executable, help="a Python with PyTorch")
    parser.add_argument("--tiny", action="store_true", help="small sizes, to test this command")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")

    limits = measure.in_new_process(measure.limits, options.tiny)
    print(limits, flush=True)
    setting = measure.Setting(limits, options.data, options.torch, options.tiny)
    for name in options.cases or CASES:
        print(f"\n== {name}", flush=True)
        measure.in_new_process(measure.run, CASES[name], setting)


if __name__ == "__main__":
    main()
