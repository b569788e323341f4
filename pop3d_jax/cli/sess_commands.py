"""The commands that a SESS model does in its own way."""

from argparse import Namespace

from tqdm import tqdm

from data_pipeline import damage, files
from pop3d_jax import sess
from pop3d_jax.cli.report import report


def evaluate(options: Namespace) -> None:
    model, dataset = sess.load(options.model), sess.open_dataset(options.data)
    if options.split == sess.labelled.UNLABELLED and options.split not in dataset.split_names():
        split = sess.unlabelled(model, dataset)
    elif options.split:
        split = dataset.split(options.split)
    else:
        own = model.description.recipe.data
        split = dataset.validation_split(own.val_split, own.train_split)
    report(sess.evaluate(model, split), options.out)


def predict(options: Namespace) -> None:
    model = sess.load(options.model)
    split = damage.screen(sess.open_dataset(options.data).split(options.split), lidar=True)
    for frame in tqdm(split, desc="predicting", unit="frame"):
        found, name = model.predict(frame), files.safe_name(frame.id)
        found.save(options.out / f"{name}.json")
        found.save_picture(options.out / f"{name}.png")
    print(f"Wrote boxes and pictures to {options.out}: {split.summary()}.")
