import json
from pathlib import Path

import pytest

from tests import tiny


def run(name, **changes):
    """Runs a notebook, with other values for the settings of its first cell."""
    notebook = json.loads((Path(__file__).parents[1] / f"colab/{name}.ipynb").read_text())
    settings, *rest = ["".join(c["source"]) for c in notebook["cells"] if c["cell_type"] == "code"]
    exec(settings, names := {})
    assert changes.keys() <= names.keys()
    names |= changes
    for cell in rest:
        exec(cell, names)
    return names


@pytest.mark.slow
def test_the_notebooks_run_in_turn_at_small_size(teacher_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overrides = tiny.overrides(teacher_folder)
    first = run("first_result", overrides=overrides, size={"drives": 2, "frames_per_drive": 2})
    assert first["prediction"].frame.scene == "street-01"
    assert {"miou", "retrieval_map_visible"} <= run("evaluate")["scores"].metrics.keys()
    run("your_own_data", overrides=overrides)
    assert {"hits.csv", "frame.html", "scores.json"} <= {
        p.name for p in tmp_path.glob("runs/mine/*")
    }
