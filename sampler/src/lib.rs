//! Samples the stacks of Linux processes with `perf_event_open`, unwinds and names them on the
//! host, and writes pprof files. On other systems, the crate is empty.
//!
//! A [`Sampler`] attaches to the processes that a [`ProcessInspector`] lists, and follows their
//! threads, children and execs. Each [`Recording`] that is taken from it becomes one file.
//!
//! Invariant: events are opened on threads, never for all processes of a CPU.
//! Invariant: a process is never stopped, signalled or written to, and no stack copy is kept.
#![cfg(target_os = "linux")]

mod access;
mod address_space;
mod attachments;
mod config;
mod elf_image;
mod event;
mod file_range;
mod frame;
mod go_table;
mod inspector;
mod module;
mod off_cpu;
mod pprof;
mod proc_files;
mod processes;
mod recording;
mod ring_buffers;
mod sampler;
mod session;
mod short_tasks;
mod stack_reader;
mod symbols;
mod syscall;
mod unwind;

pub use self::{
    access::{Access, AccessError, check_access},
    config::Config,
    inspector::{OpenFile, ProcessInspector, ProcessOrigin},
    recording::{Gap, JitMethod, Recording},
    sampler::{Sampler, SessionError, StartError},
    stack_reader::{BlockedStack, NamedFrame, read_stacks},
};
