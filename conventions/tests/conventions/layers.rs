//! Within a crate, a top-level module imports only the modules before it, so there are no cycles.

use std::{collections::BTreeSet, path::Path};

use syn::{ItemMod, ItemUse, UseTree, visit::Visit};

use crate::source::{SourceFile, read_rust_files};

const LAYERS: [(&str, &str); 6] = [
    ("protocol/src", "text model observations wire api"),
    ("common/src", "backoff setup queue"),
    ("analysis/src", "format model selection read frames merge detect report render"),
    (
        "controller/src",
        "clock rate_limit model settings tls store blob_store outbox messaging engine error auth \
         data_dir backup service integrations http bootstrap server",
    ),
    ("worker/src", "os capture iis settings host recipe collectors agent commands"),
    ("cli", "exit context output client interrupts download follow launch local mcp commands"),
];

#[test]
fn modules_import_only_lower_layers() {
    let mut violations = BTreeSet::new();
    for (directory, layers) in LAYERS {
        let get_layer = |module: &str| layers.split(' ').position(|layer| layer == module);
        for file in read_rust_files(&[directory]) {
            let module_path = get_module_path(file.path.strip_prefix(directory).unwrap());
            let Some(module) = module_path.first().cloned() else { continue };
            let layer = get_layer(&module)
                .unwrap_or_else(|| panic!("add {module} to the layers of {directory}"));
            for imported in list_imported_modules(&file, module_path) {
                if get_layer(&imported).is_some_and(|imported_layer| imported_layer > layer) {
                    violations.insert(format!("{} imports {imported}", file.path.display()));
                }
            }
        }
    }
    assert!(violations.is_empty(), "{violations:#?}");
}

/// Each entry is a directory of the controller, text that it must not contain, and the exempt files.
const RESTRICTED_TEXT: [(&str, &str, &[&str]); 5] = [
    ("controller/src", "sqlx", &["store"]),
    ("controller/src/store", "Timestamp::now", &[]),
    ("controller/src/service", "Timestamp::now", &[]),
    ("controller/src/service", "append_event", &["operation.rs"]),
    (
        "controller/src/service",
        "store.begin_write",
        // Besides `Operation`, only background tasks begin a transaction.
        &[
            "operation.rs",
            "alerts/exceptions.rs",
            "hosts/overdue_events.rs",
            "maintenance.rs",
            "recorders/reconciler.rs",
            "tests",
            "triggers.rs",
            "work_items.rs",
        ],
    ),
];

#[test]
fn controller_confines_sql_clock_reads_and_transactions() {
    for (directory, text, exempt_paths) in RESTRICTED_TEXT {
        for file in read_rust_files(&[directory]) {
            let path = file.path.strip_prefix(directory).unwrap();
            let is_exempt = exempt_paths.iter().any(|exempt_path| path.starts_with(exempt_path));
            assert!(is_exempt || !file.text.contains(text), "{} uses {text}", file.path.display());
        }
    }
}

/// Returns an empty path for a crate root.
fn get_module_path(relative_path: &Path) -> Vec<String> {
    let without_extension = relative_path.with_extension("");
    let names = without_extension.iter().map(|name| name.to_str().unwrap().to_owned());
    names.filter(|name| !["mod", "lib", "main"].contains(&name.as_str())).collect()
}

fn list_imported_modules(file: &SourceFile, module_path: Vec<String>) -> BTreeSet<String> {
    let mut visitor = ImportVisitor { depth: module_path.len(), modules: BTreeSet::new() };
    visitor.visit_file(&file.parse_syntax());
    visitor.modules
}

struct ImportVisitor {
    /// How many `super` segments lead from the current module to the crate root.
    depth: usize,
    modules: BTreeSet<String>,
}

impl ImportVisitor {
    fn add_path(&mut self, segments: &[String]) {
        let super_count = segments.iter().take_while(|segment| *segment == "super").count();
        let index = match segments[0].as_str() {
            "crate" => 1,
            _ if super_count == self.depth => super_count,
            _ => return,
        };
        self.modules.extend(segments.get(index).cloned());
    }

    fn add_use_tree(&mut self, prefix: &[String], tree: &UseTree) {
        let append = |ident: &syn::Ident| [prefix, &[ident.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.add_use_tree(&append(&path.ident), &path.tree),
            UseTree::Name(name) => self.add_path(&append(&name.ident)),
            UseTree::Rename(rename) => self.add_path(&append(&rename.ident)),
            UseTree::Glob(_) => self.add_path(prefix),
            UseTree::Group(group) => {
                group.items.iter().for_each(|item| self.add_use_tree(prefix, item))
            }
        }
    }
}

impl Visit<'_> for ImportVisitor {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_use_tree(&[], &item.tree);
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        self.depth += 1;
        syn::visit::visit_item_mod(self, item);
        self.depth -= 1;
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.add_path(
            &path.segments.iter().map(|segment| segment.ident.to_string()).collect::<Vec<_>>(),
        );
        syn::visit::visit_path(self, path);
    }
}
