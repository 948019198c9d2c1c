//! Imports point down the table in docs/architecture.md, and no folder has an import cycle.
//! Tests may import anything.

#![cfg(test)]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// A module or an item, as the segments of its path from the crate's root.
type ItemPath = Vec<String>;
/// For each module in one folder, the others there that it imports.
type Imports = BTreeMap<String, BTreeSet<String>>;

#[test]
fn the_table_lists_every_module() {
    let (rows, imports) = (rows(), top_level_imports());
    assert_eq!(Vec::from_iter(rows.keys()), Vec::from_iter(imports.keys()));
}

#[test]
fn no_module_imports_from_a_higher_row() {
    let rows = rows();
    for (module, imported) in top_level_imports() {
        for other in imported {
            let is_allowed = rows.get(&other).is_some_and(|row| *row >= rows[&module]);
            assert!(
                is_allowed,
                "`{module}` imports `{other}`, which is above it"
            );
        }
    }
}

/// A module and its own submodules may use each other. Siblings may not, even through a re-export.
#[test]
fn there_is_no_cycle() {
    let mut cycles = String::new();
    for (folder, imports) in imports_by_folder() {
        for (module, imported) in &imports {
            let closes_cycle = |other: &&String| reachable(&imports, other).contains(module);
            let others = Vec::from_iter(imported.iter().filter(closes_cycle));
            if !others.is_empty() {
                cycles += &format!("{}: {module} -> {others:?}\n", folder.join("/"));
            }
        }
    }
    assert!(cycles.is_empty(), "imports on a cycle:\n{cycles}");
}

#[test]
fn the_data_path_and_the_loader_are_apart() {
    let imports = top_level_imports();
    assert!(imports["proxy"].contains("policy") && !imports["proxy"].contains("config"));
    assert!(imports["config"].contains("policy") && !imports["config"].contains("proxy"));
}

#[test]
fn every_form_of_import_is_seen() {
    let code = "use crate::a::{x, y};\nuse crate::{b, c::{x, y},\n d::x,\n};\n// crate::no\n\
                fn f() { crate::e::x(super::super::f::x, super::sibling) }";
    let paths = named_paths(code, &["m".into(), "file".into()]);
    assert_eq!(
        Vec::from_iter(paths.iter().map(|path| path.join("/"))).join(" "),
        "a/x a/y b c/x c/y d/x e/x f/x m/sibling"
    );
}

/// Each module's row, counted from the top.
fn rows() -> BTreeMap<String, usize> {
    let page = fs::read_to_string(Path::new(ROOT).join("docs/architecture.md")).unwrap();
    let (_, table) = page.split_once("| Modules |").unwrap();
    let mut rows = BTreeMap::new();
    for (row, line) in table.lines().take_while(|l| !l.is_empty()).enumerate() {
        let names = line.split('|').nth(1).unwrap().split('`');
        rows.extend(names.skip(1).step_by(2).map(|name| (name.to_owned(), row)));
    }
    rows
}

fn reachable<'a>(imports: &'a Imports, from: &'a String) -> BTreeSet<&'a String> {
    let (mut seen, mut next) = (BTreeSet::new(), vec![from]);
    while let Some(module) = next.pop() {
        next.extend(imports[module].iter().filter(|other| seen.insert(*other)));
    }
    seen
}

fn top_level_imports() -> Imports {
    imports_by_folder().remove(&Vec::new()).unwrap()
}

fn imports_by_folder() -> BTreeMap<ItemPath, Imports> {
    let mut sources = BTreeMap::new();
    read_sources(&Path::new(ROOT).join("src"), &[], &mut sources);
    let mut folders = BTreeMap::<_, Imports>::new();
    for (module, code) in &sources {
        let (name, folder) = module.split_last().unwrap();
        let imports = folders.entry(folder.to_vec()).or_default();
        imports.entry(name.clone()).or_default();
        for path in named_paths(code, module) {
            let other = defining_module(&path, &sources);
            let shared = module.iter().zip(&other).take_while(|(a, b)| a == b);
            let shared = shared.count();
            if let (Some(from), Some(to)) = (module.get(shared), other.get(shared)) {
                let imports = folders.entry(module[..shared].to_vec()).or_default();
                imports.entry(from.clone()).or_default().insert(to.clone());
            }
        }
    }
    folders
}

