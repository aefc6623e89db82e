//! Deterministic simulation of the controller and the worker, in virtual time.
//!
//! A *history* is one run, determined entirely by its seed: a few hosts, jobs and user actions, and
//! faults in the network, disks, tools, clocks and processes. The engine's core and `Stepper`, the
//! agent core, the supervisor loop and the capture lifecycle are production code. The other event
//! loops, the database, the queue, the journal file and the tools are fakes. `scripts/simulate` runs
//! a million histories, or replays one.

mod checks;
mod controller;
mod ground_truth;
mod harness;
mod host;
mod runner;
mod scenarios;
mod script;
mod simulation;
mod statistics;
mod supervisor;
mod worker;

use std::{env, ops::Range, sync::Mutex, thread};

use checks::{Guarantee, Violation};
use simulation::{InjectedBug, Simulation};
use statistics::SimulationStats;

const DEFAULT_HISTORY_COUNT: u64 = 3000;
const MAX_VIOLATIONS: usize = 20;

#[test]
fn every_history_satisfies_every_guarantee() {
    let parse_env_number = |name| env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    if let Some(seed) = parse_env_number("SIMULATE_SEED") {
        let (result, trace) = Simulation::replay(seed, None);
        println!("{trace}");
        return assert!(result.is_ok(), "{}", result.unwrap_err());
    }
    let first_seed = parse_env_number("SIMULATE_FROM").unwrap_or(0);
    let (stats, violations) = run_histories(
        first_seed
            ..first_seed + parse_env_number("SIMULATE_HISTORIES").unwrap_or(DEFAULT_HISTORY_COUNT),
    );
    if let Some(&Violation { seed, .. }) = violations.first() {
        let trace = Simulation::replay(seed, None).1;
        let lines: Vec<_> = trace.lines().collect();
        println!("{}", lines[lines.len().saturating_sub(60)..].join("\n"));
        violations.iter().for_each(|violation| println!("{violation}"));
        panic!("replay the first violation with: scripts/simulate --seed {seed}");
    }
    println!("{stats}");
    stats.assert_coverage();
    stats.assert_undo_delay_bound();
}

/// Each of these seeds reaches a case that fewer than 1 in 50,000 histories do.
#[test]
fn rare_histories_satisfy_every_guarantee() {
    for seed in [173_333, 439_384, 690_911, 905_684, 968_949] {
        if let Err(violation) = Simulation::run(seed, None) {
            panic!("{violation}");
        }
    }
}

#[test]
fn history_is_deterministic_for_a_seed() {
    for seed in 0..20 {
        assert_eq!(Simulation::replay(seed, None).1, Simulation::replay(seed, None).1);
    }
}

#[test]
fn injected_bugs_are_detected() {
    for (bug, guarantee) in [
        (InjectedBug::SkipJournalCommit, Guarantee::ApmRestored),
        (InjectedBug::NeverSync, Guarantee::ApmRestored),
        (InjectedBug::NeverKillFrozenRunners, Guarantee::ApmRestored),
        (InjectedBug::SkipKillAllProcesses, Guarantee::HostRestored),
        (InjectedBug::SkipRestoreProbe, Guarantee::AccurateStatus),
        (InjectedBug::IgnoreStartExpiry, Guarantee::AtMostOnceStart),
        (InjectedBug::DropClosedJournalsOnRestart, Guarantee::AtMostOnceStart),
        (InjectedBug::SendBeforeCommit, Guarantee::NoDataLoss),
        (InjectedBug::SkipSenderCheck, Guarantee::HostAuthority),
        (InjectedBug::IgnoreJournalBackups, Guarantee::ApmRestored),
        (InjectedBug::SkipLateOffRecords, Guarantee::ApmRestored),
        (InjectedBug::IgnoreCorrectedSwitch, Guarantee::ApmRestored),
        (InjectedBug::IgnoreHoldBeforeOff, Guarantee::ApmRestored),
        (InjectedBug::SkipSettlePeriod, Guarantee::HostRestored),
        (InjectedBug::OmitOffSwitches, Guarantee::AccurateStatus),
    ] {
        let violates_guarantee = |&seed: &u64| {
            Simulation::run(seed, Some(bug))
                .is_err_and(|violation| violation.guarantee == guarantee)
        };
        let seed = (0..20_000)
            .find(violates_guarantee)
            .unwrap_or_else(|| panic!("{bug:?} was not detected"));
        println!("{bug:?}: {}", Simulation::run(seed, Some(bug)).unwrap_err());
    }
}

/// Runs one history per seed, on all CPU cores. Stops after `MAX_VIOLATIONS` violations.
fn run_histories(seeds: Range<u64>) -> (SimulationStats, Vec<Violation>) {
    let thread_count = thread::available_parallelism().map_or(1, usize::from);
    let (stats, violations) = (Mutex::new(SimulationStats::default()), Mutex::new(Vec::new()));
    let run_partition = |thread_index: usize| {
        for seed in seeds.clone().skip(thread_index).step_by(thread_count) {
            match Simulation::run(seed, None) {
                Ok(history_stats) => stats.lock().unwrap().merge(&history_stats),
                Err(violation) if violations.lock().unwrap().len() < MAX_VIOLATIONS => {
                    violations.lock().unwrap().push(violation)
                }
                Err(_) => return,
            }
        }
    };
    thread::scope(|scope| {
        (0..thread_count)
            .for_each(|thread_index| drop(scope.spawn(move || run_partition(thread_index))))
    });
    let mut violations = violations.into_inner().unwrap();
    violations.sort_by_key(|violation| violation.seed);
    (stats.into_inner().unwrap(), violations)
}
