//! Identifies the program of a process without its cooperation, so a frozen one cannot block this.

use std::{io, os::windows::io::AsRawHandle, ptr::null_mut};

use fleetcap_protocol::model::{ProcessId, Runtime};
use windows_sys::{
    Wdk::System::Threading::{NtQueryInformationProcess, ProcessBasicInformation},
    Win32::{
        System::{
            Diagnostics::Debug::ReadProcessMemory,
            Threading::{PROCESS_QUERY_INFORMATION, PROCESS_VM_READ},
        },
        UI::Shell::CommandLineToArgvW,
    },
};

use super::dotnet::has_pipe;
use crate::os::{
    Container, ProcessStat,
    windows::{
        ffi::{LocalAllocation, check_bool, decode_wide_ptr, size_of_u32},
        security::TokenOwner,
        stat::ProcessHandle,
    },
};

pub struct ProgramInfo {
    pub name: Option<String>,
    /// Empty: a Windows process cannot change its name.
    pub titles: Vec<String>,
    /// `None`: Windows has no systemd.
    pub systemd_unit: Option<String>,
    pub executable: Option<String>,
    /// The arguments, which may contain secrets: only app names may be derived from them.
    pub arguments: Vec<String>,
    pub runtime: Option<Runtime>,
}

impl ProgramInfo {
    pub fn from_stat(stat: &ProcessStat) -> Self {
        let executable = stat.name.to_lowercase();
        let runtime = match executable.as_str() {
            "java" | "javaw" => Some(Runtime::Java),
            "python" | "pythonw" => Some(Runtime::Python),
            name => (name == "dotnet" || has_pipe(stat.id.pid)).then_some(Runtime::Dotnet),
        };
        // Security software flags a program that reads the memory of every process.
        let is_interpreter = runtime.is_some() || executable == "node";
        let arguments = is_interpreter
            .then(|| ProcessParameters::from_process(stat.id).ok()?.read_arguments().ok())
            .flatten();
        let executable = Some(if executable == "dotnet" { executable } else { stat.name.clone() });
        Self {
            name: Some(stat.name.clone()),
            titles: Vec::new(),
            systemd_unit: None,
            executable,
            arguments: arguments.unwrap_or_default(),
            runtime,
        }
    }
}

/// Returns the environment variables of `process`. The values contain secrets.
pub fn read_environment(process: ProcessId) -> io::Result<Vec<(String, String)>> {
    const ENVIRONMENT_OFFSET: usize = 0x80;
    const ENVIRONMENT_SIZE_OFFSET: usize = 0x3F0;
    let parameters = ProcessParameters::from_process(process)?;
    let block = parameters.read_utf16(
        parameters.read_field(ENVIRONMENT_OFFSET)?,
        parameters.read_field(ENVIRONMENT_SIZE_OFFSET)?,
    )?;
    let block = String::from_utf16_lossy(&block);
    let lines = block.split('\0').take_while(|line| !line.is_empty());
    let pairs = lines.filter_map(|line| line.split_once('='));
    Ok(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
}

/// A process's `RTL_USER_PROCESS_PARAMETERS`. A 32-bit process has the 64-bit one too.
struct ProcessParameters {
    process: ProcessHandle,
    address: usize,
}

impl ProcessParameters {
    fn from_process(process: ProcessId) -> io::Result<Self> {
        const PEB_PARAMETERS_OFFSET: usize = 0x20;
        let process = ProcessHandle::open(process, PROCESS_QUERY_INFORMATION | PROCESS_VM_READ)?;
        // A PROCESS_BASIC_INFORMATION, whose second field is the address of the PEB.
        let mut basic_info = [0usize; 6];
        let (handle, buffer) = (process.handle.as_raw_handle(), basic_info.as_mut_ptr().cast());
        let length = size_of_u32::<[usize; 6]>();
        unsafe {
            NtQueryInformationProcess(handle, ProcessBasicInformation, buffer, length, null_mut())
        };
        let peb = Self { process, address: basic_info[1] };
        Ok(Self { address: peb.read_field(PEB_PARAMETERS_OFFSET)?, ..peb })
    }

    fn read_arguments(&self) -> io::Result<Vec<String>> {
        const COMMAND_LINE_SIZE_OFFSET: usize = 0x70;
        const COMMAND_LINE_OFFSET: usize = 0x78;
        let mut line = self.read_utf16(
            self.read_field(COMMAND_LINE_OFFSET)?,
            self.read_field(COMMAND_LINE_SIZE_OFFSET)? & 0xFFFF,
        )?;
        line.push(0);
        let mut count = 0;
        let argv = LocalAllocation(unsafe { CommandLineToArgvW(line.as_ptr(), &mut count) }.cast());
        check_bool((!argv.0.is_null()).into())?;
        let get_argument =
            |index| unsafe { decode_wide_ptr(*argv.0.cast::<*const u16>().add(index)) };
        Ok((1..count as usize).map(get_argument).collect())
    }

    fn read_field(&self, offset: usize) -> io::Result<usize> {
        let mut value = [0];
        self.read_memory(self.address.wrapping_add(offset), &mut value).map(|()| value[0])
    }

    fn read_utf16(&self, address: usize, byte_count: usize) -> io::Result<Vec<u16>> {
        const MAX_STRING_BYTES: usize = 1 << 20;
        let mut units = vec![0; byte_count.min(MAX_STRING_BYTES) / 2];
        self.read_memory(address, &mut units).map(|()| units)
    }

    /// Reads the process's memory at `address` into `buffer`. `T` must be an integer type.
    fn read_memory<T>(&self, address: usize, buffer: &mut [T]) -> io::Result<()> {
        let (handle, byte_count) = (self.process.handle.as_raw_handle(), size_of_val(buffer));
        check_bool(unsafe {
            ReadProcessMemory(
                handle,
                address as _,
                buffer.as_mut_ptr().cast(),
                byte_count,
                null_mut(),
            )
        })
    }
}

pub struct UserDatabase;

impl UserDatabase {
    pub fn read() -> Self {
        Self
    }

    pub fn find_process_owner(&self, pid: u32) -> Option<String> {
        let owner = TokenOwner::from_pid(pid).ok()?;
        owner.lookup_name().or_else(|_| owner.to_sid_string()).ok()
    }
}

/// The processes of Windows containers are listed as plain processes.
pub struct ContainerResolver;

impl ContainerResolver {
    pub fn read() -> Self {
        Self
    }

    pub fn find_by_pid(&self, _pid: u32) -> Option<Container> {
        None
    }
}

/// Returns `false`: a server on IIS or HTTP.sys owns no socket, so sockets do not identify one.
pub fn is_listening(_pid: u32) -> bool {
    false
}
