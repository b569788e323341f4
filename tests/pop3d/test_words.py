import numpy as np
import pytest

from data_pipeline import geometry
from data_pipeline.errors import InputError
from data_pipeline.targets import pooling
from pop3d_jax import pop3d
from tests import rigs, tiny
from tests.tiny import succeeds


def test_a_trained_model_takes_another_vocabulary_and_keeps_it(untrained, frame, tmp_path):
    (words := tmp_path / "words.toml").write_text("[words]\nshelf = {}\npallet = {}")
    data = rigs.write(tmp_path, rigs.line_of(frame) | {"id": "a"})
    asked = ["--query", "car", f"--config.queries.vocabulary={words}"]
    succeeds("predict", untrained, "--data", data, *asked, "--out", tmp_path)
    pop3d.load(untrained, {"queries.vocabulary": str(words)}).export(tmp_path / "model")
    words.unlink()

    model = pop3d.load(tmp_path / "model")
    assert model.scorer.vocabulary.rivals == ("shelf", "pallet")
    scores = model.predict(frame).query("car")
    np.testing.assert_allclose(np.load(tmp_path / "a.npz")["scores"], scores, atol=2e-3)
    street = pop3d.load(tmp_path / "model", {"queries.vocabulary": ""})
    assert "road" in street.scorer.vocabulary.rivals
    with pytest.raises(InputError, match="Leave out seed"):
        pop3d.load(untrained, {"seed": 1})


def test_the_wall_behind_and_the_road_beside_a_person_are_not_that_person(frame):
    def block(xs, ys, zs):
        return np.stack(np.meshgrid(xs, ys, zs), axis=-1).reshape(-1, 3).astype(float)

    road = block(np.arange(4, 20, 0.25), np.arange(-6, 6, 0.25), [0])
    wall = block([20], np.arange(-6, 6, 0.2), np.arange(0.4, 3, 0.2))
    person = block([9], np.arange(-0.2, 0.21, 0.1), np.arange(0.3, 1.8, 0.1))
    sweep = np.concatenate([road, wall, person, np.full((1, 3), np.nan)])
    patches = np.array([28, 56])

    def patch_of(points):
        uv, _ = geometry.project(frame.image_from_ego[0], points)
        return np.floor(uv[:, ::-1] * patches) @ [1000, 1]

    def read(points):
        """Like a teacher's, it cannot tell apart what lies in one patch."""
        return np.float32(np.isin(patch_of(points), patch_of(person)))[:, None]

    survey = pooling.survey(sweep, frame.read_views(), tuple(patches))
    returns, features = sweep[survey.in_view], survey.pool(read(sweep))[survey.in_view]
    is_person = (returns[:, 0] == 9) & (returns[:, 2] > 0)
    fooled = returns[(read(returns)[:, 0] > 0) & ~is_person]
    assert (fooled[:, 0] == 20).any() and (fooled[:, 2] == 0).any()
    assert is_person.sum() == len(person)
    np.testing.assert_allclose(features[:, 0], is_person, atol=1e-6)


def test_only_returns_are_pooled_and_never_the_papers(teacher_folder, frame):
    overrides = tiny.overrides(teacher_folder)
    pooled, plain = (
        pop3d.load("teacher:cpu", overrides | {"targets.foreground": on}) for on in (True, False)
    )
    assert pooled.fingerprint != plain.fingerprint
    returns = frame.points_in_ego()
    points = np.concatenate([returns, returns + 0.013])
    ours, direct = (teacher.predict(frame).features_at(points) for teacher in (pooled, plain))
    changed = np.any(ours != direct, axis=1)
    assert changed[: len(returns)].any() and not changed[len(returns) :].any()
    np.testing.assert_array_equal(ours.any(axis=1), direct.any(axis=1))
    assert not pop3d.load_recipe("paper").targets.foreground
