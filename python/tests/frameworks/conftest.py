import os
from pathlib import Path

import pytest
from conftest import docker, imported

from .needs import containers, lack


@pytest.fixture(scope="session")
def debian():
    """Debian with Python, as a user who is not root."""
    if not (packed := os.environ.get("EIP_TEST_DEBIAN")):
        lack("EIP_TEST_DEBIAN, a file that frameworks/debian has made")
    yield from imported(Path(packed).read_bytes(), "USER worker", "WORKDIR /home/worker")


@pytest.fixture
def built(image):
    """For a test whose Dockerfile starts from `image`. It removes what that has built."""
    label = f"eip-python-test={image}"
    yield f"FROM {image}\nLABEL {label}\n"
    left = containers(image)
    for each in docker("images", "-q", f"--filter=label={label}").split():
        docker("rmi", each)
    assert left == []


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session", autouse=True)
def own_folders_and_no_telemetry(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("XDG_CACHE_HOME", "XDG_DATA_HOME", "INSPECT_LOG_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("framework")))
        patch.setenv("HARBOR_TELEMETRY", "0")
        patch.setenv("INSPECT_DISPLAY", "none")
        patch.setenv("LANGSMITH_TRACING", "false")
        # Harbor's LiteLLM would fetch a list of prices.
        patch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
        yield
