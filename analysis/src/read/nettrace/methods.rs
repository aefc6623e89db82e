//! Resolves code addresses to method names. Names are at the end of a trace, so this runs last.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::interner::Interner;
use crate::{
    model::{NameId, Profile, StackId, TRUNCATED_FRAMES, UNKNOWN_FRAME, get_file_name},
    read::{
        ReadError,
        bytes::{ByteCursor, decode_utf16},
        check_memory_limit,
    },
};

/// The runtime keeps this many innermost frames of a stack.
pub(crate) const MAX_STACK_DEPTH: usize = 100;

#[derive(Default)]
pub(super) struct MethodResolver {
    /// The code size, the id in `names` and the module id, by start address. Each compilation adds
    /// a range.
    ranges: BTreeMap<u64, (u32, u32, u64)>,
    /// The id in `names` of each module's path.
    modules: FxHashMap<u64, u32>,
    /// The class and method names, encoded as in the event.
    names: Interner,
    by_address: FxHashMap<u64, NameId>,
    by_name: FxHashMap<u32, NameId>,
}

/// Converts the raw stacks of a trace to stacks of a profile.
pub(super) struct StackResolver<'a> {
    pub methods: MethodResolver,
    pub stacks: &'a Interner,
    pub pointer_size: usize,
    /// Whether fleetcap recorded the trace. Another tool's activity stays in its trace.
    pub is_own_trace: bool,
}

impl StackResolver<'_> {
    pub fn resolve(&mut self, raw_stack: u32, profile: &mut Profile) -> Result<StackId, ReadError> {
        let stack =
            self.methods.resolve_stack(self.stacks.get(raw_stack), self.pointer_size, profile);
        check_memory_limit(profile.get_memory_size() + self.methods.get_memory_size())?;
        Ok(stack)
    }

    pub fn get_leaf_address(&self, raw_stack: u32) -> Option<u64> {
        ByteCursor(self.stacks.get(raw_stack)).read_pointer(self.pointer_size)
    }

    /// Removes an unnamed leaf below a named method. fleetcap's traces name all code except stubs,
    /// such as the one through which that method calls native code.
    pub fn remove_stub_frame(&self, stack: StackId, profile: &Profile) -> StackId {
        let mut names = profile.iter_frames(stack).map(|name| profile.get_name(name));
        let is_stub = names.next() == Some(UNKNOWN_FRAME)
            && names.next().is_some_and(|caller| caller != UNKNOWN_FRAME);
        if self.is_own_trace && is_stub { profile.stacks()[stack].caller } else { stack }
    }

    /// Returns whether `stack` runs only because of fleetcap's sessions.
    pub fn is_own_activity(&self, stack: StackId, profile: &Profile) -> bool {
        self.is_own_trace && is_diagnostics_stack(stack, profile)
    }
}

fn is_diagnostics_stack(stack: StackId, profile: &Profile) -> bool {
    const PREFIXES: [&str; 7] = [
        "Tracing.CounterGroup.",
        "Tracing.ActivityTracker",
        "Tracing.EventPipeEventProvider.Callback",
        "Tracing.EventSource.DoCommand",
        "Tracing.EventSource.SendCommand",
        "DiagnosticSourceEventSource",
        "DsesFilterAndTransform",
    ];
    let names = profile.iter_frames(stack).map(|name| profile.get_name(name));
    let mut names = names.filter_map(|name| name.strip_prefix("System.Diagnostics."));
    names.any(|name| PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
}

impl MethodResolver {
    /// Parses the payload of a method load or rundown event.
    pub fn add_method(&mut self, mut payload: ByteCursor) -> Option<()> {
        let (_method, module) = (payload.read_u64()?, payload.read_u64()?);
        let (start, size) = (payload.read_u64()?, payload.read_u32()?);
        let _token_and_flags = payload.take(8)?;
        let mut names = payload;
        let length = payload.read_utf16z()?.len() + payload.read_utf16z()?.len() + 4;
        let name = self.names.intern(names.take(length)?);
        self.ranges.insert(start, (size, name, module));
        Some(())
    }

    /// Parses the payload of a module load or rundown event.
    pub fn add_module(&mut self, mut payload: ByteCursor) -> Option<()> {
        let (module, _assembly_and_flags) = (payload.read_u64()?, payload.take(16)?);
        self.modules.insert(module, self.names.intern(payload.read_utf16z()?));
        Some(())
    }

    /// Adds a stack of addresses, the leaf first, to the profile.
    fn resolve_stack(
        &mut self,
        addresses: &[u8],
        pointer_size: usize,
        profile: &mut Profile,
    ) -> StackId {
        let frames = addresses.chunks_exact(pointer_size).rev();
        let root = match frames.len() {
            MAX_STACK_DEPTH => profile.intern_named_frame(Profile::ROOT, TRUNCATED_FRAMES),
            _ => Profile::ROOT,
        };
        let frames = frames.filter_map(|frame| ByteCursor(frame).read_pointer(pointer_size));
        frames.fold(root, |stack, address| {
            let name = self.resolve_address(address, profile);
            profile.intern_stack(stack, name)
        })
    }

    fn resolve_address(&mut self, address: u64, profile: &mut Profile) -> NameId {
        *self.by_address.entry(address).or_insert_with(|| {
            let range = self.ranges.range(..=address).next_back();
            // A return address is one past the end if the method ends in a call.
            match range.filter(|&(start, &(size, ..))| address - start <= size.into()) {
                Some((_, &(_, name, module))) => *self.by_name.entry(name).or_insert_with(|| {
                    let name = decode_utf16(self.names.get(name)).replace('\0', ".");
                    let path = self.modules.get(&module).map_or(&[][..], |&id| self.names.get(id));
                    profile.intern_frame(name.trim_matches('.'), get_file_name(&decode_utf16(path)))
                }),
                None => profile.intern_name(UNKNOWN_FRAME),
            }
        })
    }

    pub fn get_memory_size(&self) -> usize {
        self.names.memory_size
            + (self.ranges.len() + self.by_address.len() + self.modules.len()) * 48
    }
}
