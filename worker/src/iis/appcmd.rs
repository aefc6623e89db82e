//! Runs IIS's `appcmd`. Its messages are localized, so only its XML and exit codes are parsed.

use std::{
    collections::HashMap,
    io::Read,
    path::PathBuf,
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use fleetcap_protocol::text::truncate_text;

use crate::os;

pub type Row = HashMap<String, String>;

pub fn get_program_path() -> PathBuf {
    os::get_system_path(r"inetsrv\appcmd.exe")
}

/// Returns the attributes of each object that `appcmd list` finds.
pub fn list_objects(arguments: &[&str]) -> Result<Vec<Row>> {
    const NO_MATCH: i32 = 1;
    // The worker process also calls this, and must not hang if IIS does.
    let (code, output) =
        run_appcmd(&[&["list"], arguments, &["/xml"]].concat(), Duration::from_secs(10))?;
    let format_error = || {
        format!(
            "`appcmd list {}` exited with {code}: {}",
            arguments[0],
            truncate_text(&output, 300)
        )
    };
    if output.is_empty() && code == NO_MATCH {
        return Ok(Vec::new());
    }
    let document = roxmltree::Document::parse(&output).with_context(format_error)?;
    let iter_rows = || document.root_element().children().filter(|node| node.is_element());
    ensure!(
        matches!(code, 0 | NO_MATCH) && !iter_rows().any(|row| row.has_tag_name("ERROR")),
        format_error()
    );
    let collect_attributes = |row: roxmltree::Node| {
        row.attributes()
            .map(|attribute| (attribute.name().to_owned(), attribute.value().to_owned()))
            .collect()
    };
    Ok(iter_rows().map(collect_attributes).collect())
}

pub fn run_change(arguments: &[&str]) -> Result<()> {
    let (code, output) = run_appcmd(arguments, Duration::from_secs(60))?;
    ensure!(
        code == 0,
        "`appcmd {}` exited with {code}: {}",
        arguments[0],
        truncate_text(&output, 300)
    );
    Ok(())
}

fn run_appcmd(arguments: &[&str], timeout: Duration) -> Result<(i32, String)> {
    let mut appcmd = Command::new(get_program_path());
    appcmd.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = appcmd.spawn().context("cannot run appcmd; is IIS installed?")?;
    let (mut stdout, (sender, receiver)) =
        (child.stdout.take().context("no output")?, mpsc::channel());
    thread::spawn(move || {
        let mut bytes = Vec::new();
        let _ = stdout.read_to_end(&mut bytes);
        sender.send(bytes)
    });
    let Ok(bytes) = receiver.recv_timeout(timeout) else {
        let _ = child.kill();
        bail!("appcmd did not respond within {timeout:?}");
    };
    let output = os::decode_system_code_page(&bytes)?.trim().to_owned();
    Ok((child.wait()?.code().unwrap_or(-1), output))
}
