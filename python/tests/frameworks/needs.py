"""What these tests need, beside the package's own."""

import importlib.util
import os

import pytest
from conftest import docker


def lack(what):
    if os.environ.get("EIP_TEST_ALL"):
        pytest.fail(f"EIP_TEST_ALL is set, and this needs {what}")
    pytest.skip(f"needs {what}", allow_module_level=True)


def framework(*modules):
    for module in modules:
        if importlib.util.find_spec(module) is None:
            lack(f"{module}, from frameworks/requirements.txt")


def containers(image):
    return docker("ps", "-aq", f"--filter=ancestor={image}").decode().split()
