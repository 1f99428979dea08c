"""List, export or check the zoo's models. Needs PyTorch, torchvision and transformers."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from zoo.catalogue import MODELS
from zoo.export import export
from zoo.sensitivity import check


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("names", nargs="+", choices=list(MODELS), metavar="NAME")
    common.add_argument("--seed", type=int, default=0, help="seed of the weights and inputs")
    common.add_argument("--size", type=int, nargs="+", help="height and width, or token count")

    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="list the models")
    commands.add_parser("check", parents=[common], help="measure input and rounding sensitivity")
    exporting = commands.add_parser(
        "export", parents=[common], help="write NAME-BATCH.onnx and its inputs"
    )
    exporting.add_argument("--out", type=Path, required=True, metavar="DIR")
    exporting.add_argument("--batch", type=int, default=1)
    exporting.add_argument("--dynamic", action="store_true", help="symbolic batch and size")
    exporting.add_argument("--exporter", choices=("legacy", "dynamo"), default="legacy")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line."""
    parser = _parser()
    args = parser.parse_args(argv)
    if args.command == "list":
        for name, spec in MODELS.items():
            extent = "x".join(map(str, spec.size))
            print(f"{name:22} {extent:10} {', '.join(spec.inputs)} -> {', '.join(spec.outputs)}")
        return 0

    size = tuple(args.size) if args.size else None
    for name in args.names:
        if size and len(size) != len(MODELS[name].size):
            parser.error(f"{name} takes {len(MODELS[name].size)} value(s) for --size")
    for name in args.names:
        if args.command == "check":
            check(name, args.seed, size)
        else:
            shape = f"{args.batch}-{'x'.join(map(str, size))}" if size else args.batch
            path = args.out / f"{name}-{'dynamic' if args.dynamic else shape}.onnx"
            export(name, path, args.batch, args.seed, size, args.dynamic, args.exporter)
            print(path)
    return 0


if __name__ == "__main__":
    sys.exit(main())
