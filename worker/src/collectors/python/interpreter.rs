//! Walks the stacks of a running CPython process through `/proc/PID/mem`.
//!
//! Invariant: the process is not stopped, so each pointer can be stale. Every loop is bounded, and
//! a frame is accepted only if it refers to a code object.

use std::{collections::HashMap, ops::Range, sync::Arc};

use anyhow::{Context, Result};
use fleetcap_protocol::observations::StackFrame;

use super::layout::{Layout, OBJECT_TYPE, STRING_LENGTH, STRING_STATE, THREAD_NEXT, ThreadIdField};
use crate::os::inspect::{ProcessMemory, find_exported_symbols};

const MAX_THREADS: usize = 4096;
const MAX_STACK_DEPTH: usize = 256;
const MAX_CACHED_FRAMES: usize = 100_000;
const MAX_STRING_LENGTH: usize = 1000;

pub struct Interpreter {
    memory: ProcessMemory,
    layout: Layout,
    /// The addresses of `_PyRuntime`, which contains the main interpreter's GIL.
    pub runtime_addresses: Range<u64>,
    code_type_address: u64,
    /// By the addresses of a code object, its name and its file name.
    frame_cache: HashMap<[u64; 3], Arc<StackFrame>>,
}

#[derive(Clone, Copy)]
pub struct PythonThread {
    state_address: u64,
    /// The id in the process's own PID namespace.
    pub tid: u64,
}

impl Interpreter {
    pub fn attach(pid: u32) -> Result<Self> {
        let memory = ProcessMemory::open(pid)?;
        let symbols =
            find_exported_symbols(pid, "libpython", ["_PyRuntime", "PyCode_Type", "Py_Version"]);
        let Some((path, [Some(runtime), Some(code_type), version])) = symbols else {
            anyhow::bail!("process {pid} exports no `_PyRuntime`; expected CPython 3.8 or later");
        };
        // `Py_Version` exists from 3.11.
        let version = version.and_then(|symbol| memory.read_u32(symbol.start));
        let minor_version = version.map(|version| version >> 16 & 0xff).or_else(|| {
            let suffix = path.rsplit_once("python3.")?.1;
            suffix.split(|character: char| !character.is_ascii_digit()).next()?.parse().ok()
        });
        let minor_version =
            minor_version.with_context(|| format!("cannot tell the Python version of {path}"))?;
        let layout = Layout::read(minor_version, &memory, runtime.start)?;
        Ok(Self {
            memory,
            layout,
            runtime_addresses: runtime,
            code_type_address: code_type.start,
            frame_cache: HashMap::new(),
        })
    }

    /// Returns the threads of all interpreters. `is_thread_id` tests an id against the live threads.
    pub fn list_threads(&self, is_thread_id: impl Fn(u64) -> bool) -> Vec<PythonThread> {
        let layout = &self.layout;
        let iter_list = |head: Option<u64>, next_offset| {
            let successors = move |&node: &u64| self.read_pointer(node, next_offset);
            std::iter::successors(head, successors).take(MAX_THREADS)
        };
        let first_interpreter =
            self.read_pointer(self.runtime_addresses.start, layout.first_interpreter);
        let states =
            iter_list(first_interpreter, layout.next_interpreter).flat_map(|interpreter| {
                iter_list(self.read_pointer(interpreter, layout.first_thread), THREAD_NEXT)
            });
        let threads = states.take(MAX_THREADS).filter_map(|state_address| {
            Some(PythonThread {
                state_address,
                tid: self.read_thread_id(state_address, &is_thread_id)?,
            })
        });
        threads.collect()
    }

    /// Returns the frames from the leaf, or `None` if the stack changed during the walk.
    pub fn read_stack(&mut self, thread: PythonThread) -> Option<Vec<Arc<StackFrame>>> {
        let layout = self.layout;
        let mut next = self.read_pointer(thread.state_address, layout.thread_frame);
        if let Some(offset) = layout.c_frame_frame {
            next = self.read_pointer(next?, offset);
        }
        let mut frames = Vec::new();
        for _ in 0..MAX_STACK_DEPTH {
            let Some(address) = next else { return Some(frames) };
            let bytes = self
                .memory
                .read_bytes(address, layout.frame_caller.max(layout.frame_code) as usize + 8);
            // From 3.14, the low bits of a reference are flags.
            frames.extend(self.read_code(get_u64(&bytes, layout.frame_code)? & !7));
            next = Some(get_u64(&bytes, layout.frame_caller)?).filter(|&caller| caller != 0);
        }
        frames.push(Arc::new(StackFrame { function: "[truncated]".into(), module: String::new() }));
        Some(frames)
    }

