"""Build a Depth-Anything engine of dynamic size, and measure a photo with it.

python depth.py depth.onnx photo.jpg depth.png
"""

import sys
from pathlib import Path

import ingot
from ingot import vision

model, photo, output = map(Path, sys.argv[1:])
engine = ingot.build(model, precision="fp16", preprocess="depth-anything")
engine.save(model.with_suffix(".ingot"))

depth = vision.Model(engine).depth(photo)
print(f"from {depth.min():.2f} to {depth.max():.2f}")
vision.write_image(output, vision.draw_depth(depth))
