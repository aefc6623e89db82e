//! Counts each exception once, at its first throw.
//!
//! The runtime writes an event for every throw, and each `await` of a faulted task throws the
//! exception again. Events do not identify the exception object, so they are matched by type and
//! message. Classification needs method names, which are at the end of a trace.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{events::Event, methods::StackResolver};
use crate::{
    model::{FatalErrorRecord, NameId, Profile, StackId, UNKNOWN_FRAME},
    read::{Caveats, DotnetCaveat, ReadError, bytes::decode_utf16},
};

const HAS_INNER_EXCEPTION: u16 = 0x1;
/// Thrown inside a `catch` or `finally` block.
const IS_NESTED: u16 = 0x2;
/// `throw;`. .NET 10 writes no event for it.
const IS_RETHROWN: u16 = 0x4;
/// The longest time between a throw and an `await` that rethrows it.
const MAX_AWAIT_DELAY_MS: u64 = 60_000;
/// The longest time between two awaits of an exception that has no `throw` statement.
const MAX_PROPAGATION_GAP_MS: u64 = 100;
const DISPATCH_METHOD: &str = "System.Runtime.ExceptionServices.ExceptionDispatchInfo.Throw";

const MAX_MESSAGE_BYTES: usize = 1000;

#[derive(Default)]
pub(super) struct Throws {
    throws: Vec<Throw>,
    /// The latest throw of each thread that has not entered a `catch` block since.
    uncaught: FxHashMap<u64, UncaughtThrow>,
}

#[derive(Clone)]
pub(super) struct UncaughtThrow {
    pub type_id: u32,
    unix_ms: i64,
    stack: u32,
    identity: u64,
    message: Vec<u8>,
}

pub(super) struct Throw {
    pub unix_ms: i64,
    pub stack: u32,
    pub type_id: u32,
    /// The number of throws that this one represents.
    pub weight: f32,
    ticks: i64,
    thread: u32,
    /// A hash of the type and the message.
    identity: u64,
    flags: u16,
}

#[derive(Clone, Copy)]
struct ThrowSite {
    /// The innermost method that is not a part of exception dispatch or of an awaiter.
    method: Option<NameId>,
    is_dispatch: bool,
    is_unnamed: bool,
}

/// The recent throws of one identity.
#[derive(Default)]
struct Propagation {
    last_direct_throw_ms: Option<i64>,
    last_dispatch_ms: Option<i64>,
    /// The method that first awaited an exception that had no `throw` statement.
    first_awaiter: Option<NameId>,
}

impl Throws {
    pub fn push(
        &mut self,
        event: &Event,
        unix_ms: i64,
        (type_id, message): (u32, &[u8]),
        flags: u16,
        weight: f64,
    ) {
        let (stack, identity) = (event.stack, FxBuildHasher.hash_one((type_id, message)));
        let (ticks, thread, weight) = (event.ticks, event.thread as u32, weight as f32);
        self.throws.push(Throw { unix_ms, stack, type_id, weight, ticks, thread, identity, flags });
        let message = message[..message.len().min(MAX_MESSAGE_BYTES)].to_vec();
        let throw = UncaughtThrow { type_id, unix_ms, stack, identity, message };
        self.uncaught.insert(event.thread, throw);
    }

    pub fn record_catch(&mut self, thread: u64) {
        self.uncaught.remove(&thread);
    }

    /// Returns the throw that can have ended a process whose trace is cut off at `end_ms`. Among
    /// many throws, the cut is likely to separate one from its `catch`, so none is returned.
    pub fn find_unhandled(&self, end_ms: i64) -> Option<UncaughtThrow> {
        const RECENT_MS: u64 = 5000;
        const MAX_RECENT_THROW_COUNT: f32 = 100.0;
        let is_recent = |unix_ms: i64| end_ms.abs_diff(unix_ms) <= RECENT_MS;
        let recent_throws = self.throws.iter().filter(|throw| is_recent(throw.unix_ms));
        let is_quiet =
            recent_throws.map(|throw| throw.weight).sum::<f32>() <= MAX_RECENT_THROW_COUNT;
        let latest = self.uncaught.values().max_by_key(|throw| (throw.unix_ms, throw.identity))?;
        (is_quiet && is_recent(latest.unix_ms)).then(|| latest.clone())
    }

