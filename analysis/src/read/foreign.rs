//! Recognizes the formats that fleetcap cannot read, to tell the user what converts or opens them.

use super::spec::FilePrefix;

#[derive(Debug)]
pub(crate) struct ForeignFormat {
    pub name: &'static str,
    pub remedy: &'static str,
    signature: Signature,
}

#[derive(Debug)]
enum Signature {
    /// One of these is at the byte offset.
    Bytes(usize, &'static [&'static [u8]]),
    /// One of the first lines starts with one of these.
    Line(&'static [&'static str]),
    /// The text is JSON, and has all of these keys.
    Keys(&'static [&'static str]),
    Text(&'static str),
}

use Signature::*;

const PPROF_CONVERSION: &str = "convert it with `go tool pprof -proto PROGRAM FILE > NAME.pprof`";
const SPEEDSCOPE_CONVERSION: &str =
    "open it with speedscope, whose Export writes a file that fleetcap reads";

#[rustfmt::skip]
const FOREIGN_FORMATS: &[ForeignFormat] = &[
    define("a perf.data file", Bytes(0, &[b"PERFILE2", b"2ELIFREP"]), "convert it on its host with `perf script -i FILE > NAME.perf.txt`"),
    define("a 7z archive", Bytes(0, &[b"7z\xbc\xaf\x27\x1c"]), "extract it with `7z x FILE`"),
    define("an xz file", Bytes(0, &[b"\xfd7zXZ\0"]), "decompress it with `xz -d FILE`"),
    define("a Zstandard file", Bytes(0, &[b"\x28\xb5\x2f\xfd"]), "decompress it with `zstd -d FILE`"),
    define("an LZ4 file", Bytes(0, &[b"\x04\x22\x4d\x18"]), "decompress it with `lz4 -d FILE`"),
    define("a bzip2 file", Bytes(4, &[b"1AY&SY"]), "decompress it with `bzip2 -d FILE`"),
    define("a tar archive", Bytes(257, &[b"ustar"]), "extract it with `tar xf FILE`"),
    define("a Java heap dump", Bytes(0, &[b"JAVA PROFILE 1."]), "open it with Eclipse Memory Analyzer or VisualVM"),
    define("a Windows dump", Bytes(0, &[b"MDMP"]), "open it with `dotnet-dump analyze` or WinDbg"),
    define("a packet capture", Bytes(0, &[b"\xd4\xc3\xb2\xa1", b"\x4d\x3c\xb2\xa1", b"\n\r\r\n"]), "open it with Wireshark or `tcpdump -r`"),
    define("an ELF program or core dump", Bytes(0, &[b"\x7fELF"]), "open a dump with `dotnet-dump analyze`, gdb or lldb"),
    define("a .netperf trace of .NET Core 2", Bytes(4, &[b"!FastSerialization.1"]), "convert it with `dotnet-trace convert --format speedscope FILE`"),
    define("a Go execution trace", Bytes(0, &[b"go 1."]), "convert it with `go tool trace -pprof=sync FILE > NAME.pprof`"),
    define("a gperftools CPU profile", Bytes(0, &[b"\0\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0", b"\0\0\0\0\x03\0\0\0\0\0\0\0"]), PPROF_CONVERSION),
    define("a Python cProfile file", Bytes(0, &[b"\xfb\xa9\x03", b"\xfb\x29\x03", b"{\xa9\x03", b"{\x29\x03", b"{(\x03"]), "open it with `python -m pstats FILE`"),
    define("a gprof file", Bytes(0, &[b"gmon"]), "open it with `gprof PROGRAM FILE`"),
    define("a pprof profile in a legacy text format", Line(&["heap profile: ", "heap_v2/", "--- heapz", "--- contention", "--- mutex", "--- threadz", "goroutine profile: total", "threadcreate profile: total"]), PPROF_CONVERSION),
    define("a Callgrind profile", Line(&["events: ", "creator: callgrind", "creator: xdebug"]), "open it with KCachegrind or `callgrind_annotate FILE`"),
    define("a V8 log", Line(&["v8-version,", "shared-library,"]), "open it with `node --prof-process FILE`, or record with `node --cpu-prof`"),
    define("a V8 heap snapshot", Keys(&["snapshot", "node_fields"]), "open it with the Memory panel of Chrome DevTools"),
    define("a V8 heap profile", Keys(&["head", "selfSize"]), SPEEDSCOPE_CONVERSION),
    define("a Chrome trace", Keys(&["ph", "ts"]), "open it with Perfetto, or with speedscope, whose Export writes a file that fleetcap reads"),
    define("a Firefox profile", Keys(&["meta", "interval"]), "open it with the Firefox Profiler"),
    define("a Safari timeline", Keys(&["recording", "displayName"]), SPEEDSCOPE_CONVERSION),
    define("a stackprof profile", Keys(&["mode", "interval", "frames"]), SPEEDSCOPE_CONVERSION),
    define("a preprocessed V8 log", Keys(&["code", "type", "name"]), SPEEDSCOPE_CONVERSION),
    define("a GHC profile", Keys(&["total_ticks", "cost_centres"]), SPEEDSCOPE_CONVERSION),
    define("a call tree from Instruments", Text("\tSymbol Name"), SPEEDSCOPE_CONVERSION),
];

const fn define(name: &'static str, signature: Signature, remedy: &'static str) -> ForeignFormat {
    ForeignFormat { name, remedy, signature }
}

pub(super) fn find_foreign_format(prefix: &FilePrefix) -> Option<&'static ForeignFormat> {
    FOREIGN_FORMATS.iter().find(|format| match format.signature {
        Bytes(offset, values) => {
            let bytes = prefix.bytes.get(offset..).unwrap_or_default();
            values.iter().any(|value| bytes.starts_with(value))
        }
        Line(starts) => {
            prefix.lines.iter().any(|line| starts.iter().any(|start| line.starts_with(start)))
        }
        Keys(keys) => prefix.has_json_keys(keys),
        Text(text) => prefix.lines.first().is_some_and(|line| line.contains(text)),
    })
}
