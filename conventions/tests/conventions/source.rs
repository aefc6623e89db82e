//! Finds and parses the workspace's Rust files.

use std::{
    fs,
    path::{Path, PathBuf},
};

use walkdir::WalkDir;

pub const PRODUCT_DIRECTORIES: [&str; 10] = [
    "analysis/src",
    "bin",
    "cli",
    "common/src",
    "controller/src",
    "jfr/src",
    "pprof/src",
    "protocol/src",
    "sampler/src",
    "worker/src",
];

pub struct SourceFile {
    /// Relative to the workspace root.
    pub path: PathBuf,
    pub text: String,
}

impl SourceFile {
    pub fn parse_syntax(&self) -> syn::File {
        syn::parse_file(&self.text).unwrap()
    }
}

pub fn get_workspace_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().to_owned()
}

/// Reads the Rust files at or below each of `relative_paths`, which must exist.
pub fn read_rust_files(relative_paths: &[&str]) -> Vec<SourceFile> {
    let root = get_workspace_root();
    let entries = relative_paths.iter().flat_map(|path| WalkDir::new(root.join(path)));
    let paths = entries.map(|entry| entry.unwrap().into_path());
    let read_file = |path: PathBuf| SourceFile {
        text: fs::read_to_string(&path).unwrap(),
        path: path.strip_prefix(&root).unwrap().to_owned(),
    };
    paths.filter(|path| path.extension() == Some("rs".as_ref())).map(read_file).collect()
}
