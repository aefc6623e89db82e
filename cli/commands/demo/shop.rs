//! The demo's sample app. For the mock profiler, it records its own stack after each unit of work.

#![expect(unsafe_code, reason = "a stripped binary keeps only the symbols named `shop::*`")]

use std::{
    fs::File,
    hint::black_box,
    io::{self, Write},
    thread,
    time::Duration,
};

const REQUEST_INTERVAL: Duration = Duration::from_millis(10);
const ROUNDS_PER_UNIT: usize = 30_000;

/// Simulates requests until stdin closes, so that the app cannot outlive the demo.
pub fn serve_requests(samples_file: Option<File>, has_cache: bool) -> io::Result<()> {
    thread::Builder::new().name("requests".into()).spawn(move || -> io::Result<()> {
        for request_index in 0_u64.. {
            handle_request(samples_file.as_ref(), !has_cache || request_index.is_multiple_of(20))?;
            thread::sleep(REQUEST_INTERVAL);
        }
        Ok(())
    })?;
    io::copy(&mut io::stdin(), &mut io::sink()).map(drop)
}

#[inline(never)]
#[unsafe(export_name = "shop::handle_request")]
fn handle_request(samples_file: Option<&File>, misses_cache: bool) -> io::Result<()> {
    check_signature(samples_file)?;
    search_catalog(samples_file)?;
    if misses_cache {
        load_prices_without_cache(samples_file)?;
    }
    serialize_response(samples_file)?;
    Ok(())
}

#[inline(never)]
#[unsafe(export_name = "shop::check_signature")]
fn check_signature(samples_file: Option<&File>) -> io::Result<()> {
    simulate_work(samples_file, "check_signature", 2)
}

#[inline(never)]
#[unsafe(export_name = "shop::search_catalog")]
fn search_catalog(samples_file: Option<&File>) -> io::Result<()> {
    simulate_work(samples_file, "search_catalog", 5)
}

#[inline(never)]
#[unsafe(export_name = "shop::load_prices_without_cache")]
fn load_prices_without_cache(samples_file: Option<&File>) -> io::Result<()> {
    simulate_work(samples_file, "load_prices_without_cache", 10)
}

#[inline(never)]
#[unsafe(export_name = "shop::serialize_response")]
fn serialize_response(samples_file: Option<&File>) -> io::Result<()> {
    simulate_work(samples_file, "serialize_response", 3)
}

/// It is inlined, and its loop calls nothing, so that its caller is the leaf of each sample.
#[inline(always)]
fn simulate_work(samples_file: Option<&File>, function: &str, unit_count: usize) -> io::Result<()> {
    let (mut state, mut remaining_rounds) = (black_box(1_u64), unit_count * ROUNDS_PER_UNIT);
    while remaining_rounds > 0 {
        state ^= state << 13;
        state ^= state >> 7;
        remaining_rounds -= 1;
    }
    black_box(state);
    let Some(mut samples_file) = samples_file else { return Ok(()) };
    samples_file.write_all(format!("handle_request;{function}\n").repeat(unit_count).as_bytes())
}
