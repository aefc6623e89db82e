//! Modules: the files and anonymous regions that contain code, shared by all processes.
//!
//! Invariant: a file is opened at the first frame in it, and is used only if it is the inode that
//! the process mapped. A file that has replaced it at the same path never provides names.

use std::{
    fs::{self, File},
    hash::{Hash, Hasher},
    io,
    ops::{Deref, Range},
    os::unix::fs::MetadataExt,
    path::Path,
    sync::{Arc, OnceLock},
};

use procfs_core::process::MMapPath;
use rustc_hash::FxHashMap;

use crate::{elf_image::ElfImage, file_range::FileRange, inspector::OpenFile, proc_files};

pub const VDSO_PATH: &str = "[vdso]";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ModuleSource {
    File {
        path: String,
        device: (u32, u32),
        inode: u64,
    },
    Vdso,
    /// Memory that a JIT compiler has written.
    Anonymous,
}

impl ModuleSource {
    /// Classifies a mapping by the values that the kernel reports for it.
    pub fn from_mapping(path: &str, device: (u32, u32), inode: u64) -> Self {
        let path = path.strip_suffix(" (deleted)").unwrap_or(path);
        let is_memory = ["/memfd:doublemapper", "/dev/zero", "/anon_hugepage"].contains(&path);
        match path {
            VDSO_PATH => Self::Vdso,
            _ if inode == 0 || is_memory => Self::Anonymous,
            _ => Self::File { path: path.to_owned(), device, inode },
        }
    }

    /// Returns the name of the module in a profile.
    pub fn get_path(&self) -> &str {
        match self {
            Self::File { path, .. } => path,
            Self::Vdso => VDSO_PATH,
            Self::Anonymous => "[jit]",
        }
    }
}

pub struct Module {
    pub source: ModuleSource,
    /// `Ok(None)` if the module is not an ELF file.
    image: OnceLock<Result<Option<ElfImage>, String>>,
    loading_pid: OnceLock<u32>,
}

/// A process through which a module's file can be opened.
pub struct FileAccess {
    pub open_file: OpenFile,
    pub pid: u32,
    /// A process that probably has the same root file system, for when `pid` has exited.
    pub ancestor_pid: u32,
}

impl FileAccess {
    /// Tries each path to a mapped file. `map_files` and `exe` also reach a deleted file, but the
    /// first requires `CAP_SYS_ADMIN` or `CAP_CHECKPOINT_RESTORE`.
    fn open_mapped_file(&self, path: &str, inode: u64, range: &Range<u64>) -> io::Result<File> {
        let Self { open_file, pid, ancestor_pid } = *self;
        let check_inode = |metadata: fs::Metadata| {
            if metadata.is_file() && metadata.ino() == inode {
                return Ok(());
            }
            Err(io::Error::other("it was replaced after the process mapped it"))
        };
        let open_link = |pid: u32, name: &str| {
            let link = format!("/proc/{pid}/{name}");
            check_inode(fs::metadata(&link)?)?;
            File::open(link)
        };
        let open_path = |pid| {
            let file = open_file(pid, Path::new(path))?;
            check_inode(file.metadata()?).map(|()| file)
        };
        let open_through_process = |pid| {
            open_link(pid, &format!("map_files/{:x}-{:x}", range.start, range.end))
                .or_else(|_| open_link(pid, "exe"))
                .or_else(|_| open_path(pid))
        };
        open_through_process(pid)
            .or_else(|error| open_through_process(ancestor_pid).map_err(|_| error))
    }
}

impl Module {
    /// Returns the image, after opening it if this is the first call. `range` is its mapping.
    pub fn load_image(&self, access: &FileAccess, range: &Range<u64>) -> Option<&ElfImage> {
        self.image.get_or_init(|| {
            self.loading_pid.get_or_init(|| access.pid);
            let file = match &self.source {
                ModuleSource::File { path, inode, .. } => {
                    access.open_mapped_file(path, *inode, range).and_then(FileRange::from_file)
                }
                ModuleSource::Vdso => open_vdso(),
                ModuleSource::Anonymous => return Ok(None),
            };
            ElfImage::parse(file.map_err(|error| error.to_string())?)
                .map_err(|error| format!("malformed ELF file: {error}"))
        });
        self.get_image()
    }

    pub fn get_image(&self) -> Option<&ElfImage> {
        self.image.get()?.as_ref().ok()?.as_ref()
    }

    /// Returns the process through which the image was opened.
    pub fn get_loading_pid(&self) -> Option<u32> {
        self.loading_pid.get().copied()
    }

    pub fn get_load_error(&self) -> Option<&str> {
        self.image.get()?.as_ref().err().map(String::as_str)
    }
}

/// The kernel maps the same vDSO into every 64-bit process, so this one's copy is read.
fn open_vdso() -> io::Result<FileRange> {
    let mappings = proc_files::read_executable_mappings(std::process::id())?;
    let mapping = mappings.iter().find(|mapping| mapping.pathname == MMapPath::Vdso);
    let (start, end) = mapping.ok_or(io::ErrorKind::NotFound)?.address;
    Ok(FileRange::new(File::open("/proc/self/mem")?, start..end))
}

/// A reference that is compared and hashed by address.
#[derive(Clone)]
pub struct ModuleRef(Arc<Module>);

impl Deref for ModuleRef {
    type Target = Module;

    fn deref(&self) -> &Module {
        &self.0
    }
}

impl PartialEq for ModuleRef {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for ModuleRef {}

impl Hash for ModuleRef {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

#[derive(Default)]
pub struct ModuleCache(FxHashMap<ModuleSource, ModuleRef>);

impl ModuleCache {
    pub fn intern_module(&mut self, source: ModuleSource) -> ModuleRef {
        let create_module = |source: &ModuleSource| {
            ModuleRef(Arc::new(Module {
                source: source.clone(),
                image: OnceLock::new(),
                loading_pid: OnceLock::new(),
            }))
        };
        self.0.entry(source).or_insert_with_key(create_module).clone()
    }

    /// Closes the modules that no process maps and no recording refers to.
    pub fn remove_unused_modules(&mut self) {
        self.0.retain(|_, module| Arc::strong_count(&module.0) > 1);
    }
}
