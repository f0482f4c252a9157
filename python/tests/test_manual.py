"""Runs each Python block of the manual, with a local image in place of busybox."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGES = [
    Path(__file__).parents[2] / name
    for name in ("README.md", "docs/python.md", "docs/runtimes.md", "docs/checkpoints.md")
]
BLOCKS = [
    block for page in PAGES for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
]


def test_the_manual_has_examples():
    assert len(BLOCKS) > 5


@pytest.mark.parametrize("block", BLOCKS, ids=range(len(BLOCKS)))
def test_an_example_runs(block, image, environment_id):
    program = block.replace("docker:busybox", f"docker:{image}")
    subprocess.run(
        [sys.executable, "-c", program.replace("python-manual", environment_id)], check=True
    )
