//! Tests the analysis crate through its public API.

mod compare;
mod corruption;
mod detectors;
mod dotnet;
mod etl;
mod folded;
mod formats;
mod frames;
mod fuzz_corpus;
mod heap;
mod inputs;
mod jfr;
mod nettrace;
mod output;
mod perf;
mod pprof;
mod readers;
mod real_tools;
mod support;
mod viewer;
