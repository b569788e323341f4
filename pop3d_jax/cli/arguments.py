"""The command line's grammar."""

import argparse
from collections.abc import Sequence
from pathlib import Path

_OVERRIDE = "--config."
_OVERRIDE_HELP = "Change any key of the preset with --config.KEY=VALUE, as in --config.steps=100."


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The options, with every `--config.KEY=VALUE` gathered in `overrides`."""
    parser = _parser()
    options = parser.parse_args([word for word in argv if not word.startswith(_OVERRIDE)])
    options.overrides = {}
    for word in argv:
        if word.startswith(_OVERRIDE):
            key, equals, value = word.removeprefix(_OVERRIDE).partition("=")
            if not equals or not ("config" in options or "model" in options):
                parser.error(f"{word}: write --config.KEY=VALUE, with a command that has a preset")
            options.overrides[key] = value
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pop3d", description="From surround cameras to a 3D grid that answers text queries."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, epilog: str = "") -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, epilog=epilog)

    def add_data(to: argparse.ArgumentParser) -> None:
        to.add_argument(
            "--data", type=Path, required=True, help="nuScenes, or a folder with frames.jsonl"
        )

    def add_model_and_frames(to: argparse.ArgumentParser, default: str) -> None:
        to.add_argument("model", help="an exported folder, a run folder or teacher:PRESET")
        add_data(to)
        to.add_argument("--split", help=f"a split's name, or a list's path (default: {default})")

    demo = command("demo", "Train and query a model on a simulated street.", _OVERRIDE_HELP)
    demo.add_argument("--workdir", type=Path, default=Path("runs/demo"), help="default: runs/demo")
    demo.add_argument("--drives", type=int, default=9, help="the last is held out (default: 9)")
    demo.add_argument("--frames-per-drive", type=int, default=4, help="default: 4")
    demo.set_defaults(config="demo")

    for name, summary in (
        ("prepare", "Run the teacher on the training frames and store its targets."),
        ("train", "Prepare what is missing, train or resume, and score."),
    ):
        run = command(name, summary, _OVERRIDE_HELP)
        run.add_argument("--config", required=True, help="a preset, such as cpu, or a .py file")
        add_data(run)
        run.add_argument("--workdir", type=Path, required=True, help="the run folder")
    run.add_argument("--profile", action="store_true", help="trace three steps for TensorBoard")

    evaluate = command(
        "evaluate", "Score by a protocol and, given a list of queries, on retrieval."
    )
    add_model_and_frames(evaluate, "the frames that --retrieval names, or else val")
    evaluate.add_argument(
        "--protocol",
        choices=["raycast", "paper", "boxes", "occ3d"],
        default="raycast",
        help="they need, in this order: only LiDAR (default), lidarseg, boxes, Occ3D's labels",
    )
    evaluate.add_argument(
        "--prompts", help="the classes' words: paper, plain, a .toml file or zeroshot_weights.pth"
    )
    evaluate.add_argument("--labels", type=Path, help="Occ3D's gts folder (default: DATA/gts)")
    evaluate.add_argument("--retrieval", type=Path, metavar="CSV", help="a list of queries")
    evaluate.add_argument("--out", type=Path, required=True, help="the JSON file to write")

    predict = command("predict", "Write a voxel grid and a picture for each frame.")
    add_model_and_frames(predict, "every frame")
    for flag, summary in (("--query", "what to look for"), ("--classes", "label every voxel")):
        summary += "; 'bus|coach' gives one of them several phrases"
        predict.add_argument(
            flag, nargs="+", action="extend", default=[], metavar="TEXT", help=summary
        )
    predict.add_argument("--out", type=Path, required=True, help="the folder to write into")

    export = command("export", "Copy a run's newest weights into a folder that stands alone.")
    export.add_argument("run", type=Path, help="the run folder")
    export.add_argument("--out", type=Path, required=True, help="the folder to create")

    weights = command("import-weights", "Convert the POP-3D authors' checkpoint.", _OVERRIDE_HELP)
    weights.add_argument("file", type=Path, help="a .pth file, or the same keys in .safetensors")
    weights.add_argument("--config", default="paper", help="its architecture (default: paper)")
    weights.add_argument("--out", type=Path, required=True, help="the folder to create")
    return parser
