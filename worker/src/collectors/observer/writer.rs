//! Writes one segment's observations file.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufWriter, Write},
    path::PathBuf,
};

use fleetcap_protocol::observations::{Observation, ProcessIdentity, ThreadCpu, Unavailable};

pub struct ObservationWriter {
    path: PathBuf,
    file: BufWriter<File>,
    identities: HashMap<u32, ProcessIdentity>,
    /// The last CPU time that was written for each pid and thread id.
    thread_cpu_ns: HashMap<(u32, u64), u64>,
    unavailable_records: Vec<Unavailable>,
}

impl ObservationWriter {
    pub fn create(path: PathBuf) -> io::Result<Self> {
        Ok(Self {
            file: BufWriter::new(File::create(&path)?),
            path,
            identities: HashMap::new(),
            thread_cpu_ns: HashMap::new(),
            unavailable_records: Vec::new(),
        })
    }

    /// Writes `identity` unless it is the latest one that the file has for its pid.
    pub fn write_identity(&mut self, identity: &ProcessIdentity) -> io::Result<()> {
        if self.identities.get(&identity.pid) == Some(identity) {
            return Ok(());
        }
        self.identities.insert(identity.pid, identity.clone());
        self.write_record(&Observation::Process(identity.clone()))
    }

    /// Writes the threads whose CPU time has changed, and each name only once.
    pub fn write_thread_cpu(&mut self, mut record: ThreadCpu) -> io::Result<()> {
        record.threads.retain_mut(|thread| {
            let previous_ns = self.thread_cpu_ns.insert((record.pid, thread.id), thread.cpu_ns);
            thread.name.take_if(|_| previous_ns.is_some());
            previous_ns != Some(thread.cpu_ns)
        });
        if record.threads.is_empty() {
            return Ok(());
        }
        self.write_record(&Observation::ThreadCpu(record))
    }

    /// Writes `record` as one line, unless it repeats an `unavailable` record.
    pub fn write_record(&mut self, record: &Observation) -> io::Result<()> {
        if let Observation::Unavailable(unavailable) = record {
            if self.unavailable_records.contains(unavailable) {
                return Ok(());
            }
            self.unavailable_records.push(unavailable.clone());
        }
        serde_json::to_writer(&mut self.file, record)?;
        self.file.write_all(b"\n")
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }

    pub fn close(mut self) -> io::Result<PathBuf> {
        self.flush().map(|()| self.path)
    }
}
