"""These tests use the installed wheel, a Docker engine, and a static `/bin/busybox`."""

import io
import subprocess
import tarfile
import uuid

import eip
import pytest


def docker(*words, **more):
    return subprocess.run(["docker", *words], check=True, stdout=subprocess.PIPE, **more).stdout


def busybox_root():
    """A filesystem with no Python and no bash, and with the users root and worker."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:

        def add(name, kind, content=b"", **fields):
            entry = tarfile.TarInfo(name)
            entry.type, entry.size, entry.mode = kind, len(content), 0o755
            for field, value in fields.items():
                setattr(entry, field, value)
            archive.addfile(entry, io.BytesIO(content))

        archive.add("/bin/busybox", "bin/busybox")
        for applet in subprocess.check_output(["/bin/busybox", "--list"], text=True).split():
            if applet != "busybox":
                add(f"bin/{applet}", tarfile.SYMTYPE, linkname="busybox")
        users = b"root:x:0:0::/root:/bin/sh\nworker:x:1000:1000::/home/worker:/bin/sh\n"
        add("etc/passwd", tarfile.REGTYPE, users, mode=0o644)
        add("etc/group", tarfile.REGTYPE, b"root:x:0:\nworker:x:1000:\n", mode=0o644)
        add("root", tarfile.DIRTYPE, mode=0o700)
        add("home/worker", tarfile.DIRTYPE, uid=1000, gid=1000)
        add("tmp", tarfile.DIRTYPE, mode=0o1777)
    return packed.getvalue()


def imported(root, *changes):
    name = f"eip-python-test:{uuid.uuid4().hex[:12]}"
    docker("import", *(f"--change={change}" for change in changes), "-", name, input=root)
    yield name
    for container in docker("ps", "-aq", f"--filter=ancestor={name}").split():
        subprocess.run(["docker", "rm", "-fv", container], capture_output=True)
    docker("rmi", name)


@pytest.fixture(scope="session")
def image():
    """Busybox, as root."""
    yield from imported(busybox_root())


@pytest.fixture(scope="session")
def worker_image():
    """Busybox, as a user who is not root."""
    yield from imported(busybox_root(), "USER worker", "WORKDIR /home/worker")


@pytest.fixture(scope="session", autouse=True)
def own_store(tmp_path_factory):
    """Keeps the tests from the user's named environments."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME"):
            patch.setenv(name, str(tmp_path_factory.mktemp("store")))
        yield


@pytest.fixture
def box(tmp_path):
    with eip.enter("local", cwd=tmp_path) as box:
        yield box


@pytest.fixture
def environment_id():
    return f"eip-python-test-{uuid.uuid4().hex[:12]}"