    /// Returns `None` for the frames that the interpreter inserts where C code calls it.
    fn read_code(&mut self, address: u64) -> Option<Arc<StackFrame>> {
        const CODE_HEADER_SIZE: usize = 144;
        let bytes = self.memory.read_bytes(address, CODE_HEADER_SIZE);
        get_u64(&bytes, OBJECT_TYPE)
            .filter(|&object_type| object_type == self.code_type_address)?;
        let key @ [_, name, file] = [
            address,
            get_u64(&bytes, self.layout.code_name)?,
            get_u64(&bytes, self.layout.code_file)?,
        ];
        if !self.frame_cache.contains_key(&key) {
            if self.frame_cache.len() >= MAX_CACHED_FRAMES {
                self.frame_cache.clear();
            }
            let frame = build_frame(&self.read_string(name)?, self.read_string(file)?);
            self.frame_cache.insert(key, Arc::new(frame));
        }
        let is_shim_frame =
            |frame: &StackFrame| matches!(frame.module.as_str(), "<shim>" | "__init__");
        self.frame_cache.get(&key).filter(|frame| !is_shim_frame(frame)).cloned()
    }

    /// Reads a compact string, whose characters have 1, 2 or 4 bytes.
    fn read_string(&self, address: u64) -> Option<String> {
        const COMPACT_FLAG: u8 = 1 << 5;
        const ASCII_FLAG: u8 = 1 << 6;
        let header = self.memory.read_bytes(address, STRING_STATE + 1);
        let state = *header.get(STRING_STATE).filter(|&&state| state & COMPACT_FLAG != 0)?;
        let length = (get_u64(&header, STRING_LENGTH as u64)? as usize).min(MAX_STRING_LENGTH);
        let width = Some(usize::from(state >> 2 & 7)).filter(|width| [1, 2, 4].contains(width))?;
        let (ascii_size, compact_size) = self.layout.string_header_sizes;
        let offset = if state & ASCII_FLAG != 0 { ascii_size } else { compact_size };
        let bytes = self.memory.read_bytes(address + offset, length * width);
        let decode = |unit: &[u8]| unit.iter().rfold(0, |code, &byte| code << 8 | u32::from(byte));
        bytes.chunks_exact(width).map(|unit| char::from_u32(decode(unit))).collect()
    }

    fn read_thread_id(&self, state: u64, is_thread_id: impl Fn(u64) -> bool) -> Option<u64> {
        /// The offsets of `tid` in `struct pthread`: glibc on x86-64 and AArch64, then musl.
        const TID_OFFSETS: [u64; 4] = [720, 208, 48, 32];
        match self.layout.thread_id {
            ThreadIdField::Native(offset) => self.read_pointer(state, offset),
            ThreadIdField::Pthread(offset) => {
                let pthread = self.read_pointer(state, offset)?;
                let read_id = |offset| self.memory.read_u32(pthread.checked_add(offset)?);
                TID_OFFSETS
                    .into_iter()
                    .filter_map(read_id)
                    .map(u64::from)
                    .find(|&id| is_thread_id(id))
            }
        }
    }

    /// Returns `None` for a null pointer.
    fn read_pointer(&self, base: u64, offset: u64) -> Option<u64> {
        self.memory.read_u64(base.checked_add(offset)?).filter(|&pointer| pointer != 0)
    }
}

/// Names a function as py-spy does, because Python's names are unique only within a file.
fn build_frame(name: &str, path: String) -> StackFrame {
    let component_count = if path.ends_with("/__init__.py") { 2 } else { 1 };
    let start = path.rmatch_indices('/').nth(component_count - 1).map_or(0, |(index, _)| index + 1);
    StackFrame { function: format!("{name} ({})", &path[start..]), module: path }
}

fn get_u64(bytes: &[u8], offset: u64) -> Option<u64> {
    Some(u64::from_ne_bytes(*bytes.get(offset as usize..)?.first_chunk()?))
}
