"""The usual programs work unchanged with a host that gets a secret. It refuses them without one."""

import hashlib
import io
import json
import shutil
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pip
import pytest
from conftest import sh
from rig import BEARER, CURL, must, sandboxed


@pytest.fixture
def run(world):
    def run(script, *flags):
        return must(sandboxed(script, *world.with_secret("--allow-host", "api.test", *flags)))

    return run


def test_curl(run):
    assert "over 2.0" in run(f"{CURL} -f {BEARER} https://api.test/echo")


def test_wget(run):
    assert "over 1.1" in run("wget -O- --user me --password $API_KEY https://api.test/echo")


def test_node(run):
    Path("get.mjs").write_text("""
        const headers = { authorization: process.env.API_KEY };
        console.log(await (await fetch("https://api.test/echo", { headers })).text());
    """)
    assert "_API_KEY over" in run("node get.mjs")


def test_java(run):
    Path("Get.java").write_text("""
        import java.net.*;
        import java.net.http.*;
        class Get {
            public static void main(String[] none) throws Exception {
                var url = URI.create("https://api.test/echo");
                var key = System.getenv("API_KEY");
                var request = HttpRequest.newBuilder(url).header("Authorization", key).build();
                var text = HttpResponse.BodyHandlers.ofString();
                System.out.println(HttpClient.newHttpClient().send(request, text).body());
                var older = url.toURL().openConnection();
                older.setRequestProperty("Authorization", key);
                older.getInputStream().transferTo(System.out);
            }
        }
    """)
    printed = run("java Get.java")
    assert "over 2.0" in printed and "over 1.1" in printed


def test_git_clones_and_pushes_with_basic_auth(world, run):
    sh("git init -q --bare -b main project.git", cwd=world.www)
    run("""
        cd /tmp; git clone -q https://agent:$API_KEY@api.test/project.git one; cd one
        head -c 3000000 /dev/urandom > large; git add large
        git -c user.name=A -c user.email=a@example.com commit -qm pushed
        git push -q origin HEAD:main
        git clone -q https://agent:$API_KEY@api.test/project.git ../two; cmp large ../two/large
    """)
    assert sh("git log --format=%s", cwd=world.www / "project.git").stdout == "pushed\n"


def test_pip(world, run):
    folder, wheel = world.www / "simple/tiny", "tiny-1-py3-none-any.whl"
    folder.mkdir(parents=True)
    (folder / "index.html").write_text(f'<a href="{wheel}">{wheel}</a>')
    with zipfile.ZipFile(folder / wheel, "w") as archive:
        archive.writestr("tiny.py", "print('installed')")
        archive.writestr(
            "tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n"
        )
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("tiny-1.dist-info/RECORD", "")
    library = Path(pip.__file__).parent
    script = f"""
        python3 {library} install -q --disable-pip-version-check --target . \\
            --index-url https://me:$API_KEY@api.test/simple tiny
        python3 tiny.py
    """
    assert run(script, "--allow-read", library) == "installed\n"


def test_cargo(world, run):
    manifest, packed = b'[package]\nname = "tiny"\nversion = "1.0.0"\n', io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, content in {"Cargo.toml": manifest, "src/lib.rs": b""}.items():
            entry = tarfile.TarInfo(f"tiny-1.0.0/{name}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    index, digest = world.www / "index", hashlib.sha256(packed.getvalue()).hexdigest()
    (index / "ti/ny").mkdir(parents=True)
    (index / "tiny.crate").write_bytes(packed.getvalue())
    config = {"dl": "https://api.test/index/{crate}.crate", "auth-required": True}
    (index / "config.json").write_text(json.dumps(config))
    line = {"name": "tiny", "vers": "1.0.0", "deps": [], "features": {}, "cksum": digest}
    (index / "ti/ny/tiny").write_text(json.dumps(line))
    toolchain = subprocess.check_output(
        [shutil.which("rustc"), "--print", "sysroot"], text=True
    ).strip()
    script = f"""
        export PATH={toolchain}/bin:$PATH CARGO_REGISTRIES_OWN_TOKEN=$API_KEY
        export CARGO_REGISTRIES_OWN_INDEX=sparse+https://api.test/index/
        export CARGO_REGISTRY_GLOBAL_CREDENTIAL_PROVIDERS=cargo:token
        cargo new -q --vcs none user; cd user
        echo 'tiny = {{ version = "1", registry = "own" }}' >> Cargo.toml
        cargo fetch; ls ~/.cargo/registry/cache/*
    """
    assert run(script, "--allow-read", toolchain) == "tiny-1.0.0.crate\n"
