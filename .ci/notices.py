#!/usr/bin/env python3
"""Writes the notices for all that is linked into what we ship to the file that is named.

It fails if a crate has no licence that we can ship, or lacks that licence's text.
"""

import html
import json
import platform
import re
import subprocess
import sys
import tempfile
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Package = dict[str, Any]

ROOT = Path(__file__).resolve().parent.parent
TARGET = f"{platform.machine()}-unknown-linux-gnu"
PROGRAMS = {"envd": "eip-envd", "eip": "eip-cli", "the Python module": "eip-python"}

# These are the licences that we can ship, each with words that show that its text is there.
ALLOWED = {
    "Apache-2.0": "terms and conditions for use, reproduction, and distribution",
    "BSD-2-Clause": "redistributions in binary form must reproduce",
    "BSD-3-Clause": "endorse or promote products derived from this software",
    "CC0-1.0": "statement of purpose",
    "IJG": "the independent jpeg group",
    "ISC": "distribute this software for any purpose with or without fee",
    "MIT": "permission is hereby granted, free of charge",
    "MIT-0": "permission is hereby granted, free of charge",
    "Unicode-3.0": "unicode license v3",
}
# These declare Apache-2.0 and are published without its text, which is the same for everyone.
PLAIN_APACHE = {"bollard-stubs", "kube", "kube-client", "kube-core"}
# Only tests and macros link these parts of the standard library.
UNLINKED = re.compile(r"lib(getopts|proc_macro|rustc_literal_escaper|sysroot|test)-")
LICENCE_NAME = re.compile(r"(authors|copying|copyright|licen[cs]e|notice|unlicense)(?!.*\.rs$)")
UNBUILT_FOLDERS = {"benches", "examples", "resources", "tests"}


def run(*command: str | Path) -> str:
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8")
    if done.returncode:
        sys.exit(f"notices: `{' '.join(map(str, command))}` failed")
    return done.stdout.strip()


def read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace").strip("\n")


def packages(*options: str | Path) -> dict[str, Package]:
    metadata = run("cargo", "metadata", "--format-version=1", "--filter-platform", TARGET, *options)
    return {f"{p['name']} {p['version']}": p for p in json.loads(metadata)["packages"]}


def program_crates() -> Iterator[tuple[Package, str]]:
    """Gives each crate that is not ours, with a program that links it."""
    known = packages("--locked")
    tree = f"cargo tree --locked --target={TARGET} --edges=normal,no-proc-macro --prefix=none"
    for program, root in PROGRAMS.items():
        for line in run(*tree.split(), "--package", root).splitlines():
            name, version, *_ = line.split()
            package = known[f"{name} {version.removeprefix('v')}"]
            if package["source"]:
                yield package, program


def standard_crates(sysroot: Path) -> Iterator[tuple[Package, str]]:
    """Gives the standard library's crates. Rust's own notices omit some, so this fetches them."""
    found = {
        (name.decode(), version.decode())
        for library in (sysroot / "lib/rustlib" / TARGET / "lib").glob("lib*.r*")
        if not UNLINKED.match(library.name)
        for name, version in re.findall(rb"/rust/deps/([\w-]+)-(\d[\d.]+)/", library.read_bytes())
    }
    if not found:
        sys.exit("notices: the standard library names no crates; use a toolchain from rustup")
    lines = ["[workspace]", "[package]", 'name = "std-crates"', 'edition = "2024"']
    lines += ["[lib]", 'path = "lib.rs"', "[dependencies]"]
    lines += [f'{n} = {{ version = "={v}", default-features = false }}' for n, v in found]
    with tempfile.TemporaryDirectory() as folder:
        manifest = Path(folder, "Cargo.toml")
        manifest.write_text("\n".join(lines))
        known = packages("--quiet", "--manifest-path", manifest)
    for name, version in found:
        for program in PROGRAMS:
            yield known[f"{name} {version}"], program


def holds(expression: str, accepts: Callable[[str], bool]) -> bool:
    """Says whether the accepted licences satisfy an SPDX expression."""
    expression = expression.replace("/", " OR ")
    if inner := re.search(r"\(([^()]*)\)", expression):
        value = "yes" if holds(inner[1], accepts) else "no"
        return holds(expression.replace(inner[0], f" {value} "), accepts)
    return any(
        all(term.strip() == "yes" or accepts(term.strip()) for term in choice.split(" AND "))
        for choice in expression.split(" OR ")
    )