/// Each module's code, without its tests.
fn read_sources(folder: &Path, parent: &[String], sources: &mut BTreeMap<ItemPath, String>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let module = match path.file_stem().unwrap().to_str().unwrap() {
            "lib" | "main" | "testing" => continue,
            stem if stem.ends_with("tests") => continue,
            "mod" => parent.to_vec(),
            stem => [parent, &[stem.to_owned()]].concat(),
        };
        if path.is_dir() {
            read_sources(&path, &module, sources);
        } else if path.extension().is_some_and(|ending| ending == "rs") {
            let text = fs::read_to_string(path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            sources.insert(module, code.to_owned());
        }
    }
}

/// The innermost module on the path, or the submodule from which that one imports the item.
fn defining_module(path: &[String], sources: &BTreeMap<ItemPath, String>) -> ItemPath {
    let depth = (1..=path.len()).rfind(|&depth| sources.contains_key(&path[..depth]));
    let (module, rest) = path.split_at(depth.unwrap_or(0));
    let uses = (sources.get(module).into_iter()).flat_map(|code| code.split("use ").skip(1));
    let mut imported = uses.flat_map(|tree| expand(&mut tokens(tree), module.to_vec()));
    let from_submodule = imported.find(|import| {
        let submodule = import.get(..=module.len());
        import.last() == rest.first() && submodule.is_some_and(|path| sources.contains_key(path))
    });
    from_submodule.map_or(module.to_vec(), |path| defining_module(&path, sources))
}

/// Every path in a module's code that starts with `crate` or `super`.
fn named_paths(code: &str, module: &[String]) -> Vec<ItemPath> {
    let lines = code.lines().filter(|l| !l.trim_start().starts_with("//"));
    let code = Vec::from_iter(lines).join("\n");
    let (mut tokens, mut paths) = (tokens(&code), Vec::new());
    while let Some(&token) = tokens.peek() {
        match token {
            "crate" | "super" => paths.extend(expand(&mut tokens, module.to_vec())),
            _ => _ = tokens.next(),
        }
    }
    paths
}

type Tokens<'a> = std::iter::Peekable<Box<dyn Iterator<Item = &'a str> + 'a>>;

fn tokens(code: &str) -> Tokens<'_> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let pieces = code.split_inclusive(move |c| !is_word(c));
    let split = pieces.flat_map(move |piece| {
        <[_; 2]>::from(piece.split_at(piece.trim_end_matches(|c| !is_word(c)).len()))
    });
    let tokens: Box<dyn Iterator<Item = &str>> = Box::new(split.filter(|t| !t.trim().is_empty()));
    tokens.peekable()
}

/// Reads one path or `use` tree, relative to `path`.
fn expand(tokens: &mut Tokens, mut path: ItemPath) -> Vec<ItemPath> {
    match tokens.next().unwrap_or_default() {
        "{" => {
            let mut paths = Vec::new();
            while tokens.peek().is_some() && tokens.next_if_eq(&"}").is_none() {
                paths.extend(expand(tokens, path.clone()));
                while tokens.next_if(|&t| t != "," && t != "}").is_some() {}
                tokens.next_if_eq(&",");
            }
            return paths;
        }
        "crate" => path.clear(),
        "super" => _ = path.pop(),
        "self" => {}
        name => path.push(name.to_owned()),
    }
    match tokens
        .next_if_eq(&":")
        .and_then(|_| tokens.next_if_eq(&":"))
    {
        Some(_) => expand(tokens, path),
        None => vec![path],
    }
}
