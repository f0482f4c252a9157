"""The build backend: maturin, after cargo has built the programs that go in the wheel.

It takes two settings, as in `pip wheel -C profile=dev ./python`. `profile` is cargo's, and
`programs` is a folder that has `eip` and `envd` already.
"""

import json
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

import maturin  # type: ignore[import-untyped]

PROGRAMS = ("eip", "envd")
SCRIPTS = Path(__file__).parent / "data/scripts"


def build_wheel(
    wheel_directory: str,
    config_settings: Mapping[str, str] | None = None,
    metadata_directory: str | None = None,
) -> str:
    settings = dict(config_settings or {})
    profile = settings.pop("profile", "release")
    folder = settings.pop("programs", None)
    programs = [Path(folder, name) for name in PROGRAMS] if folder else build_programs(profile)
    arguments = f"--locked --profile {profile} {settings.get('build-args', '')}"
    try:
        for program in programs:
            shutil.copy(program, SCRIPTS)
        wheel: str = maturin.build_wheel(wheel_directory, {"build-args": arguments})
        return wheel
    finally:
        for name in PROGRAMS:
            (SCRIPTS / name).unlink(missing_ok=True)


def build_programs(profile: str) -> list[Path]:
    if not shutil.which("cargo"):
        raise SystemExit("building eip-envd needs Rust, and `cargo` is not on PATH")
    build = ["cargo", "build", "--locked", "--profile", profile, "-p", "eip-cli", "-p", "eip-envd"]
    told = subprocess.run(
        [*build, "--message-format=json-render-diagnostics"], stdout=subprocess.PIPE, check=True
    )
    made = (json.loads(line).get("executable") for line in told.stdout.splitlines())
    return [Path(path) for path in made if path]


def build_sdist(sdist_directory: str, config_settings: Mapping[str, str] | None = None) -> str:
    raise SystemExit("this package is built from the whole repository; ask for a wheel")
