//! The logs from which a fatal error is read. Windows has none.

use anyhow::{Result, bail};

pub enum StderrLog {}

impl StderrLog {
    pub fn open(_pid: u32) -> Result<Self> {
        bail!("stderr is not read on Windows; see the Application event log")
    }

    pub fn is_written_directly(&self) -> bool {
        match *self {}
    }

    pub async fn read_tail(&self) -> Result<String> {
        match *self {}
    }
}

pub struct JvmCrashLog;

impl JvmCrashLog {
    pub fn locate(_pid: u32) -> Self {
        Self
    }

    pub fn read(&self) -> Option<String> {
        None
    }
}
