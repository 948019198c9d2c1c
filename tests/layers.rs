//! Modules import only downward, by the table in docs/architecture.md. Tests may import anything.

#![cfg(test)]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
/// What stands above the table: the crate's roots, and code that only tests compile.
const ABOVE: [&str; 3] = ["lib", "main", "fuzz"];

/// For each module, those that it names.
type Imports = BTreeMap<String, BTreeSet<String>>;

#[test]
fn the_table_lists_every_module() {
    let (rows, imports) = (rows(), imports());
    assert_eq!(Vec::from_iter(rows.keys()), Vec::from_iter(imports.keys()));
}

#[test]
fn no_module_imports_from_a_higher_row() {
    let rows = rows();
    for (module, imported) in imports() {
        for other in imported {
            let is_allowed = rows.get(&other).is_some_and(|row| *row >= rows[&module]);
            assert!(
                is_allowed,
                "`{module}` imports `{other}`, which is above it"
            );
        }
    }
}

#[test]
fn there_is_no_cycle() {
    let mut left = imports();
    let is_leaf = |left: &Imports, name: &String| left[name].iter().all(|n| !left.contains_key(n));
    while let Some(leaf) = left.keys().find(|name| is_leaf(&left, name)).cloned() {
        left.remove(&leaf);
    }
    assert!(left.is_empty(), "a cycle is among {:?}", left.keys());
}

#[test]
fn the_data_path_and_the_loader_are_apart() {
    let imports = imports();
    assert!(imports["proxy"].contains("policy") && !imports["proxy"].contains("config"));
    assert!(imports["config"].contains("policy") && !imports["config"].contains("proxy"));
}

#[test]
fn every_form_of_import_is_seen() {
    let code = "use crate::a::{x, y};\nuse crate::{b, c::{x, y},\n d::x,\n};\n// crate::no\n\
                fn f() { crate::e::x(super::super::f::x, super::no) }";
    assert_eq!(
        Vec::from_iter(named(code, 2)),
        ["a", "b", "c", "d", "e", "f"]
    );
}

/// Each module's row, counted from the top.
fn rows() -> BTreeMap<String, usize> {
    let page = fs::read_to_string(Path::new(ROOT).join("docs/architecture.md")).unwrap();
    let (_, table) = page.split_once("| Modules |").unwrap();
    let mut rows = BTreeMap::new();
    for (row, line) in table.lines().take_while(|l| !l.is_empty()).enumerate() {
        let names = line.split('|').nth(1).unwrap().split('`');
        let names = names.skip(1).step_by(2).filter(|n| !ABOVE.contains(n));
        rows.extend(names.map(|name| (name.to_owned(), row)));
    }
    rows
}

fn imports() -> Imports {
    let mut imports = Imports::new();
    for entry in fs::read_dir(Path::new(ROOT).join("src")).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        if !ABOVE.contains(&module) {
            let imported = imports.entry(module.to_owned()).or_default();
            collect(&path, 1, imported);
            imported.remove(module);
        }
    }
    imports
}

/// `depth` is how many `super`s lead from the file or folder to the crate's root.
fn collect(path: &Path, depth: usize, imported: &mut BTreeSet<String>) {
    let stem = path.file_stem().unwrap().to_str().unwrap();
    if stem.ends_with("tests") || stem == "testing" {
        return;
    }
    if path.is_dir() {
        for entry in fs::read_dir(path).unwrap() {
            collect(&entry.unwrap().path(), depth + 1, imported);
        }
    } else if path.extension().is_some_and(|ending| ending == "rs") {
        let text = fs::read_to_string(path).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        imported.extend(named(code, depth - usize::from(stem == "mod")));
    }
}

/// The modules at the crate's root that the code names.
fn named(code: &str, depth: usize) -> BTreeSet<String> {
    let lines = code.lines().filter(|l| !l.trim_start().starts_with("//"));
    let code = String::from_iter(lines).replace(&"super::".repeat(depth), "crate::");
    let word = |text: &str| {
        let letters = text.trim_start().chars();
        String::from_iter(letters.take_while(|&c| c.is_alphanumeric() || c == '_'))
    };
    let mut names = BTreeSet::new();
    for path in code.split("crate::").skip(1) {
        names.insert(word(path));
        let mut open = 0;
        for (at, c) in path.char_indices() {
            open += i32::from(c == '{') - i32::from(c == '}');
            match (open, c) {
                (0, _) => break,
                (1, '{' | ',') => _ = names.insert(word(path.split_at(at + 1).1)),
                _ => {}
            }
        }
    }
    names.remove("");
    names
}
