//! The offsets of the fields of CPython's structures that a stack walk reads, on 64-bit Linux.

use anyhow::{Context, Result, bail, ensure};

use crate::os::inspect::ProcessMemory;

/// These fields have the same offset in each supported version.
pub const OBJECT_TYPE: u64 = 8;
pub const THREAD_NEXT: u64 = 8;
pub const STRING_LENGTH: usize = 16;
pub const STRING_STATE: usize = 32;

#[derive(Clone, Copy)]
pub struct Layout {
    /// In `_PyRuntimeState`.
    pub first_interpreter: u64,
    /// In `PyInterpreterState`.
    pub next_interpreter: u64,
    pub first_thread: u64,
    /// In `PyThreadState`.
    pub thread_id: ThreadIdField,
    pub thread_frame: u64,
    /// In `_PyCFrame`, if `thread_frame` points to one.
    pub c_frame_frame: Option<u64>,
    /// In a frame.
    pub frame_caller: u64,
    pub frame_code: u64,
    /// In `PyCodeObject`. The name is qualified from 3.11.
    pub code_name: u64,
    pub code_file: u64,
    /// The sizes of `PyASCIIObject` and `PyCompactUnicodeObject`, which their characters follow.
    pub string_header_sizes: (u64, u64),
}

#[derive(Clone, Copy)]
pub enum ThreadIdField {
    Native(u64),
    /// The field is a `pthread_t`.
    Pthread(u64),
}

const PYTHON_3_8: Layout = Layout {
    first_interpreter: 32,
    next_interpreter: 0,
    first_thread: 8,
    thread_id: ThreadIdField::Pthread(176),
    thread_frame: 24,
    c_frame_frame: None,
    frame_caller: 24,
    frame_code: 32,
    code_name: 112,
    code_file: 104,
    string_header_sizes: (48, 72),
};

const PYTHON_3_11: Layout = Layout {
    first_interpreter: 40,
    first_thread: 16,
    thread_id: ThreadIdField::Native(160),
    thread_frame: 56,
    c_frame_frame: Some(8),
    frame_caller: 48,
    code_name: 128,
    code_file: 112,
    ..PYTHON_3_8
};

const PYTHON_3_12: Layout = Layout {
    first_thread: 72,
    thread_id: ThreadIdField::Native(144),
    c_frame_frame: Some(0),
    frame_caller: 8,
    frame_code: 0,
    string_header_sizes: (40, 56),
    ..PYTHON_3_11
};

impl Layout {
    /// Returns the layout of Python 3.`minor_version`, whose `_PyRuntime` is at `runtime_address`.
    pub fn read(minor_version: u32, memory: &ProcessMemory, runtime_address: u64) -> Result<Self> {
        // From 3.13, the runtime starts with `_Py_DebugOffsets`, a table of its own offsets. These
        // are the positions in it of the thread's frame and id, and of the code's name and file.
        let [thread_frame, thread_id, code_name, code_file] = match minor_version {
            8..=10 => return Ok(PYTHON_3_8),
            11 => return Ok(PYTHON_3_11),
            12 => return Ok(PYTHON_3_12),
            13 => [184, 200, 296, 280],
            14 => [208, 224, 336, 320],
            15 => [208, 248, 400, 384],
            _ => bail!("Python 3.{minor_version} is not supported; expected 3.8 to 3.15"),
        };
        let read_entry = |position: u64| {
            memory
                .read_u64(runtime_address + position)
                .context("cannot read Python's runtime state")
        };
        ensure!(read_entry(16)? == 0, "free-threaded builds of Python are not supported");
        Ok(Self {
            first_interpreter: read_entry(40)?,
            next_interpreter: read_entry(64)?,
            first_thread: read_entry(72)?,
            thread_id: ThreadIdField::Native(read_entry(thread_id)?),
            thread_frame: read_entry(thread_frame)?,
            c_frame_frame: None,
            code_name: read_entry(code_name)?,
            code_file: read_entry(code_file)?,
            ..PYTHON_3_12
        })
    }
}
