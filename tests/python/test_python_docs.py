"""The examples of docs/python.md, in order."""

import re
import subprocess
import sys
from pathlib import Path

from runtime_models import perceptron, save

PAGE = Path(__file__).parents[2] / "docs" / "python.md"


def test_examples_run(tmp_path):
    save(perceptron(), tmp_path / "model.onnx")
    code = "".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL))
    code += "assert np.allclose(np.concatenate(rows), y, atol=0.02)\n"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=False).returncode == 0
