//! Numbers the frames that the payload refers to, in the order of their first use.

use rustc_hash::FxHashSet;
use serde_json::{Value, json};

use crate::model::{Metric, NameId, Profile};

pub(super) struct FrameTable<'a> {
    profile: &'a Profile,
    names: Vec<NameId>,
    /// Indexed by `NameId`.
    indexes: Vec<Option<u64>>,
}

impl<'a> FrameTable<'a> {
    /// The viewer defines the frames before this index: the root and its placeholders.
    const FIRST_INDEX: u64 = 3;
    /// The frame that replaces pruned callees.
    pub const PRUNED_INDEX: u64 = 1;

    pub fn new(profile: &'a Profile) -> Self {
        Self { profile, names: Vec::new(), indexes: vec![None; profile.get_name_count()] }
    }

    pub fn intern_frame(&mut self, name: NameId) -> u64 {
        *self.indexes[name].get_or_insert_with(|| {
            self.names.push(name);
            Self::FIRST_INDEX + self.names.len() as u64 - 1
        })
    }

    /// Returns each frame's name, module and category. A typed metric's leaf has the category `type`.
    pub fn into_json(self) -> Value {
        let profile = self.profile;
        let typed_metrics = Metric::ALL.into_iter().filter(|metric| metric.is_typed());
        let type_names: FxHashSet<_> = typed_metrics
            .flat_map(|metric| profile.iter_weighted_stacks(metric))
            .map(|(stack, _)| profile.stacks()[stack].name)
            .collect();
        let describe_frame = |name: NameId| {
            let category = match type_names.contains(&name) {
                true => json!("type"),
                false => json!(profile.get_category(name)),
            };
            json!([profile.get_name(name), profile.get_module(name), category])
        };
        self.names.into_iter().map(describe_frame).collect()
    }
}
