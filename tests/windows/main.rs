//! Tests the Windows worker as a service under Wine, with a controller on the Linux host.
//!
//! `scripts/check-windows` builds the prerequisites and runs these tests.

#![cfg(target_os = "linux")]

mod apm;
mod diagnose;
mod dotnet;
#[allow(dead_code)]
#[path = "../../analysis/tests/analysis/support/etl.rs"]
mod etl;
mod intellitrace;
mod perfview;
mod server;
#[allow(dead_code)]
#[path = "../../analysis/tests/analysis/support/trace.rs"]
mod trace;
mod vsperf;
mod worker;
