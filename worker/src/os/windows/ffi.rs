//! Conversions for Win32 strings, errors and handles.

use std::{
    ffi::{OsStr, c_void},
    io,
    os::windows::{
        ffi::OsStrExt,
        io::{FromRawHandle, OwnedHandle},
    },
};

use windows_sys::{
    Win32::Foundation::{FILETIME, HANDLE, INVALID_HANDLE_VALUE, LocalFree},
    core::BOOL,
};

pub fn encode_wide(text: impl AsRef<OsStr>) -> Vec<u16> {
    text.as_ref().encode_wide().chain([0]).collect()
}

/// Decodes the UTF-16 text before the first NUL.
pub fn decode_wide(units: &[u16]) -> String {
    String::from_utf16_lossy(units.split(|&unit| unit == 0).next().unwrap_or_default())
}

/// # Safety
/// `text` must point to a string that ends in a NUL.
pub unsafe fn decode_wide_ptr(text: *const u16) -> String {
    let units = (0..).map(|index| unsafe { *text.add(index) }).take_while(|&unit| unit != 0);
    String::from_utf16_lossy(&units.collect::<Vec<_>>())
}

pub fn check_bool(result: BOOL) -> io::Result<()> {
    if result == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Checks the result of a function that returns its error code directly.
pub fn check_error_code(code: u32) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code.cast_signed())) }
}

/// # Safety
/// `handle` must have just been returned by a Win32 call, and have no other owner.
pub unsafe fn into_owned_handle(handle: HANDLE) -> io::Result<OwnedHandle> {
    check_bool((!handle.is_null() && handle != INVALID_HANDLE_VALUE).into())?;
    Ok(unsafe { OwnedHandle::from_raw_handle(handle) })
}

/// Converts `time` to units of 100 ns.
pub fn filetime_to_ticks(time: FILETIME) -> u64 {
    u64::from(time.dwHighDateTime) << 32 | u64::from(time.dwLowDateTime)
}

pub fn ticks_to_duration(ticks: u64) -> std::time::Duration {
    std::time::Duration::from_micros(ticks / 10)
}

pub const fn size_of_u32<T>() -> u32 {
    size_of::<T>() as u32
}

/// Memory that a Win32 call allocated, released with `LocalFree` on drop.
#[derive(Default)]
pub struct LocalAllocation(pub *mut c_void);

impl Drop for LocalAllocation {
    fn drop(&mut self) {
        unsafe { LocalFree(self.0) };
    }
}