def crate_texts(package: Package) -> list[str]:
    folder = Path(package["manifest_path"]).parent
    texts = []
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        named = any(LICENCE_NAME.match(part.lower().lstrip(".")) for part in parts)
        if named and path.is_file() and UNBUILT_FOLDERS.isdisjoint(parts):
            texts.append(read(path))
    if package["name"] in PLAIN_APACHE:
        texts.append(read(Path("/usr/share/common-licenses/Apache-2.0")))
    return texts


def fault(licence: str, texts: list[str]) -> str | None:
    words = " ".join(re.sub(r"(?m)^\s*(//|#|\*)", "", "\n".join(texts)).lower().split())
    if not holds(licence, ALLOWED.__contains__):
        return f"has no licence that we can ship: {licence or 'it declares none'}"
    if not holds(licence, lambda name: name in ALLOWED and ALLOWED[name] in words):
        return f"lacks the text of its licence: {licence}"
    return None


def standard_copyrights(documents: Path) -> str:
    page = read(documents / "COPYRIGHT-library.html")
    part = page.split("In-tree files</h2>")[1].split("<h2")[0]
    lines = (line.strip() for line in html.unescape(re.sub("<[^>]*>", "", part)).splitlines())
    return "\n".join(filter(None, lines)).replace("\nFile/", "\n\nFile/")


def main(output: Path) -> None:
    if not Path("/usr/share/doc/libc6-dev/copyright").exists():
        sys.exit("notices: glibc's notices come from libc6-dev, so this needs Debian or Ubuntu")
    sysroot = Path(run("rustc", "--print", "sysroot"))
    rust = sysroot / "share/doc/rust"
    crates: dict[str, Package] = {}
    programs: dict[str, set[str]] = defaultdict(set)
    for package, program in [*program_crates(), *standard_crates(sysroot)]:
        name = f"{package['name']} {package['version']}"
        crates[name] = package
        programs[name].add(program)

    # Texts that differ only in their spacing are printed once.
    texts: dict[str, tuple[str, list[str]]] = {}

    def add(owner: str, *owned: str) -> None:
        for text in owned:
            owners = texts.setdefault(" ".join(text.split()), (text, []))[1]
            if owner not in owners:
                owners.append(owner)

    def spdx(*names: str) -> list[str]:
        return [read(rust / "licenses" / f"{name}.txt") for name in names]

    add("glibc", read(Path("/usr/share/common-licenses/LGPL-2.1")))
    add("glibc", read(Path("/usr/share/doc/libc6-dev/copyright")))
    add("libgcc", *spdx("GCC-exception-3.1", "GPL-3.0-or-later"))
    add("Rust's standard library", standard_copyrights(rust))
    add("Rust's standard library", *spdx("Apache-2.0", "MIT", "BSD-2-Clause", "Unicode-3.0"))
    add("Rust's standard library", *spdx("LLVM-exception"))
    rows, faults = [], []
    for name, package in sorted(crates.items()):
        licence, owned = package["license"] or "", crate_texts(package)
        if problem := fault(licence, owned):
            faults.append(f"notices: {name} {problem}")
        add(name, *owned)
        rows.append(f"{name} ({', '.join(sorted(programs[name]))}): {licence}")
        if authors := [author.split("<")[0].strip() for author in package["authors"]]:
            rows.append(f"    by {', '.join(filter(None, authors))}")
    if faults:
        sys.exit("\n".join(faults))

    architecture = run("dpkg", "--print-architecture")
    notices = read(ROOT / ".ci/notices.txt").format(
        version=re.split("[@#]", run("cargo", "pkgid", "--package", "eip-envd"))[-1],
        machine=platform.machine(),
        target=TARGET,
        system=platform.freedesktop_os_release()["PRETTY_NAME"],
        glibc=run("dpkg-query", "-Wf", "${source:Version}", f"libc6-dev:{architecture}"),
        gcc=run("cc", "-dumpfullversion"),
        rust=run("rustc", "--version").split()[1],
        crates="\n".join(rows),
    )
    for text, owners in texts.values():
        heading = textwrap.fill(f"For {', '.join(owners)}:", 79, break_on_hyphens=False)
        notices += f"\n\n{'=' * 79}\n{heading}\n{'-' * 79}\n\n{text}"
    output.write_text(notices + "\n", encoding="utf-8")
    print(f"{output}: {len(crates)} crates, {len(texts)} texts")


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit("usage: .ci/notices.py OUTPUT")
    main(Path(sys.argv[1]))
