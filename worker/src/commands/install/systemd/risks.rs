//! Detects configurations that work, but are unsafe for a worker that runs as root.

use std::{os::unix::fs::MetadataExt, path::Path};

use crate::{os, settings::Settings};

const STICKY_BIT: u32 = 0o1000;

/// Returns a message for each risk, with its remedy.
pub fn list_risks(settings: &Settings, config: Option<&Path>) -> Vec<String> {
    let mut risks = Vec::new();
    if os::is_root() {
        // A journal holds the commands that undo a capture, so the data directory is trusted too.
        let mut trusted_paths = vec![settings.recipes_dir.clone(), settings.data_dir.clone()];
        trusted_paths.extend(config.map(Path::to_owned).into_iter().chain(std::env::current_exe()));
        let recipes = settings.recipes_dir.read_dir().into_iter().flatten().flatten();
        trusted_paths.extend(recipes.map(|recipe| recipe.path()));
        let trusted_paths: Vec<_> =
            trusted_paths.iter().flat_map(|path| path.canonicalize()).collect();
        let mut writable_paths: Vec<_> =
            trusted_paths.iter().filter_map(|path| find_writable_by_others(path)).collect();
        writable_paths.sort();
        writable_paths.dedup();
        risks.extend(writable_paths.iter().map(|path| {
            format!(
                "anyone who can change {0} can run commands as root; move fleetcap's files, or \
                 run `chown root {0}; chmod go-w {0}`",
                path.display()
            )
        }));
    }
    if is_in_memory(&settings.data_dir) {
        risks.push(format!(
            "{} is in memory, so after a power loss nothing would switch APM back on; put \
             `data_dir` on a disk",
            settings.data_dir.display()
        ));
    }
    risks
}

/// Returns `path` or its ancestor through which a user other than root can replace it.
fn find_writable_by_others(path: &Path) -> Option<&Path> {
    path.ancestors().find(|&ancestor| {
        ancestor.metadata().is_ok_and(|metadata| {
            // In a sticky directory such as /tmp, others can add entries but not replace them.
            let is_sticky_parent = ancestor != path && metadata.mode() & STICKY_BIT != 0;
            let is_group_writable = metadata.mode() & 0o020 != 0 && metadata.gid() != 0;
            metadata.uid() != 0
                || !is_sticky_parent && (is_group_writable || metadata.mode() & 0o002 != 0)
        })
    })
}

fn is_in_memory(directory: &Path) -> bool {
    let file_system =
        directory.ancestors().find_map(|directory| rustix::fs::statfs(directory).ok());
    file_system.is_some_and(|stats| stats.f_type == libc::TMPFS_MAGIC)
}
