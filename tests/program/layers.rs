//! Checks the code's imports against the layer tables in `docs/architecture.md`.

use std::fs;
use std::path::{Path, PathBuf};

/// The segments of a Rust path.
type ModulePath<'a> = Vec<&'a str>;

fn list_source_files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(directory) => directory.flat_map(|entry| list_source_files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

/// Reads a source file without its comment lines and its inline test module.
fn read_code(file_path: &Path) -> String {
    let text = fs::read_to_string(file_path).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    code.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

fn is_identifier_character(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// Consumes a path or `use` tree from `code`, and returns each of its paths, resolved relative to `base_path`.
fn parse_path_tree<'a>(code: &mut &'a str, mut base_path: ModulePath<'a>) -> Vec<ModulePath<'a>> {
    if let Some(rest) = code.strip_prefix('{') {
        *code = rest.trim_start();
        let mut paths = Vec::new();
        while !code.starts_with('}') {
            paths.extend(parse_path_tree(code, base_path.clone()));
            // Skips `as name`, `*` and the comma.
            *code = code[code.find([',', '}']).unwrap()..].trim_start_matches(',').trim_start();
        }
        *code = &code[1..];
        return paths;
    }
    let (name, rest) =
        code.split_at(code.find(|character| !is_identifier_character(character)).unwrap_or(code.len()));
    *code = rest;
    match name {
        "crate" => base_path.clear(),
        "super" => _ = base_path.pop(),
        "self" => {}
        "" => base_path.push("*"),
        _ => base_path.push(name),
    }
    let Some(rest) = code.strip_prefix("::") else { return vec![base_path] };
    *code = rest;
    parse_path_tree(code, base_path)
}

/// Returns the absolute form of every path in `code` that starts with `crate` or `super`. `module` contains `code`.
fn find_imported_paths<'a>(mut code: &'a str, module: &[&'a str]) -> Vec<ModulePath<'a>> {
    let mut paths = Vec::new();
    while let Some(start_offset) = ["crate::", "super::"].iter().filter_map(|prefix| code.find(prefix)).min()
    {
        // `pub(in crate::store)` is a visibility, not an import.
        let is_import = !code[..start_offset].ends_with("pub(in ")
            && !code[..start_offset].ends_with(is_identifier_character);
        code = &code[start_offset..];
        let tree_paths = parse_path_tree(&mut code, module.to_vec());
        if is_import {
            paths.extend(tree_paths);
        }
    }
    paths
}

/// Returns the child module that defines `name`, if `root_code` imports `name` from one, or else `name` itself.
fn resolve_reexport<'a>(root_code: &'a str, name: &'a str) -> &'a str {
    root_code
        .lines()
        .filter(|line| line.starts_with("use ") || line.starts_with("pub use "))
        .flat_map(|line| {
            let start_offset =
                root_code.substr_range(line).unwrap().start + line.find("use ").unwrap() + "use ".len();
            parse_path_tree(&mut &root_code[start_offset..], Vec::new())
        })
        .find(|path| path.last() == Some(&name))
        .map_or(name, |path| path[0])
}

/// Asserts that each child of `parent_module` imports only siblings from lower rows of the table that has the
/// column `heading`.
fn assert_layer_order(parent_module: &[&str], root_file: &str, heading: &str) {
    let (_, table) =
        include_str!("../../docs/architecture.md").split_once(&format!("| {heading} |")).unwrap();
    let layers: Vec<_> = table.lines().skip(2).map_while(|row| row.split('|').nth(1)).collect();
    let get_depth = |name: &str| {
        let depth = layers.iter().position(|names| names.contains(&format!("`{name}`")));
        depth.unwrap_or_else(|| panic!("the table \"{heading}\" has no row for {name}"))
    };
    let source_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let directory = source_directory.join(parent_module.join("/"));
    let root_code = read_code(&directory.join(root_file));
    let mut violations = Vec::new();
    for file_path in list_source_files(&directory) {
        let name = file_path.strip_prefix(&source_directory).unwrap().to_str().unwrap();
        let Some(stem) = name.strip_suffix(".rs") else { continue };
        let module: ModulePath = stem.trim_end_matches("/mod").split('/').collect();
        // Tests, the parent module and the binary may use any layer.
        if name.contains("tests") || module == parent_module || ["lib", "main"].contains(&stem) {
            continue;
        }
        let own_layer = module[parent_module.len()];
        let own_depth = get_depth(own_layer);
        let code = read_code(&file_path);
        for path in find_imported_paths(&code, &module) {
            let Some([imported_name, ..]) = path.strip_prefix(parent_module) else { continue };
            let layer = resolve_reexport(&root_code, imported_name);
            if layer != own_layer && get_depth(layer) <= own_depth {
                violations.push(format!("{name} imports {}", path.join("::")));
            }
        }
    }
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn top_level_modules_import_only_from_lower_layers() {
    assert_layer_order(&[], "lib.rs", "Layer");
}

#[test]
fn store_modules_import_only_from_lower_layers() {
    assert_layer_order(&["store"], "mod.rs", "Store layer");
}

#[test]
fn import_parser_resolves_relative_and_grouped_paths() {
    let code = "use crate::{acl, store::{self as data, raw::*},\n}; use super::super::disk::DiskTier;
                pub(in crate::store) fn run() { super::run(crate::sys::LIMIT) }";
    let paths = find_imported_paths(code, &["store", "raw", "index"]);
    assert_eq!(
        paths.iter().map(|path| path.join("::")).collect::<Vec<_>>(),
        ["acl", "store", "store::raw::*", "store::disk::DiskTier", "store::raw::run", "sys::LIMIT"]
    );
}
