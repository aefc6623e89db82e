//! Runs a step as another account.

use std::{
    collections::BTreeMap,
    env, io,
    os::windows::io::{AsHandle, AsRawHandle, OwnedHandle},
    path::Path,
    process,
    ptr::{null, null_mut},
};

use anyhow::{Context, Result};
use fleetcap_common::setup::read_text;
use windows_sys::Win32::{
    Security::{LOGON32_LOGON_BATCH, LOGON32_LOGON_SERVICE, LOGON32_PROVIDER_DEFAULT, LogonUserW},
    System::Environment::{CreateEnvironmentBlock, DestroyEnvironmentBlock},
    UI::Shell::{LoadUserProfileW, PROFILEINFOW, UnloadUserProfile},
};

use super::{
    delegate::{DelegatedStep, Isolation, wait_for_exit_code},
    ffi::{check_bool, decode_wide_ptr, encode_wide, into_owned_handle, size_of_u32},
    grant_access, ignore_interrupts,
    security::TokenOwner,
};
use crate::os::{Account, StepDirectories};

/// The environment variables whose values come from the account's profile.
const PROFILE_VARIABLES: [&str; 7] =
    ["USERNAME", "USERDOMAIN", "USERPROFILE", "APPDATA", "LOCALAPPDATA", "TEMP", "TMP"];

pub fn run_as_account(
    account: &Account,
    directories: &StepDirectories,
    arguments: &[String],
) -> Result<!> {
    let token = log_on(account)?;
    let sid = TokenOwner::from_token(&token).and_then(|owner| owner.to_sid_string());
    let sid = sid.context("cannot read the SID from the account's logon token")?;
    // A read-only disk must not prevent an undo.
    if let Err(error) = [directories.work, directories.output]
        .into_iter()
        .try_for_each(|path| grant_access(path, &sid, "F"))
    {
        eprintln!("{error}");
    }
    let mut name = encode_wide(account.user.rsplit('\\').next().unwrap_or_default());
    let mut profile = PROFILEINFOW {
        dwSize: size_of_u32::<PROFILEINFOW>(),
        lpUserName: name.as_mut_ptr(),
        ..Default::default()
    };
    check_bool(unsafe { LoadUserProfileW(token.as_raw_handle(), &mut profile) })
        .context("cannot load the account's profile; the worker must run as LocalSystem")?;
    ignore_interrupts()?;
    let code = run_with_token(&token, arguments);
    unsafe { UnloadUserProfile(token.as_raw_handle(), profile.hProfile) };
    process::exit(
        code.context("the account must be allowed to run the fleetcap executable")?.cast_signed(),
    )
}

fn log_on(account: &Account) -> Result<OwnedHandle> {
    let (domain, user) = match account.user.split_once('\\') {
        Some((domain, user)) => (Some(encode_wide(domain)), user),
        None if account.user.contains('@') => (None, &*account.user),
        None => (Some(encode_wide(".")), &*account.user),
    };
    let (password, logon_type, right) = match &account.password_file {
        Some(file) => (read_text(file)?, LOGON32_LOGON_BATCH, "as a batch job"),
        // This tells Windows to fetch a managed service account's password itself.
        None if user.ends_with('$') => {
            let managed = "_SA_{262E99C9-6160-4871-ACEC-4E61736B6F21}";
            (managed.to_owned(), LOGON32_LOGON_SERVICE, "as a service")
        }
        None => (String::new(), LOGON32_LOGON_SERVICE, "as a service"),
    };
    let (user, password) =
        (encode_wide(user), encode_wide(password.trim_end_matches(['\r', '\n'])));
    let (domain, mut token) = (domain.as_ref().map_or(null(), Vec::as_ptr), null_mut());
    check_bool(unsafe {
        LogonUserW(
            user.as_ptr(),
            domain,
            password.as_ptr(),
            logon_type,
            LOGON32_PROVIDER_DEFAULT,
            &mut token,
        )
    })
    .with_context(|| {
        format!("logon failed; check the account's password and its right to log on {right}")
    })?;
    Ok(unsafe { into_owned_handle(token) }?)
}

/// Returns the step's exit code. The step stays in this process's job and console.
fn run_with_token(token: &OwnedHandle, arguments: &[String]) -> Result<u32> {
    let mut variables: BTreeMap<_, _> =
        env::vars().map(|(name, value)| (name.to_uppercase(), value)).collect();
    variables.extend(read_profile_variables(token)?);
    let (directory, output) = (env::current_dir()?, io::stdout());
    let step =
        DelegatedStep { arguments, variables, directory: &directory, output: output.as_handle() };
    Ok(wait_for_exit_code(&step.spawn(Isolation::Account(token))?)?)
}

fn read_profile_variables(token: &OwnedHandle) -> io::Result<Vec<(String, String)>> {
    let mut block = null_mut();
    check_bool(unsafe { CreateEnvironmentBlock(&mut block, token.as_raw_handle(), 0) })?;
    let (mut next, mut variables) = (block.cast::<u16>(), Vec::new());
    while let Some((name, value)) = unsafe { decode_wide_ptr(next) }.split_once('=') {
        next = unsafe { next.add(name.encode_utf16().count() + value.encode_utf16().count() + 2) };
        variables.push((name.to_uppercase(), value.to_owned()));
    }
    unsafe { DestroyEnvironmentBlock(block) };
    variables.retain(|(name, _)| PROFILE_VARIABLES.contains(&name.as_str()));
    Ok(variables)
}

/// Only runs `collect_files`: on Windows, an account is as trusted as the worker, so no ownership
/// needs to be restored.
pub fn restore_ownership(
    _work_directory: &Path,
    _output_directory: &Path,
    collect_files: impl FnOnce() -> std::io::Result<()>,
) -> std::io::Result<()> {
    collect_files()
}