    /// Returns the first throw of each exception.
    pub fn remove_rethrows(
        mut self,
        profile: &mut Profile,
        caveats: &mut Caveats,
        resolver: &mut StackResolver,
    ) -> Result<Vec<Throw>, ReadError> {
        let mut sites = FxHashMap::default();
        for throw in &self.throws {
            if let std::collections::hash_map::Entry::Vacant(entry) = sites.entry(throw.stack) {
                entry.insert(ThrowSite::from_stack(
                    resolver.resolve(throw.stack, profile)?,
                    profile,
                ));
            }
        }
        self.throws.sort_by_key(|throw| throw.ticks);
        let mut propagations: FxHashMap<u64, Propagation> = FxHashMap::default();
        let mut previous_by_thread = FxHashMap::default();
        let mut expiry_ms = i64::MIN;
        self.throws.retain(|throw| {
            // Messages can be unique, so the entries that no later throw can match are removed.
            if throw.unix_ms >= expiry_ms {
                let oldest_ms = Some(throw.unix_ms.saturating_sub_unsigned(MAX_AWAIT_DELAY_MS));
                propagations.retain(|_, propagation| {
                    propagation.last_direct_throw_ms.max(propagation.last_dispatch_ms) >= oldest_ms
                });
                expiry_ms = throw.unix_ms.saturating_add_unsigned(MAX_AWAIT_DELAY_MS);
            }
            let site = sites[&throw.stack];
            let propagation = propagations.entry(throw.identity).or_default();
            let previous = previous_by_thread.insert(throw.thread, (throw.identity, site.method));
            let is_rethrow = if throw.flags & IS_RETHROWN != 0 {
                true
            } else if site.is_dispatch {
                let is_rethrow = propagation.record_dispatch(throw.unix_ms, site.method);
                caveats.add(DotnetCaveat::DispatchedExceptions, u64::from(!is_rethrow));
                is_rethrow
            } else {
                propagation.last_direct_throw_ms = Some(throw.unix_ms);
                caveats.add(DotnetCaveat::UnclassifiedThrows, u64::from(site.is_unnamed));
                // `catch (Exception error) { throw error; }`. A retry from a `catch` block throws
                // in the same method as before, and a wrapper has an inner exception.
                throw.flags & (IS_NESTED | HAS_INNER_EXCEPTION) == IS_NESTED
                    && previous.is_some_and(|(identity, method)| {
                        identity == throw.identity && method != site.method
                    })
            };
            caveats.add(DotnetCaveat::Rethrows, u64::from(is_rethrow));
            !is_rethrow
        });
        Ok(self.throws)
    }

    pub fn get_memory_size(&self) -> usize {
        size_of_val(&self.throws[..]) + self.uncaught.len() * MAX_MESSAGE_BYTES
    }
}

impl UncaughtThrow {
    /// Uses the stack of the exception's first throw, which is one of `first_throws`.
    pub fn into_record(
        self,
        type_name: String,
        first_throws: &[Throw],
        resolver: &mut StackResolver,
        profile: &mut Profile,
    ) -> Result<FatalErrorRecord, ReadError> {
        let first_throw = first_throws.iter().rfind(|throw| throw.identity == self.identity);
        let stack =
            resolver.resolve(first_throw.map_or(self.stack, |throw| throw.stack), profile)?;
        Ok(FatalErrorRecord { type_name, message: decode_utf16(&self.message), stack })
    }
}

impl ThrowSite {
    fn from_stack(stack: StackId, profile: &Profile) -> Self {
        let is_infrastructure = |name: &str| {
            ["System.Runtime.", "System.Threading.Tasks."]
                .iter()
                .any(|prefix| name.starts_with(prefix))
        };
        let mut names = profile.iter_frames(stack).map(|name| profile.get_name(name));
        let top_frame = names.find(|name| !name.starts_with("System.Runtime.EH."));
        Self {
            method: profile
                .iter_frames(stack)
                .find(|&name| !is_infrastructure(profile.get_name(name))),
            is_dispatch: top_frame == Some(DISPATCH_METHOD),
            is_unnamed: top_frame.is_none_or(|name| name == UNKNOWN_FRAME),
        }
    }
}

impl Propagation {
    /// Returns whether this throw by `ExceptionDispatchInfo` continues an earlier exception.
    fn record_dispatch(&mut self, unix_ms: i64, awaiter: Option<NameId>) -> bool {
        let is_within = |time_ms: Option<i64>, limit_ms| {
            time_ms.is_some_and(|time_ms| unix_ms.abs_diff(time_ms) <= limit_ms)
        };
        if is_within(self.last_direct_throw_ms, MAX_AWAIT_DELAY_MS) {
            return true;
        }
        if !is_within(self.last_dispatch_ms.replace(unix_ms), MAX_PROPAGATION_GAP_MS) {
            self.first_awaiter = awaiter;
        }
        awaiter != self.first_awaiter
    }
}
