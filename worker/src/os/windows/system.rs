//! Host information: the boot clock, boot id, host name and disk space.

use std::{
    env,
    fs::File,
    io,
    os::windows::{fs::OpenOptionsExt, io::AsRawHandle},
    path::{Path, PathBuf},
    ptr::null_mut,
    sync::LazyLock,
};

use fleetcap_protocol::model::{BootTime, ByteSize};
use windows_sys::Win32::{
    Globalization::{CP_ACP, MultiByteToWideChar},
    Storage::FileSystem::{
        BY_HANDLE_FILE_INFORMATION, FILE_FLAG_BACKUP_SEMANTICS, GetDiskFreeSpaceExW,
        GetFileInformationByHandle,
    },
    System::{
        Registry::RegFlushKey,
        SystemInformation::{ComputerNamePhysicalDnsHostname, GetComputerNameExW, GetTickCount64},
    },
};
use winreg::{
    HKCU, HKLM, RegKey,
    enums::{KEY_READ, REG_OPTION_VOLATILE},
};

use super::ffi::{check_bool, check_error_code, decode_wide, encode_wide};

pub fn now() -> BootTime {
    BootTime(unsafe { GetTickCount64() })
}

/// Returns the creation time of a volatile registry key, which the first fleetcap process of each
/// boot creates.
pub fn get_boot_id() -> &'static str {
    static BOOT_ID: LazyLock<String> = LazyLock::new(|| {
        let create_key = |root: &RegKey| {
            let path = r"SOFTWARE\fleetcap-boot";
            root.create_subkey_with_options_flags(path, REG_OPTION_VOLATILE, KEY_READ)
        };
        // Only an administrator can create the key in HKLM.
        let key =
            create_key(HKLM).or_else(|_| create_key(HKCU)).and_then(|(key, _)| key.query_info());
        let created_at = key.expect("fleetcap needs to write to the registry").last_write_time;
        format!("{:08x}{:08x}", created_at.dwHighDateTime, created_at.dwLowDateTime)
    });
    &BOOT_ID
}

/// Flushes `key` to disk, so that its values survive a power failure.
pub fn flush_registry(key: &RegKey) -> io::Result<()> {
    check_error_code(unsafe { RegFlushKey(key.raw_handle()) })
}

pub fn get_host_name() -> String {
    let (mut name, mut length) = ([0; 256], 256);
    unsafe { GetComputerNameExW(ComputerNamePhysicalDnsHostname, name.as_mut_ptr(), &mut length) };
    decode_wide(&name)
}

/// Decodes `bytes` from the system's ANSI code page.
pub fn decode_system_code_page(bytes: &[u8]) -> io::Result<String> {
    // MultiByteToWideChar rejects an empty input.
    if bytes.is_empty() {
        return Ok(String::new());
    }
    let length = i32::try_from(bytes.len()).map_err(io::Error::other)?;
    // No code page yields more than one UTF-16 code unit for each byte.
    let mut units = vec![0; bytes.len()];
    let unit_count = unsafe {
        MultiByteToWideChar(CP_ACP, 0, bytes.as_ptr(), length, units.as_mut_ptr(), length)
    };
    check_bool(unit_count)?;
    Ok(String::from_utf16_lossy(&units[..unit_count as usize]))
}

/// Returns `path` under `System32`. System programs are never resolved through `PATH`.
pub fn get_system_path(path: &str) -> PathBuf {
    let system_root = env::var_os("SystemRoot").unwrap_or_else(|| r"C:\Windows".into());
    Path::new(&system_root).join("System32").join(path)
}

/// Returns an identifier that differs between a directory and any copy of it.
pub fn get_directory_identity(path: &Path) -> io::Result<String> {
    let directory =
        File::options().read(true).custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(path)?;
    let mut file_info = BY_HANDLE_FILE_INFORMATION::default();
    check_bool(unsafe { GetFileInformationByHandle(directory.as_raw_handle(), &mut file_info) })?;
    Ok(format!(
        "{}:{}:{}",
        file_info.dwVolumeSerialNumber, file_info.nFileIndexHigh, file_info.nFileIndexLow
    ))
}

#[derive(Debug, Clone, Copy)]
pub struct DiskSpace {
    pub free: ByteSize,
    pub total: ByteSize,
}

pub fn get_disk_space(path: &Path) -> io::Result<DiskSpace> {
    let (mut free, mut total) = (0, 0);
    check_bool(unsafe {
        GetDiskFreeSpaceExW(encode_wide(path).as_ptr(), &mut free, &mut total, null_mut())
    })?;
    Ok(DiskSpace { free: ByteSize(free), total: ByteSize(total) })
}

/// Does nothing: Windows has no such limit for each process.
pub fn raise_open_file_limit() {}
