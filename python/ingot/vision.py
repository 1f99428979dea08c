"""Pictures in; classes, boxes, masks and depth out."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from ingot import _native
from ingot._native import Engine, InputError

StrPath = str | os.PathLike[str]
# A file, or uint8 RGB of height x width x 3.
Picture = StrPath | np.ndarray


@dataclass(slots=True)
class Classification:
    """`score` is a probability. `label` is empty if the engine has no name for the class."""

    class_index: int
    score: float
    label: str


@dataclass(slots=True)
class Detection(Classification):
    """`box` is x1, y1, x2, y2 in the upright picture's pixels."""

    box: tuple[float, float, float, float]


def read_image(path: StrPath) -> np.ndarray:
    """Decode JPEG, PNG, WebP, PPM or PGM into upright uint8 RGB of height x width x 3."""
    return _native.read_image(path)


def write_image(path: StrPath, pixels: np.ndarray) -> None:
    """Write PNG, JPEG or PPM, by the path's extension."""
    _native.write_image(path, pixels)


def _pixels(picture: Picture) -> np.ndarray:
    return read_image(picture) if isinstance(picture, str | os.PathLike) else np.asarray(picture)


class Prediction:
    """A model's outputs for one picture. They stay on its device for as long as this lives."""

    def __init__(self, outputs: _native.Prediction) -> None:
        self._outputs = outputs

    def classes(self, top_k: int = 5) -> list[Classification]:
        """The most likely classes, best first."""
        return [Classification(*row) for row in self._outputs.classes(top_k)]

    def detections(self, threshold: float | None = None) -> list[Detection]:
        """The objects that score above `threshold` (the detection head's, or 0.25), best first."""
        return [Detection(*row) for row in self._outputs.detections(threshold)]

    def segmentation(self) -> np.ndarray:
        """Each pixel's class as int32, or -1 where a crop hid it."""
        return self._outputs.segmentation()

    def depth(self) -> np.ndarray:
        """Each pixel's depth as float32 in the model's units, or NaN where a crop hid it."""
        return self._outputs.depth()


class Model:
    """Runs an engine on pictures, with the preprocessing it was built with. Safe from threads."""

    def __init__(self, engine: Engine) -> None:
        self._model = _native.VisionModel(engine)

    def predict(self, picture: Picture) -> Prediction:
        return Prediction(self._model.predict(_pixels(picture)))

    def classify(self, picture: Picture, top_k: int = 5) -> list[Classification]:
        return self.predict(picture).classes(top_k)

    def detect(self, picture: Picture, threshold: float | None = None) -> list[Detection]:
        return self.predict(picture).detections(threshold)

    def segment(self, picture: Picture) -> np.ndarray:
        return self.predict(picture).segmentation()

    def depth(self, picture: Picture) -> np.ndarray:
        return self.predict(picture).depth()

    def predict_files(
        self, files: StrPath | Iterable[StrPath]
    ) -> Iterator[tuple[Path, np.ndarray, Prediction]]:
        """Each path, picture and prediction of a folder or of some files, as they become ready.

        All cores decode while the device works. Files that cannot be used are named by one
        `InputError`, after the others.
        """
        paths = (
            _native.list_images(files)
            if isinstance(files, str | os.PathLike)
            else [*map(Path, files)]
        )
        errors = []
        for item in iter(_native.FileStream(self._model, paths).next, None):
            if isinstance(item, bytes):
                errors.append(os.fsdecode(item))
            else:
                yield paths[item[0]], item[1], Prediction(item[2])
        if errors:
            raise InputError("\n".join(sorted(errors)))


def draw_segmentation(classes: np.ndarray) -> np.ndarray:
    """A mask in the colours of PASCAL VOC."""
    return _native.draw_segmentation(classes)


def draw_overlay(picture: Picture, classes: np.ndarray) -> np.ndarray:
    """The picture, tinted with the colours of every class but 0."""
    return _native.draw_overlay(_pixels(picture), classes)


def draw_depth(depth: np.ndarray) -> np.ndarray:
    """From dark blue at the map's lowest value to yellow at its highest."""
    return _native.draw_depth(depth)


def draw_detections(picture: Picture, detections: Sequence[Detection]) -> np.ndarray:
    """A copy of the picture with labelled boxes."""
    return _native.draw_detections(_pixels(picture), [astuple(found) for found in detections])
