//! Links `envd` statically, so that the same file runs in a guest that has no libraries.
//!
//! Cargo cannot turn `crt-static` on for one binary. So the linker is given a folder in which the
//! names of the shared libraries stand for their archives.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let cfg = |name: &str| env::var(format!("CARGO_CFG_TARGET_{name}")).unwrap_or_default();
    if cfg("ENV") != "gnu" {
        return;
    }
    // Every start reads this table, which packing makes a megabyte shorter.
    if unpacks_relocations() {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
    if cfg("FEATURE").contains("crt-static") {
        return;
    }
    let Some([libc, libm, libgcc, unwinder]) =
        archives(["libc.a", "libm.a", "libgcc.a", "libgcc_eh.a"])
    else {
        println!(
            "cargo::warning=there is no static glibc here, so this envd cannot be put in a guest"
        );
        return;
    };
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    let runtime = format!("GROUP({libc:?} {libgcc:?} {unwinder:?})");
    for (name, script) in
        [("libc.so", &runtime), ("libgcc_s.so", &runtime), ("libm.so", &format!("INPUT({libm:?})"))]
    {
        fs::write(folder.join(name), script).expect("the build folder is writable");
    }
    println!("cargo::rustc-link-arg-bins=-L{}", folder.display());
    println!("cargo::rustc-link-arg-bins=-static-pie");
}

fn linker() -> Command {
    Command::new(env::var_os("RUSTC_LINKER").unwrap_or_else(|| "cc".into()))
}

/// glibc can from 2.36, which is also when its header got the name.
fn unpacks_relocations() -> bool {
    let macros = linker().args(["-E", "-dM", "-include", "elf.h", "-xc", "/dev/null"]).output();
    macros.is_ok_and(|macros| String::from_utf8_lossy(&macros.stdout).contains("#define DT_RELR "))
}

fn archives<const N: usize>(names: [&str; N]) -> Option<[String; N]> {
    let find = |name| {
        let found = linker().arg(format!("-print-file-name={name}")).output().ok()?;
        let path = String::from_utf8(found.stdout).ok()?.trim().to_owned();
        Path::new(&path).is_absolute().then_some(path)
    };
    names.into_iter().map(find).collect::<Option<Vec<_>>>()?.try_into().ok()
}
