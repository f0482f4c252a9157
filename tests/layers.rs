//! Imports point one way: down the engine's layers, and in no circle among any crate's top-level modules.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};

/// From the top down.
const LAYERS: [&str; 7] = ["program", "server", "session", "methods", "config", "base", "sys"];

/// The paths that a file names, each as its segments. Its tests are left out.
#[derive(Default)]
struct Paths {
    all: Vec<Vec<String>>,
    prefix: Vec<String>,
}

impl Visit<'_> for Paths {
    fn visit_use_path(&mut self, path: &syn::UsePath) {
        self.prefix.push(path.ident.to_string());
        visit::visit_use_path(self, path);
        self.prefix.pop();
    }

    fn visit_use_name(&mut self, name: &syn::UseName) {
        self.all.push([&self.prefix[..], &[name.ident.to_string()]].concat());
    }

    fn visit_use_glob(&mut self, _: &syn::UseGlob) {
        self.all.push(self.prefix.clone());
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.all.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, module: &syn::ItemMod) {
        if module.ident != "tests" {
            visit::visit_item_mod(self, module);
        }
    }
}

fn paths_below(path: &Path) -> Vec<Vec<String>> {
    if let Ok(entries) = fs::read_dir(path) {
        return entries.flat_map(|entry| paths_below(&entry.unwrap().path())).collect();
    }
    if path.extension().is_none_or(|extension| extension != "rs") {
        return Vec::new();
    }
    let mut paths = Paths::default();
    paths.visit_file(&syn::parse_file(&fs::read_to_string(path).unwrap()).unwrap());
    paths.all
}

/// Which other top-level modules each one uses, also by way of the root's re-exports.
fn imports(source: &str) -> BTreeMap<String, BTreeSet<String>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(source);
    let mut modules = BTreeMap::<_, Vec<_>>::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        modules.entry(name).or_default().extend(paths_below(&path));
    }
    let root = ["lib", "main"].map(|name| modules.remove(name).unwrap_or_default()).concat();
    let home = |name: &String| {
        let exported = root.iter().filter(|path| path.last() == Some(name)).flatten();
        std::iter::once(name).chain(exported).find(|part| modules.contains_key(*part)).cloned()
    };
    let used_by = |(module, paths): (&String, &Vec<Vec<String>>)| {
        let names = paths.iter().filter(|path| path[0] == "crate").filter_map(|path| path.get(1));
        (module.clone(), names.filter_map(home).filter(|used| used != module).collect())
    };
    modules.iter().map(used_by).collect()
}

#[test]
fn the_engines_imports_point_down() {
    let imports = imports("envd/src");
    assert_eq!(imports.len(), LAYERS.len());
    for (at, layer) in LAYERS.into_iter().enumerate() {
        let upward: Vec<_> =
            LAYERS[..at].iter().filter(|it| imports[layer].contains(**it)).collect();
        assert!(upward.is_empty(), "{layer} imports from {upward:?}");
    }
    assert!(imports["session"].contains("methods"));
}

#[test]
fn no_crate_has_a_circle_of_modules() {
    let crates = [
        "checkpoints",
        "cli",
        "eip-spec",
        "envd-client",
        "files",
        "providers",
        "serving",
        "settings",
        "walk",
    ];
    for source in
        crates.map(|name| format!("{name}/src")).into_iter().chain(["tests/conformance".into()])
    {
        let mut left = imports(&source);
        while let Some(leaf) =
            left.keys().find(|it| left[*it].iter().all(|used| !left.contains_key(used))).cloned()
        {
            left.remove(&leaf);
        }
        assert!(left.is_empty(), "{source} has a circle among {left:#?}");
    }
}
