//! The common model for all input formats: a tree of stacks, with a weight per metric.
//!
//! Invariant: a stack's id is higher than its caller's, so one pass visits callers first.
//! Invariant: sums saturate, because weights come from files.

use std::{ops, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize, de::IntoDeserializer};

/// Placeholder for one or more consecutive frames that have no symbol in the file.
pub(crate) const UNKNOWN_FRAME: &str = "[unknown]";
/// Placeholder for the type name in formats that record no types.
pub(crate) const UNKNOWN_TYPE: &str = "[any type]";
/// Placeholder for the outer frames that a recorder omitted.
pub(crate) const TRUNCATED_FRAMES: &str = "[truncated]";

/// A report copies each name several times, and a compressed file can contain huge names.
pub(crate) const MAX_NAME_BYTES: usize = 4096;

pub(crate) type NameId = usize;
pub(crate) type StackId = usize;

#[derive(Debug, Clone)]
pub(crate) struct Profile {
    names: Vec<Arc<str>>,
    name_ids: FxHashMap<Arc<str>, NameId>,
    /// Indexed by `NameId`.
    origins: Vec<FrameOrigin>,
    modules: FxHashSet<Arc<str>>,
    name_bytes: usize,
    stacks: Vec<Stack>,
    callees: FxHashMap<(u32, u32), u32>,
}

/// Where a function's code comes from.
#[derive(Debug, Clone, Default)]
struct FrameOrigin {
    module: Option<Arc<str>>,
    /// `None` until the frames of a recording have been classified.
    category: Option<Category>,
}

/// Whose code a frame is. If processes disagree about a function, the first variant wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Category {
    Application,
    Library,
    Runtime,
    Kernel,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Stack {
    pub caller: StackId,
    pub name: NameId,
    /// The self weights of this stack, excluding its callees.
    pub weights: Weights,
}

/// The quantity that a stack's weight measures. In a typed metric, the leaf frame is a type name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Metric {
    /// Samples of running threads.
    Cpu,
    /// Samples of all threads, running or not.
    ThreadTime,
    /// Exceptions thrown. Typed.
    Exceptions,
    /// Bytes allocated. Typed.
    Allocations,
    /// Bytes that survived a collection and were live at the end. Typed.
    Retained,
    /// Nanoseconds spent waiting for locks.
    Contention,
    /// Nanoseconds that other threads waited, on the stack of the thread that held the lock.
    LockHolders,
    /// Nanoseconds blocked, in the waits that the file records.
    OffCpu,
    /// Bytes of memory that were touched for the first time.
    PageFaults,
    /// A quantity that the file defines. See [`CustomMetric`].
    Custom,
}

/// The name and the unit of [`Metric::Custom`], such as `goroutine` and `count`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct CustomMetric {
    pub name: String,
    pub unit: String,
}

