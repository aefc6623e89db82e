//! The code ranges and names of a process's methods, from one rundown and the later load events.
//!
//! Invariant: ranges do not overlap. The runtime reuses the addresses of dynamic methods, and the
//! later method replaces the earlier one.

use std::collections::{BTreeMap, HashMap};

use super::{
    decoder::Event,
    format::{Cursor, encode_string},
    providers::{RUNDOWN_PROVIDER, RUNTIME_PROVIDER},
};

pub const METHOD_RUNDOWN: u32 = 144;
pub const MODULE_RUNDOWN: u32 = 154;
const METHOD_LOAD: u32 = 143;
const MODULE_LOAD: u32 = 152;
/// The first call of a precompiled method. The event has no code size and no module.
const READY_TO_RUN_ENTRY_POINT: u32 = 159;
/// The assumed size of such a method, unless another method starts within it.
const ASSUMED_METHOD_SIZE: u64 = 2048;

#[derive(Default)]
pub struct MethodTable {
    /// Keyed by start address.
    methods: BTreeMap<u64, Method>,
    modules: HashMap<u64, Module>,
}

pub struct Method {
    /// `Namespace.Type.Method`.
    pub name: Box<str>,
    pub size: u64,
    pub module_id: u64,
    id: u64,
    token_and_flags: u64,
    type_name_size: usize,
    is_size_assumed: bool,
}

pub struct Module {
    pub file_name: String,
    /// The payload of the module's load event.
    pub payload: Vec<u8>,
}

impl MethodTable {
    /// Ignores an event that describes no method or module.
    pub fn record_event(&mut self, event: &Event) {
        match event.metadata.get_key() {
            (RUNTIME_PROVIDER, METHOD_LOAD) | (RUNDOWN_PROVIDER, METHOD_RUNDOWN) => {
                self.add_method(Cursor::new(event.payload))
            }
            (RUNTIME_PROVIDER, READY_TO_RUN_ENTRY_POINT) => {
                self.add_entry_point(Cursor::new(event.payload))
            }
            (RUNTIME_PROVIDER, MODULE_LOAD) | (RUNDOWN_PROVIDER, MODULE_RUNDOWN) => {
                self.add_module(event.payload)
            }
            _ => None,
        };
    }

    /// Returns the method that contains the call before `return_address`, and its start address.
    pub fn find_method(&self, return_address: u64) -> Option<(u64, &Method)> {
        let (&start, method) = self.methods.range(..=return_address).next_back()?;
        (return_address - start <= method.size).then_some((start, method))
    }

    #[cfg(target_os = "linux")]
    pub fn iter_methods(&self) -> impl Iterator<Item = (u64, &Method)> {
        self.methods.iter().map(|(&start, method)| (start, method))
    }

    pub fn get_module(&self, module_id: u64) -> Option<&Module> {
        self.modules.get(&module_id)
    }

    /// Returns an empty string if the module is unknown.
    pub fn get_module_name(&self, method: &Method) -> &str {
        self.get_module(method.module_id).map_or("", |module| &module.file_name)
    }

    fn add_method(&mut self, mut payload: Cursor) -> Option<()> {
        let (id, module_id, start) =
            (payload.read_u64()?, payload.read_u64()?, payload.read_u64()?);
        let (size, token_and_flags) = (payload.read_u32()?.into(), payload.read_u64()?);
        let method = Method::from_names(id, &mut payload)?;
        self.insert(start, Method { size, module_id, token_and_flags, ..method });
        Some(())
    }

    fn add_entry_point(&mut self, mut payload: Cursor) -> Option<()> {
        let method = Method::from_names(payload.read_u64()?, &mut payload)?;
        let (_signature, start) = (payload.read_string()?, payload.read_u64()?);
        if start == 0 || self.methods.contains_key(&start) {
            return None;
        }
        let previous = self.methods.range(..start).next_back().map(|(_, method)| method);
        let next = self.methods.range(start..).next();
        let size = next.map_or(u64::MAX, |(next_start, _)| next_start - start);
        // The code of one module is contiguous.
        let module_id = (previous.zip(next))
            .filter(|(previous, (_, next))| previous.module_id == next.module_id)
            .map_or(0, |(previous, _)| previous.module_id);
        let size = size.min(ASSUMED_METHOD_SIZE);
        self.insert(start, Method { size, module_id, is_size_assumed: true, ..method });
        Some(())
    }

    fn insert(&mut self, start: u64, method: Method) {
        let end = start.saturating_add(method.size);
        self.methods.extract_if(start..end, |_, _| true).for_each(drop);
        if let Some((&previous_start, previous)) = self.methods.range_mut(..start).next_back()
            && start - previous_start < previous.size
        {
            if previous.is_size_assumed {
                previous.size = start - previous_start;
            } else {
                self.methods.remove(&previous_start);
            }
        }
        self.methods.insert(start, method);
    }

    fn add_module(&mut self, payload: &[u8]) -> Option<()> {
        let mut cursor = Cursor::new(payload);
        let (module_id, _assembly_and_flags) = (cursor.read_u64()?, cursor.read_bytes(16)?);
        let file_name = cursor.read_string()?.rsplit(['/', '\\']).next()?.to_owned();
        self.modules.insert(module_id, Module { file_name, payload: payload.to_vec() });
        Some(())
    }
}

impl Method {
    /// Reads the type name and the method name from `payload`.
    fn from_names(id: u64, payload: &mut Cursor) -> Option<Self> {
        let (type_name, method_name) = (payload.read_string()?, payload.read_string()?);
        let separator = if type_name.is_empty() { "" } else { "." };
        Some(Self {
            name: [&type_name, separator, &method_name].concat().into(),
            size: 0,
            module_id: 0,
            id,
            token_and_flags: 0,
            type_name_size: type_name.len(),
            is_size_assumed: false,
        })
    }

    /// Returns the payload of a version 0 `METHOD_RUNDOWN` event, with an empty signature.
    pub fn encode_payload(&self, start: u64) -> Vec<u8> {
        let (type_name, method_name) = self.name.split_at(self.type_name_size);
        let method_name = &method_name[usize::from(!type_name.is_empty())..];
        let mut payload = [self.id, self.module_id, start].map(u64::to_le_bytes).concat();
        payload.extend((self.size as u32).to_le_bytes());
        payload.extend(self.token_and_flags.to_le_bytes());
        payload.extend([type_name, method_name, ""].into_iter().flat_map(encode_string));
        payload
    }
}
