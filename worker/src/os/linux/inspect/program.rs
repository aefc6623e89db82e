//! Identifies the program of a process from `/proc` only, so a frozen process cannot block it.

mod process_name;

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Read},
    os::unix::fs::FileExt,
    path::Path,
};

use fleetcap_protocol::model::Runtime;

use self::process_name::{find_process_name, is_title};
use super::dotnet;
use crate::os::ProcessStat;

pub struct ProgramInfo {
    /// The full name of the executed file. `None` if a process title has replaced it.
    pub name: Option<String>,
    /// The file name of the executable.
    pub executable: Option<String>,
    /// The arguments, which may contain secrets: only app names may be derived from them. Empty if
    /// a process title has replaced them.
    pub arguments: Vec<String>,
    /// The titles that the process wrote over `comm` and `argv`. They may contain secrets.
    pub titles: Vec<String>,
    pub systemd_unit: Option<String>,
    pub runtime: Option<Runtime>,
}

impl ProgramInfo {
    pub fn from_stat(stat: &ProcessStat) -> Self {
        let pid = stat.id.pid;
        let executable_path = fs::read_link(format!("/proc/{pid}/exe")).ok();
        let executable = executable_path.as_deref().and_then(get_executable_name);
        let command_line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let arguments: Vec<String> = String::from_utf8_lossy(&command_line)
            .split_terminator('\0')
            .map(String::from)
            .collect();
        let title =
            arguments.first().filter(|argv0| is_title(pid, argv0, executable_path.as_deref()));
        let name =
            find_process_name(&stat.name, executable.as_deref(), &arguments, title.is_some());
        let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
        Self {
            name: name.map(str::to_owned),
            titles: title
                .into_iter()
                .chain(name.is_none().then_some(&stat.name))
                .cloned()
                .collect(),
            systemd_unit: find_systemd_unit(&cgroups).map(str::to_owned),
            runtime: executable.as_deref().and_then(|executable| detect_runtime(stat, executable)),
            arguments: arguments.iter().skip(1).filter(|_| title.is_none()).cloned().collect(),
            executable,
        }
    }

    /// Returns the process's `TMPDIR`, or `/tmp`.
    pub fn read_temp_directory(pid: u32) -> std::io::Result<std::path::PathBuf> {
        super::root::find_temp_directory(pid)
    }
}

pub(super) fn read_executable_name(pid: u32) -> Option<String> {
    get_executable_name(&fs::read_link(format!("/proc/{pid}/exe")).ok()?)
}

fn get_executable_name(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_string_lossy().trim_end_matches(" (deleted)").to_owned())
}

/// Returns the service in the text of `/proc/PID/cgroup`, unless the process is in a nested scope.
fn find_systemd_unit(cgroups: &str) -> Option<&str> {
    let lines =
        cgroups.lines().filter(|line| line.starts_with("0::") || line.contains(":name=systemd:"));
    let mut innermost_units = lines.filter_map(|line| {
        line.rsplit('/').find(|name| name.ends_with(".service") || name.ends_with(".scope"))
    });
    innermost_units.find(|unit| unit.ends_with(".service"))
}

fn detect_runtime(stat: &ProcessStat, executable: &str) -> Option<Runtime> {
    const LIBRARIES: [(&str, Runtime); 3] = [
        ("/libcoreclr.so", Runtime::Dotnet),
        ("/libjvm.so", Runtime::Java),
        ("/libpython", Runtime::Python),
    ];
    match executable
        .trim_end_matches(|character: char| character.is_ascii_digit() || character == '.')
    {
        "dotnet" => Some(Runtime::Dotnet),
        "java" => Some(Runtime::Java),
        "python" | "platform-python" => Some(Runtime::Python),
        // A single-file app has the runtime linked in.
        _ if stat.thread_count > 1 && dotnet::has_socket(stat.id) => Some(Runtime::Dotnet),
        _ if stat.thread_count > 1 && is_go_binary(stat.id.pid) == Some(true) => Some(Runtime::Go),
        _ => find_library(stat.id.pid, &LIBRARIES),
    }
}

/// Returns the value of the first entry of `libraries` found among the process's mapped files.
pub(super) fn find_library<T: Copy>(pid: u32, libraries: &[(&str, T)]) -> Option<T> {
    const MAX_MAPS_BYTES: u64 = 4 << 20;
    let maps = BufReader::new(File::open(format!("/proc/{pid}/maps")).ok()?.take(MAX_MAPS_BYTES));
    maps.split(b'\n').map_while(Result::ok).find_map(|line| {
        let line = String::from_utf8_lossy(&line);
        libraries.iter().find(|(file, _)| line.contains(file)).map(|&(_, value)| value)
    })
}

/// Checks a 64-bit ELF file for the `.go.buildinfo` section, which stripping does not remove.
fn is_go_binary(pid: u32) -> Option<bool> {
    const MAX_SECTION_NAMES_BYTES: u64 = 64 << 10;
    let file = File::open(format!("/proc/{pid}/exe")).ok()?;
    let read_integer = |offset: u64, width: usize| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes[..width], offset).ok().map(|()| u64::from_le_bytes(bytes))
    };
    let (section_table_offset, entry_size, names_index) =
        (read_integer(0x28, 8)?, read_integer(0x3A, 2)?, read_integer(0x3E, 2)?);
    let read_header_field = |offset| {
        read_integer(section_table_offset.checked_add(entry_size * names_index + offset)?, 8)
    };
    let mut names = vec![0; read_header_field(0x20)?.min(MAX_SECTION_NAMES_BYTES) as usize];
    file.read_exact_at(&mut names, read_header_field(0x18)?).ok()?;
    Some(names.split(|&byte| byte == 0).any(|name| name == b".go.buildinfo"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_systemd_unit_is_the_innermost_service() {
        for (cgroups, expected_unit) in [
            ("0::/system.slice/shop.service\n", Some("shop.service")),
            (
                "0::/user.slice/user@1000.service/app.slice/cart@2.service/sub",
                Some("cart@2.service"),
            ),
            (
                "4:memory:/a.service\n1:name=systemd:/system.slice/shop.service\n0::/",
                Some("shop.service"),
            ),
            ("0::/user.slice/user@1000.service/app.slice/terminal.scope", None),
        ] {
            assert_eq!(find_systemd_unit(cgroups), expected_unit, "{cgroups}");
        }
    }
}