impl CustomMetric {
    pub(crate) fn new(name: &str, unit: &str) -> Self {
        Self { name: name.to_owned(), unit: unit.to_owned() }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Weights([u64; Metric::ALL.len()]);

/// A function's weight as the leaf frame (`self_weight`) and as any frame (`total`).
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct FunctionCost {
    pub self_weight: u64,
    pub total: u64,
}

impl Profile {
    /// The empty stack, which has no name.
    pub const ROOT: StackId = 0;

    pub fn intern_name(&mut self, name: &str) -> NameId {
        let name = if name.is_empty() { UNKNOWN_FRAME } else { name };
        let name = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
        if let Some(&id) = self.name_ids.get(name) {
            return id;
        }
        let name: Arc<str> = name.into();
        self.name_bytes += name.len();
        self.name_ids.insert(name.clone(), self.names.len());
        self.names.push(name);
        self.origins.push(FrameOrigin::default());
        self.names.len() - 1
    }

    /// Interns a function with its module: a binary, an assembly or a source file. A function
    /// without a name is named after its module, as in `[libz.so.1]`.
    pub fn intern_frame(&mut self, name: &str, module: &str) -> NameId {
        let module = &module[..module.floor_char_boundary(MAX_NAME_BYTES)];
        let id = match (name, get_file_name(module).trim_matches(['[', ']'])) {
            ("" | UNKNOWN_FRAME, "") => return self.intern_name(UNKNOWN_FRAME),
            ("" | UNKNOWN_FRAME, file_name) => self.intern_name(&format!("[{file_name}]")),
            _ => self.intern_name(name),
        };
        // The smallest module is kept, so that the result does not depend on the order of calls.
        if !module.is_empty() && self.origins[id].module.as_deref().is_none_or(|old| module < old) {
            if !self.modules.contains(module) {
                self.name_bytes += module.len();
                self.modules.insert(module.into());
            }
            self.origins[id].module = self.modules.get(module).cloned();
        }
        id
    }

    pub fn get_name_count(&self) -> usize {
        self.names.len()
    }

    /// Returns an empty string if the module is unknown.
    pub fn get_module(&self, id: NameId) -> &str {
        self.origins[id].module.as_deref().unwrap_or_default()
    }

    pub fn get_category(&self, id: NameId) -> Category {
        self.origins[id].category.unwrap_or(Category::Runtime)
    }

    pub fn add_category(&mut self, id: NameId, category: Category) {
        let existing = self.origins[id].category.get_or_insert(category);
        *existing = category.min(*existing);
    }

    pub fn get_name(&self, id: NameId) -> &str {
        &self.names[id]
    }

    pub fn stacks(&self) -> &[Stack] {
        &self.stacks
    }

    /// Returns the id of the stack that consists of `caller` plus the frame `name`.
    pub fn intern_stack(&mut self, caller: StackId, name: NameId) -> StackId {
        if name == self.stacks[caller].name && self.get_name(name) == UNKNOWN_FRAME {
            return caller;
        }
        let key = (caller as u32, name as u32);
        *self.callees.entry(key).or_insert_with(|| {
            self.stacks.push(Stack { caller, name, weights: Weights::default() });
            self.stacks.len() as u32 - 1
        }) as StackId
    }

    pub fn intern_named_frame(&mut self, caller: StackId, name: &str) -> StackId {
        let name = self.intern_name(name);
        self.intern_stack(caller, name)
    }

    /// Appends the type name that is the leaf frame in a typed metric.
    pub fn intern_type_frame(&mut self, caller: StackId, name: &str) -> StackId {
        self.intern_named_frame(caller, if name.is_empty() { UNKNOWN_TYPE } else { name })
    }

    pub fn add_weights(&mut self, stack: StackId, weights: Weights) {
        let stack = match stack {
            Self::ROOT => self.intern_named_frame(stack, UNKNOWN_FRAME),
            _ => stack,
        };
        self.stacks[stack].weights += weights;
    }

    pub fn clear_weights(&mut self) {
        self.stacks.iter_mut().for_each(|stack| stack.weights = Weights::default());
    }

    /// Copies the stacks of `other` without their weights, and returns their ids in `self`.
    pub fn import_stacks(&mut self, other: &Profile) -> Vec<StackId> {
        let import_name = |id| {
            let name = self.intern_frame(other.get_name(id), other.get_module(id));
            other.origins[id].category.inspect(|&category| self.add_category(name, category));
            name
        };
        let names: Vec<_> = (0..other.names.len()).map(import_name).collect();
        self.import_renamed_stacks(other, &names)
    }

    /// Like [`Self::import_stacks`]. `names` maps each `NameId` of `other` to one of `self`.
    pub fn import_renamed_stacks(&mut self, other: &Profile, names: &[NameId]) -> Vec<StackId> {
        let mut ids = vec![Self::ROOT];
        for stack in &other.stacks[1..] {
            ids.push(self.intern_stack(ids[stack.caller], names[stack.name]));
        }
        ids
    }

    /// Adds the stacks and weights of `other`, and returns the ids of its stacks in `self`.
    pub fn merge(&mut self, other: &Profile) -> Vec<StackId> {
        let ids = self.import_stacks(other);
        for (&id, stack) in ids.iter().zip(&other.stacks) {
            self.stacks[id].weights += stack.weights;
        }
        ids
    }

    /// Iterates over the frame names of `stack`, from the leaf to the root.
    pub fn iter_frames(&self, stack: StackId) -> impl Iterator<Item = NameId> {
        std::iter::successors(Some(stack), |&id| Some(self.stacks[id].caller))
            .take_while(|&id| id != Self::ROOT)
            .map(|id| self.stacks[id].name)
    }

    pub fn iter_weighted_stacks(&self, metric: Metric) -> impl Iterator<Item = (StackId, u64)> {
        let weights = self.stacks.iter().map(move |stack| stack.weights[metric]);
        weights.enumerate().filter(|&(_, weight)| weight > 0)
    }

    pub fn compute_totals(&self) -> Weights {
        let mut totals = Weights::default();
        self.stacks.iter().for_each(|stack| totals += stack.weights);
        totals
    }

    /// Returns each function with a non-zero weight. A recursive function counts once per stack.
    pub fn compute_costs_of_stacks(
        &self,
        stacks: impl Iterator<Item = (StackId, u64)>,
    ) -> FxHashMap<NameId, FunctionCost> {
        // Each cost is paired with the position of the last stack that it includes.
        let mut costs: FxHashMap<NameId, (FunctionCost, usize)> = FxHashMap::default();
        for (position, (stack, weight)) in (1..).zip(stacks) {
            for (depth, name) in self.iter_frames(stack).enumerate() {
                let (cost, last_position) = costs.entry(name).or_default();
                if depth == 0 {
                    add_saturating(&mut cost.self_weight, weight);
                }
                if std::mem::replace(last_position, position) != position {
                    add_saturating(&mut cost.total, weight);
                }
            }
        }
        costs.into_iter().map(|(name, (cost, _))| (name, cost)).collect()
    }

    pub fn get_name_bytes(&self) -> usize {
        self.name_bytes
    }

    /// Returns the approximate memory use in bytes.
    pub fn get_memory_size(&self) -> usize {
        self.name_bytes + self.names.len() * 104 + self.stacks.len() * 120
    }
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            names: vec!["".into()],
            name_ids: FxHashMap::default(),
            origins: vec![FrameOrigin::default()],
            modules: FxHashSet::default(),
            name_bytes: 0,
            stacks: vec![Stack::default()],
            callees: FxHashMap::default(),
        }
    }
}

