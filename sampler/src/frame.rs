//! A stack frame before it is named. A return address is decremented, so that it is in the call.

use crate::module::ModuleRef;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Frame {
    Kernel {
        address: u64,
    },
    /// `address` is the one that the file states, which is the same for all processes.
    Elf {
        module: ModuleRef,
        address: u64,
    },
    /// Code outside ELF images, which only the process's runtime can name.
    Jit {
        module: ModuleRef,
        pid: u32,
        address: u64,
    },
    /// The root of a stack that could not be unwound to its end.
    Truncated,
    /// Follows a `Jit` leaf. The next frame is from the top of the stack, and is the leaf's caller
    /// only if the leaf has no stack frame. That is unknown until the leaf is named.
    PossibleCaller,
}

impl Frame {
    /// Returns an empty string for a marker.
    pub fn get_module_path(&self) -> &str {
        match self {
            Self::Kernel { .. } => "[kernel]",
            Self::Elf { module, .. } | Self::Jit { module, .. } => module.source.get_path(),
            Self::Truncated | Self::PossibleCaller => "",
        }
    }
}
