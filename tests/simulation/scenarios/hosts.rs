//! Host liveness, identity conflicts, and manual and automatic removal.

use fleetcap_protocol::{
    model::{ApmStatus, CaptureState, DurationMs, JobState, Phase, SwitchState},
    wire::Incarnation,
};

use crate::{controller::build_default_spec, harness::EngineHarness};

#[test]
fn host_goes_offline_on_heartbeat_timeout_or_shutdown() {
    let mut harness = EngineHarness::new(2, None);
    harness.run_for_secs(4);
    let mut shutdown_heartbeat = harness.build_heartbeat(1);
    shutdown_heartbeat.heartbeat.as_mut().unwrap().is_shutting_down = true;
    harness.deliver_report(1, shutdown_heartbeat);
    harness.hosts.iter_mut().for_each(|host| host.is_connected = false);
    harness.run_for_secs(19);
    assert!(harness.get_host_status(0).online && !harness.get_host_status(1).online);
    harness.run_for_secs(2);
    assert!(!harness.get_host_status(0).online);
}

#[test]
fn stale_heartbeat_does_not_mark_host_online() {
    for restarts_controller in [false, true] {
        let mut harness = EngineHarness::new(1, None);
        let replayed = harness.build_heartbeat(0);
        harness.run_for_secs(10);
        let delayed = harness.build_heartbeat(0);
        harness.hosts[0].is_connected = false;
        harness.run_for_secs(60);
        match restarts_controller {
            true => harness.start_controller(),
            false => harness.inject_report(0, delayed),
        }
        harness.inject_report(0, replayed);
        harness.run_for_secs(1);
        assert!(!harness.get_host_status(0).online);
    }
}

#[test]
fn host_with_paused_clock_recovers() {
    let mut harness = EngineHarness::new(1, None);
    harness.hosts[0].is_connected = false;
    harness.run_for_secs(300);
    harness.hosts[0].is_connected = true;
    harness.hosts[0].clock_offset_ms -= 300_000;
    harness.run_for_secs(30);
    let job = harness.submit_job(build_default_spec(), 5, [0]);
    assert_eq!(
        harness.get_desired_state(0, job).unwrap().admission_deadline,
        harness.read_host_clock(0) + DurationMs::from_secs(30)
    );
}

#[test]
fn hosts_get_grace_period_after_queue_outage() {
    let mut harness = EngineHarness::new(1, None);
    (harness.is_queue_up, harness.hosts[0].is_connected) = (false, false);
    harness.run_for_secs(298);
    harness.is_queue_up = true;
    harness.run_for_secs(19);
    assert!(harness.get_host_status(0).online);
    harness.run_for_secs(5);
    assert!(!harness.get_host_status(0).online);
}

#[test]
fn reconnect_grace_period_covers_second_disconnect_in_large_fleet() {
    let mut harness = EngineHarness::new(5000, None);
    harness.is_queue_up = false;
    harness.run_for_secs(30);
    harness.is_queue_up = true;
    harness.run_for_secs(10);
    harness.hosts[0].is_connected = false;
    harness.run_for_secs(28);
    assert!(harness.get_host_status(0).online);
    harness.run_for_secs(8);
    assert!(!harness.get_host_status(0).online);
}

#[test]
fn unchanged_heartbeats_are_batched_and_changes_commit_immediately() {
    let mut harness = EngineHarness::new(10_000, None);
    let initial_commit_count = harness.database.commit_count;
    harness.run_for_secs(130);
    assert_eq!(harness.database.commit_count - initial_commit_count, 2);
    assert!(
        harness.now.wall_time.since(harness.get_host_status(0).last_seen.unwrap())
            <= DurationMs::from_secs(65)
    );

    harness.hosts[0].switch_state = SwitchState::Off;
    harness.deliver_report(0, harness.build_heartbeat(0));
    harness.run_for_millis(30);
    assert_eq!(
        harness.get_host_status(0).apm.as_ref().unwrap().switches[0].state,
        SwitchState::Off
    );
}

#[test]
fn clone_causes_conflict_until_one_incarnation_expires() {
    let mut harness = EngineHarness::new(1, None);
    let job = harness.submit_job(build_default_spec(), 600, [0]);
    harness.report_phase(0, job, Phase::Recording);
    add_clone(&mut harness);
    harness.run_for_secs(60);
    harness.start_controller();
    harness.run_for_secs(1);
    assert!(harness.get_host_status(0).conflict);
    assert_eq!(harness.get_capture_outcome(0, job), (CaptureState::Running, ApmStatus::Off, true));
    let rejected_job = harness.submit_job(build_default_spec(), 5, [0]);
    harness.assert_error(0, rejected_job, "share its identity");

    harness.hosts.pop();
    harness.run_for_secs(25);
    assert!(harness.get_host_status(0).online && !harness.get_host_status(0).conflict);
}

#[test]
fn clone_does_not_clear_obligation_of_unresponsive_original() {
    let mut harness = EngineHarness::new(1, None);
    let job = harness.submit_job(build_default_spec(), 600, [0]);
    harness.report_phase(0, job, Phase::Recording);
    add_clone(&mut harness);
    harness.run_for_secs(90);
    harness.hosts[0].is_connected = false;
    harness.run_for_secs(60);
    assert!(harness.get_host_status(0).online && !harness.get_host_status(0).conflict);
    assert_eq!(
        harness.get_capture_outcome(0, job),
        (CaptureState::Running, ApmStatus::Unknown, true)
    );
}

fn add_clone(harness: &mut EngineHarness) {
    let mut clone = harness.hosts[0].clone();
    clone.incarnation = Incarnation { number: 2, id: 77 };
    clone.observed.clear();
    harness.hosts.push(clone);
}

#[test]
fn host_removal_fails_captures_and_deletes_stream() {
    let mut harness = EngineHarness::new(1, None);
    let job = harness.submit_job(build_default_spec(), 600, [0]);
    harness.report_phase(0, job, Phase::Recording);
    harness.database.remove_host(&harness.hosts[0].name);
    harness.run_for_secs(10);
    assert_eq!(
        harness.get_capture_outcome(0, job),
        (CaptureState::Failed, ApmStatus::Unknown, false)
    );
    harness.assert_error(0, job, "removed");
    assert_eq!((harness.get_job_state(job), harness.is_job_loaded(job)), (JobState::Failed, false));
    assert_eq!(harness.retired_hosts, [harness.hosts[0].name.clone()]);
}

#[test]
fn ephemeral_host_is_removed_unless_it_has_an_obligation() {
    let mut harness = EngineHarness::new(3, None);
    harness
        .database
        .hosts
        .values_mut()
        .for_each(|row| row.remove_after = Some(DurationMs::from_secs(100)));
    harness.start_controller();
    harness.run_for_secs(5);
    harness.submit_job(build_default_spec(), 5, [1]);
    (harness.hosts[0].is_connected, harness.hosts[1].is_connected) = (false, false);
    harness.run_for_secs(90);
    assert_eq!(harness.database.hosts.len(), 3);
    harness.run_for_secs(600);
    assert_eq!(harness.retired_hosts, [harness.hosts[0].name.clone()]);

    harness.database.waive_obligations(&harness.hosts[1].name);
    harness.run_for_secs(10);
    assert!(harness.database.hosts.keys().eq([&harness.hosts[2].name]));
}