impl std::str::FromStr for Metric {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(name.into_deserializer())
    }
}

impl Metric {
    pub const ALL: [Metric; 10] = [
        Self::Cpu,
        Self::ThreadTime,
        Self::Exceptions,
        Self::Allocations,
        Self::Retained,
        Self::Contention,
        Self::LockHolders,
        Self::OffCpu,
        Self::PageFaults,
        Self::Custom,
    ];

    /// Returns the name that `from_str` accepts.
    pub fn name(self) -> String {
        crate::format::format_variant(self)
    }

    pub(crate) fn is_typed(self) -> bool {
        matches!(self, Self::Exceptions | Self::Allocations | Self::Retained)
    }
}

impl Weights {
    pub fn from_metric(metric: Metric, weight: u64) -> Self {
        let mut weights = Self::default();
        weights[metric] = weight;
        weights
    }
}

impl ops::Index<Metric> for Weights {
    type Output = u64;

    fn index(&self, metric: Metric) -> &u64 {
        &self.0[metric as usize]
    }
}

impl ops::IndexMut<Metric> for Weights {
    fn index_mut(&mut self, metric: Metric) -> &mut u64 {
        &mut self.0[metric as usize]
    }
}

impl ops::AddAssign for Weights {
    fn add_assign(&mut self, other: Self) {
        for (sum, weight) in self.0.iter_mut().zip(other.0) {
            add_saturating(sum, weight);
        }
    }
}

pub(crate) fn add_saturating(sum: &mut u64, amount: u64) {
    *sum = sum.saturating_add(amount);
}

pub(crate) fn compute_ratio(part: u64, total: u64) -> f64 {
    part as f64 / total.max(1) as f64
}

/// Returns the last component of a Unix or Windows path.
pub(crate) fn get_file_name(path: &str) -> &str {
    path.rsplit(['/', '\\']).next().unwrap_or(path)
}

/// Removes the query string of a script's URL, which can contain a token.
pub(crate) fn remove_query(url: &str) -> &str {
    url.split_once('?').map_or(url, |(path, _query)| path)
}

/// Rounds a sequence of values so that their sum is rounded only once.
#[derive(Default)]
pub(crate) struct Rounding {
    error: f64,
}

impl Rounding {
    pub fn round(&mut self, value: f64) -> u64 {
        let rounded = (value + self.error).round().max(0.0);
        self.error += value - rounded;
        rounded as u64
    }
}
