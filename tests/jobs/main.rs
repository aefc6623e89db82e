//! End-to-end tests with the built binaries, a real Redis and real apps.

#![cfg(target_os = "linux")]

mod archives;
mod bad_input;
mod builtin_recipes;
mod command_line;
mod confirmation;
mod contexts;
mod docs;
mod downloads;
mod export_memory;
mod file_encodings;
mod following;
mod generated_files;
mod hosts;
mod lifecycle;
mod monitoring;
mod recipe_format;
mod report_options;
mod reports;
mod roles;
mod run_as;
mod sandbox;
mod scopes;
mod single_host;
mod terminal_controls;
mod wrapped_command;
