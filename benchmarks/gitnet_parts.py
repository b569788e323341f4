"""What GitNet's two stages give, and whether it learns the camera's height.

    python -m benchmarks.gitnet_parts [flat | pre-alignment | rays ...] --data DATA --workdir FOLDER
    python -m benchmarks.gitnet_parts height --workdir FOLDER

FOLDER keeps every run, so the command resumes.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from data_pipeline import files
from data_pipeline.sources import street
from pop3d_jax import caches, gitnet

STAGES = {
    "flat": {"model.pre_alignment": False, "model.rays.decoder_layers": 0},
    "pre-alignment": {"model.rays.decoder_layers": 0},
    "rays": {},
}


def stage(name: str, data: Path, folder: Path) -> None:
    if not (result := folder / name / "scores.json").exists():
        changes = STAGES[name] | {"data.prepared": str(folder / "prepared")}
        gitnet.train(gitnet.load_recipe("gitnet_cpu", changes), data, folder / name)
    metrics = json.loads(result.read_text())["metrics"]
    keys = [prefix + key for prefix in ("", "fixed_") for key in ("paved_iou", "car_iou", "miou")]
    print(f"{name}: {', '.join(f'{k} {metrics[k]:.1f}' for k in keys if k in metrics)}", flush=True)


def height(folder: Path) -> None:
    """32 still, level streets, each with a rig of its own height. The last 8 are held out."""
    data, size, preset = folder / "heights", (168, 336), 1.7
    if not data.exists():
        heights = np.random.default_rng(0).uniform(preset - 0.7, preset + 0.7, 32).tolist()
        with files.atomically(data) as scratch:
            street.write_drives(
                scratch,
                drives=32,
                frames_per_drive=1,
                image_size=size,
                camera_heights=heights,
                traffic=False,
                slope=0,
            )
            for name, drives in ("train", range(24)), ("val", range(24, 32)):
                lines = "".join(f"street-{drive:02d}\n" for drive in drives)
                (scratch / f"splits/{name}.txt").write_text(lines)
    changes = {"model.backbone.image_size": size, "model.height": preset, "steps": 600}
    changes |= {"data.prepared": str(folder / "prepared")}
    model = gitnet.train(gitnet.load_recipe("gitnet_cpu", changes), data, folder / "height")
    frames = gitnet.open_dataset(data).split("val")
    learned = np.concatenate([model.predict(frame).heights for frame in frames])
    true = np.array([camera.ego_from_camera[2, 3] for frame in frames for camera in frame.cameras])
    errors = np.abs(learned - true).mean(), np.abs(preset - true).mean()
    print("height: mean error {:.2f} m; that of the preset {:.2f} m".format(*errors))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", default=list(STAGES))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--workdir", type=Path, required=True)
    options = parser.parse_args()
    if unknown := set(options.parts) - {*STAGES, "height"}:
        parser.error(f"there is no part {min(unknown)}")
    if not options.data and options.parts != ["height"]:
        parser.error("the stages need --data")

    caches.keep_compiled_programs()
    for name in options.parts:
        height(options.workdir) if name == "height" else stage(name, options.data, options.workdir)


if __name__ == "__main__":
    main()
