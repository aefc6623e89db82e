//! Writes the seeds of the targets in `analysis/fuzz`.

use std::{fs, io::Read, path::Path};

use flate2::read::GzDecoder;
use fleetcap_analysis::ExportFormat;

use crate::{
    etl::{PDB_GUID, build_framework_pdb, build_trace_with_all_events},
    output::{FOLDED_STACKS, export_to_bytes},
    readers::build_valid_file,
    support::{archive::*, etl::compress_xpress, *},
};

#[test]
#[ignore = "it writes to the source tree"]
fn write_fuzz_corpus() {
    let build_file = |format_name| build_valid_file(format_name).unwrap();
    let mut pprof_message = Vec::new();
    GzDecoder::new(&build_file(".pprof")[..]).read_to_end(&mut pprof_message).unwrap();
    let folded_report = analyse_content("a.folded", FOLDED_STACKS);
    let seeds = [
        ("archive", encode_gzip(&build_file(".etl"))),
        ("archive", encode_zip(&[("a.etl", &build_file(".etl")), ("a.pdb", b"")])),
        ("archive", encode_zip(&[("a.folded", FOLDED_STACKS.as_bytes())])),
        ("cpuprofile", build_file(".cpuprofile")),
        ("etl", build_trace_with_all_events(8, false)),
        ("etl", build_trace_with_all_events(4, true)),
        ("gcdump", build_file(".gcdump")),
        ("pdb", build_framework_pdb(PDB_GUID)),
        ("pprof", pprof_message),
        ("speedscope", build_file(".speedscope.json")),
        ("speedscope", export_to_bytes(&folded_report, ExportFormat::Speedscope)),
        ("xpress", compress_xpress(FOLDED_STACKS.repeat(20).as_bytes())),
    ];
    for (index, (target, content)) in seeds.into_iter().enumerate() {
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/corpus").join(target);
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join(format!("seed-{index}")), content).unwrap();
    }
}
