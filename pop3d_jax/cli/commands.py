"""Each command, in a few lines over the Python API."""

import urllib.parse
from argparse import Namespace

from tqdm import tqdm

from data_pipeline import retrieval
from pop3d_jax import hosts, pop3d
from pop3d_jax.pop3d import evaluation, tally
from pop3d_jax.pop3d.demo import demo as run_demo
from pop3d_jax.pop3d.dry_run import dry_run
from pop3d_jax.teachers.queries import phrases


def demo(options: Namespace) -> None:
    recipe = pop3d.load_recipe(options.config, options.overrides)
    scores = run_demo(recipe, options.workdir, options.drives, options.frames_per_drive)
    print(f"On a simulated drive that the model has not seen:\n{scores}")
    print(f"The picture is {options.workdir / 'demo.png'}")


def prepare(options: Namespace) -> None:
    recipe = pop3d.load_recipe(options.config, options.overrides)
    pop3d.prepare(recipe, options.data, options.workdir, options.part)


def train(options: Namespace) -> None:
    recipe = pop3d.load_recipe(options.config, options.overrides)
    if options.dry_run:
        print(dry_run(recipe))
        return
    pop3d.train(recipe, options.data, options.workdir, profile=options.profile)


def evaluate(options: Namespace) -> None:
    queries = retrieval.read(options.retrieval) if options.retrieval else []
    dataset = pop3d.open_dataset(options.data)
    if options.split:
        split = dataset.split(options.split)
    elif queries:
        split = dataset.select(options.retrieval.stem, {query.frame_id for query in queries})
    else:
        split = dataset.validation_split()
    model = pop3d.load(options.model, options.overrides)
    labels = options.labels or (options.data / "gts" if options.protocol == "occ3d" else None)
    rules = {"protocol": options.protocol, "prompts": options.prompts, "labels": labels}
    if options.part:
        evaluation.count(model, split, queries, part=options.part, **rules).save(options.out)
    else:
        _report(pop3d.evaluate(model, split, queries, **rules), options)


def merge_scores(options: Namespace) -> None:
    _report(tally.merge([tally.Tally.read(path) for path in options.parts]), options)


def _report(scores: pop3d.Scores, options: Namespace) -> None:
    if hosts.is_first():
        print(scores)
        scores.save(options.out)


def predict(options: Namespace) -> None:
    for text in options.query + options.classes:
        phrases(text)  # Refuses an empty one before anything slow.
    model = pop3d.load(options.model, options.overrides)
    split = pop3d.open_dataset(options.data, need_lidar=model.needs_lidar).split(options.split)
    for frame in tqdm(split, desc="predicting", unit="frame"):
        prediction = model.predict(frame)
        name = urllib.parse.quote(frame.id, safe="")  # So that no id leads out of the folder.
        prediction.save(options.out / f"{name}.npz", options.query, options.classes)
        prediction.save_picture(options.out / f"{name}.png", options.query, options.classes)
    print(f"Wrote {len(split)} grids and pictures to {options.out}")


def export(options: Namespace) -> None:
    pop3d.Model.load(options.run).export(options.out, stablehlo_cameras=options.stablehlo)
    print(f"Exported {options.run} to {options.out}")


def import_weights(options: Namespace) -> None:
    recipe = pop3d.load_recipe(options.config, options.overrides)
    pop3d.import_weights(options.file, recipe).export(options.out)
    print(f"Every key of {options.file} fits. The model is in {options.out}")


COMMANDS = {
    command.__name__.replace("_", "-"): command
    for command in (demo, prepare, train, evaluate, predict, export, import_weights, merge_scores)
}
