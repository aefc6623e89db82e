//! Samples real programs, and compares the profiles with what the programs measured themselves.
#![cfg(target_os = "linux")]

mod accuracy;
mod processes;
mod profile;
mod symbols;
mod workload;
