//! Reads the engine's own source, to hold it to its shape.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

const NOT_PARTS: [&str; 4] = ["mod", "simulation", "structure", "testing"];

/// Each module's code, without its comments and its `tests.rs`.
fn modules() -> BTreeMap<String, String> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/engine");
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let named = paths.map(|path| (path.file_stem().unwrap().to_str().unwrap().to_owned(), path));
    let parts = named.filter(|(name, _)| !NOT_PARTS.contains(&name.as_str()));
    parts.map(|(name, path)| (name, code(&path))).collect()
}

fn code(path: &Path) -> String {
    if let Ok(entries) = fs::read_dir(path) {
        let paths = entries.map(|entry| entry.unwrap().path());
        return paths.filter(|it| !it.ends_with("tests.rs")).map(|it| code(&it)).collect();
    }
    let source = fs::read_to_string(path).unwrap();
    source.split_inclusive('\n').filter(|line| !line.trim_start().starts_with("//")).collect()
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let mut left = modules();
    let imports = |code: &str, name: &str| {
        ["super", "engine"].iter().any(|parent| code.contains(&format!("{parent}::{name}")))
    };
    assert!(imports(&left["router"], "leases"));
    assert!(!left.values().any(|code| imports(code, "{")), "a grouped import would go unseen");
    while !left.is_empty() {
        let is_imported =
            |name: &String| left.iter().any(|(other, code)| other != name && imports(code, name));
        let top = left.keys().find(|name| !is_imported(name)).cloned();
        left.remove(&top.unwrap_or_else(|| panic!("there is a circle among {:?}", left.keys())));
    }
}

#[test]
fn only_the_router_names_the_engine_and_nothing_reaches_outside_it() {
    let outside = ["dyn Fn", "driver::", "events::", "channel", "Mutex", "tokio", "tracing"];
    for (name, code) in modules() {
        assert_eq!(code.contains("Engine"), name == "router", "{name}");
        assert_eq!(outside.iter().find(|word| code.contains(*word)), None, "{name}");
    }
}
