import json
from pathlib import Path

import pytest

from tests import tiny


@pytest.mark.slow
def test_the_first_notebook_runs_at_small_size(teacher_folder, tmp_path):
    notebook = json.loads((Path(__file__).parents[1] / "colab/first_result.ipynb").read_text())
    settings, *rest = ["".join(c["source"]) for c in notebook["cells"] if c["cell_type"] == "code"]
    names = {}
    exec(settings, names)
    names["workdir"], names["overrides"] = tmp_path, tiny.overrides(teacher_folder)
    names["size"] = {"drives": 2, "frames_per_drive": 2}
    for cell in rest:
        exec(cell, names)
    assert names["prediction"].frame.scene == "street-01"
    assert (tmp_path / "demo.png").is_file()
