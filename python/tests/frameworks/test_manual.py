"""Runs each Python block of the frameworks' page, with a local image in place of busybox."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from .needs import containers, framework

PAGE = (Path(__file__).parents[3] / "docs/frameworks.md").read_text()
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.S)


@pytest.mark.parametrize(
    ("module", "block"),
    [
        pytest.param(module, block, id=module)
        for module, block in zip(["inspect_ai", "pydantic_ai", "deepagents"], BLOCKS, strict=True)
    ],
)
def test_an_example_runs(module, block, image, tmp_path):
    framework(module)
    program = block.replace("docker:busybox", f"docker:{image}")
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert containers(image) == []
