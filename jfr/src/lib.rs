//! The container format of Java Flight Recorder, for the worker, which redacts recordings, and for
//! the analysis, which reads them.
//!
//! Invariant: no content may cause a panic or unbounded memory use.

mod chunk;
mod cursor;
mod frames;
mod redact;

pub use chunk::{Chunk, HEADER_SIZE, Header, MAX_CHUNK_SIZE, Value};
pub use frames::{classify_wait, is_diagnostic_thread, is_jdk_frame, strip_class_suffix};
pub use redact::Redactor;
