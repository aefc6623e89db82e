//! Writes a recording as a gzip-compressed pprof file.
//!
//! Invariant: a named frame has no address, so the stacks of one function merge. An unnamed frame
//! keeps its module, build id and address, so that it can be named later.

use std::{
    collections::BTreeMap,
    io::{self, BufWriter, Write},
};

use flate2::{Compression, write::GzEncoder};
use fleetcap_pprof::{Label, Mapping, ProfileHeader, ProfileWriter, ValueType};
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::{
    event::EventKind,
    frame::Frame,
    recording::Recording,
    symbols::{Symbol, apply_perf_maps, find_native_symbols},
};

const CPU_TYPE: ValueType = ("cpu", "nanoseconds");

/// A sample type. Its value is that of the recording's `kind`, multiplied by `factor`.
struct Column {
    value_type: ValueType<'static>,
    kind: EventKind,
    factor: u64,
}

impl Recording {
    /// Names the frames, and writes the file. It reads symbol tables, so it blocks.
    pub fn write_pprof(mut self, output: impl Write) -> io::Result<()> {
        apply_perf_maps(&mut self);
        let columns = self.list_columns();
        let comments = self.list_comments();
        let header = ProfileHeader {
            sample_types: &columns.iter().map(|column| column.value_type).collect::<Vec<_>>(),
            default_sample_type: CPU_TYPE.0,
            period_type: Some(CPU_TYPE),
            period: self.config.get_period_ns().cast_signed(),
            time_ns: (self.time_range_ns.start + self.unix_offset_ns).cast_signed(),
            duration_ns: (self.time_range_ns.end - self.time_range_ns.start).cast_signed(),
            comments: &comments.iter().map(String::as_str).collect::<Vec<_>>(),
        };
        let encoder = BufWriter::new(GzEncoder::new(output, Compression::default()));
        let mut writer = ProfileWriter::new(encoder, &header);
        let location_ids: Vec<u64> =
            std::iter::zip(&self.frames, find_native_symbols(&self.frames, self.open_file))
                .map(|(frame, symbol)| self.intern_location(&mut writer, frame, symbol))
                .collect();
        self.write_samples(&mut writer, &location_ids, &columns)?;
        writer.finish()?.into_inner()?.finish()?.flush()
    }

    fn list_columns(&self) -> Vec<Column> {
        let page_bytes = rustix::param::page_size() as u64;
        let kinds = self.config.list_event_kinds(self.access);
        [
            (("samples", "count"), EventKind::Cpu, 1),
            (CPU_TYPE, EventKind::Cpu, self.config.get_period_ns()),
            (("off-cpu", "nanoseconds"), EventKind::OffCpu, 1),
            (("page-faults", "bytes"), EventKind::PageFault, page_bytes),
        ]
        .into_iter()
        .filter(|(_, kind, _)| kinds.contains(kind))
        .map(|(value_type, kind, factor)| Column { value_type, kind, factor })
        .collect()
    }

    fn list_comments(&self) -> Vec<String> {
        let settings = [
            "sampler=kernel".to_owned(),
            format!("lost_samples={}", self.lost_sample_count),
            format!("kernel_frames={}", self.access.kernel_frames),
        ];
        let gaps = self.list_gaps().into_iter().map(|gap| gap.reason);
        settings.into_iter().chain(gaps).chain(self.comments.clone()).collect()
    }

    fn intern_location(
        &self,
        writer: &mut ProfileWriter<impl Write>,
        frame: &Frame,
        mut symbol: Option<Symbol>,
    ) -> u64 {
        let path = frame.get_module_path();
        let build_id;
        let (mapping, address) = match frame {
            Frame::Elf { module, address } => {
                let image = module.get_image().expect("an ELF frame's module is loaded");
                let segment = image.find_segment(*address).expect("an ELF frame is in a segment");
                build_id = hex::encode(&image.build_id);
                let mapping = Mapping {
                    path,
                    build_id: &build_id,
                    addresses: segment.addresses.clone(),
                    file_offset: segment.file_offset,
                };
                (mapping, *address)
            }
            Frame::Jit { pid, address, .. } => {
                let method = self.jit_methods[&(*pid, *address)].as_deref();
                symbol =
                    method.map(|method| Symbol { name: method.name.clone(), source_path: None });
                let assembly = method.map(|method| &*method.module).filter(|path| !path.is_empty());
                let path = assembly.unwrap_or(path);
                (Mapping { path, ..Mapping::default() }, *address)
            }
            // The address would reveal the kernel's randomized location.
            Frame::Kernel { .. } | Frame::Truncated => (Mapping { path, ..Mapping::default() }, 0),
            Frame::PossibleCaller => return 0,
        };
        let mapping_id = writer.intern_mapping(&mapping);
        match symbol {
            Some(Symbol { name, source_path }) => writer.intern_function(
                mapping_id,
                &name,
                source_path.as_deref().unwrap_or_default(),
            ),
            None => writer.intern_address(mapping_id, address),
        }
    }

    /// Merges the stacks that differ only in addresses, and writes them in an order that compresses.
    fn write_samples(
        &self,
        writer: &mut ProfileWriter<impl Write>,
        location_ids: &[u64],
        columns: &[Column],
    ) -> io::Result<()> {
        let mut named_stacks = IndexSet::<Vec<u64>, FxBuildHasher>::default();
        let mut named_stack_indexes = FxHashMap::default();
        let mut rows = BTreeMap::<_, [u64; 4]>::new();
        for (key, value) in &self.samples {
            let named_stack_index =
                *named_stack_indexes.entry(key.stack_index).or_insert_with(|| {
                    let stack = self
                        .list_stack_frames(key.stack_index)
                        .into_iter()
                        .map(|index| location_ids[index]);
                    named_stacks.insert_full(stack.collect()).0
                });
            let row = rows.entry((named_stack_index, key.thread_index, key.time_ms)).or_default();
            for (total, column) in row.iter_mut().zip(columns) {
                *total += if column.kind == key.kind { value * column.factor } else { 0 };
            }
        }
        let mut rows: Vec<_> = rows.into_iter().collect();
        rows.sort_by(|((left, ..), _), ((right, ..), _)| {
            named_stacks[*left].iter().rev().cmp(named_stacks[*right].iter().rev())
        });
        for ((stack_index, thread_index, time_ms), values) in rows {
            let thread = &self.threads[thread_index as usize];
            let labels = [
                Label::Number { key: "pid", value: thread.pid.into(), unit: "" },
                Label::Text { key: "process", value: &thread.process_name },
                Label::Text { key: "thread", value: &thread.thread_name },
                Label::Number { key: "tid", value: thread.tid.into(), unit: "" },
                Label::Number { key: "time", value: time_ms.cast_signed(), unit: "milliseconds" },
            ];
            let stack = named_stacks[stack_index].iter().copied();
            writer.write_sample(stack, &values[..columns.len()], &labels)?;
        }
        Ok(())
    }
}
