"""Check that trained models give ONNX Runtime's outputs on real photos.

Takes what export_trained.py wrote, or any other model with one fixed-size picture as its input.
For a classifier it also counts how often the best class agrees, and, where a photo's name is a
class index, how often it is right.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import ingot
from reference import TOLERANCES, Reference, default_precision, judge

# Mean and deviation in levels of 255. Models that are not listed use ImageNet's.
NORMALISATION = {"version-RFB-320": ([127.0] * 3, [128.0] * 3)}
IMAGENET = ([123.675, 116.28, 103.53], [58.395, 57.12, 57.375])


def read_photo(photo: Path, model: Path, height: int, width: int) -> np.ndarray:
    mean, std = NORMALISATION.get(model.stem, IMAGENET)
    with Image.open(photo) as stored:
        picture = ImageOps.fit(ImageOps.exif_transpose(stored).convert("RGB"), (width, height))
    pixels = (np.asarray(picture) - mean) / std
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)


def check(model: Path, photos: list[Path], device: str, precision: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "model.ingot")
        ingot.build(model, device=device, precision=precision).save(saved)
        engine = ingot.load(saved, device=device)
    reference = Reference(model)
    (source,) = reference.session.get_inputs()
    verdicts, best_classes = [], []
    for photo in photos:
        inputs = {source.name: read_photo(photo, model, *source.shape[2:])}
        got, want = engine.run(inputs), reference.run(inputs)
        verdicts.append(judge(got, want, precision))
        if list(want) == ["logits"]:
            truth = int(photo.stem) if photo.stem.isdigit() else -1
            best_classes.append((got["logits"].argmax(), want["logits"].argmax(), truth))

    errors, within = zip(*verdicts, strict=True)
    line = f"{model.stem:20} {precision}  median error {np.median(errors):.1e}"
    line += f"  worst {max(errors):.1e}  {sum(within)} of {len(photos)} photos within tolerance"
    if best_classes:
        ours, theirs, truths = np.array(best_classes).T
        line += f"  same best class {np.sum(ours == theirs)}"
        line += f"  right {np.sum(ours == truths)} (ONNX Runtime {np.sum(theirs == truths)})"
    print(line, flush=True)
    return all(within)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument(
        "--photos", type=Path, required=True, metavar="FOLDER", help="of .jpg files"
    )
    parser.add_argument("--count", type=int, default=20, help="photos to use, evenly spread")
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    parser.add_argument("--precision", choices=list(TOLERANCES))
    args = parser.parse_args()
    photos = sorted(args.photos.glob("*.jpg"))
    if not photos:
        parser.error(f"{args.photos} holds no .jpg file")
    photos = photos[:: max(len(photos) // args.count, 1)][: args.count]
    precision = args.precision or default_precision(args.device)
    passed = [check(model, photos, args.device, precision) for model in args.models]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
