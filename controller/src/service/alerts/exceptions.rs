//! Converts the exceptions that APM agents report into one alert per group, with snapshots.
//!
//! Invariant: an export is acknowledged only once its counts and its snapshots are durable, and
//! a retry changes neither.
//! Invariant: an exception's message may hold secrets, so it is only in snapshots, which only
//! operators can read.

use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};

use bytes::Bytes;
use fleetcap_protocol::{
    api::{APM_EXCEPTION, AlertSource, CaptureCounts, JobRequest},
    model::{
        AlertId, Artifact, ArtifactName, CaptureId, CaptureState, Digest, DurationMs, HostName,
        JobId, JobState, Labels, Phase, Timestamp,
    },
};
use futures_util::{future::ready, stream};

use super::{AlertService, new_send_operation};
use crate::{
    auth::Principal,
    blob_store::FileKey,
    error::{Result, bail_with},
    model::{AlertPayload, CaptureStatus, ExceptionEvent, IncomingAlert, JobSpec},
    store::{
        Connection,
        alerts::{self, AlertRow},
        artifacts::{self, ClaimResult},
        exceptions::{self, ExceptionGroupState},
        hosts,
        jobs::{self, JobRow, JobScope},
    },
};

const MAX_FIRING_GROUPS: i64 = 1000;
/// Snapshot limits per exception group. Beyond them, exceptions are only counted.
const MAX_SNAPSHOT_HOSTS: usize = 10;
const MAX_SNAPSHOTS_PER_HOST: usize = 5;
/// At least the size of one export, so that every exception of a retry is deduplicated.
const MAX_RECENT_EXCEPTION_IDS: usize = crate::model::MAX_EXCEPTIONS_PER_EXPORT;
const AUTO_RESOLVE_TIMEOUT: DurationMs = DurationMs::from_secs(3600);

/// A snapshot whose name is claimed, and whose file is not stored yet.
struct PendingSnapshot {
    capture: CaptureId,
    host: HostName,
    artifact: Artifact,
    bytes: Bytes,
}

impl AlertService {
    /// Returns the number of exceptions dropped because `MAX_FIRING_GROUPS` groups are firing.
    pub async fn ingest_exceptions(
        &self,
        principal: &Principal,
        events: Vec<ExceptionEvent>,
    ) -> Result<usize> {
        new_send_operation(principal)
            .run(&self.store, &self.audit_log, |operation| async move {
                let (mut groups, mut dropped_count) =
                    (BTreeMap::<_, Vec<ExceptionEvent>>::new(), 0);
                for event in events {
                    groups
                        .entry(principal.qualify_alert_identity(event.compute_group_key()))
                        .or_default()
                        .push(event);
                }
                for (group_identity, events) in groups {
                    let mut transaction = operation.begin_write().await?;
                    let snapshots = self
                        .record_exception_group(
                            &mut transaction,
                            principal,
                            group_identity,
                            &events,
                        )
                        .await?;
                    operation.commit_unaudited(transaction).await?;
                    dropped_count += if snapshots.is_none() { events.len() } else { 0 };
                    for snapshot in snapshots.into_iter().flatten() {
                        self.store_snapshot(snapshot).await?;
                    }
                }
                Ok(dropped_count)
            })
            .await
    }

    /// Counts the `events` of one group, and returns the snapshots to store. Returns `None` if the
    /// group is new and `MAX_FIRING_GROUPS` is reached.
    async fn record_exception_group(
        &self,
        db: &mut Connection,
        principal: &Principal,
        identity: String,
        events: &[ExceptionEvent],
    ) -> Result<Option<Vec<PendingSnapshot>>> {
        let (payload, existing_state) = match alerts::find_by_identity(&mut *db, &identity).await? {
            Some(alert) => (alert.payload, exceptions::get_group_state(&mut *db, alert.id).await?),
            None if exceptions::count_firing_groups(&mut *db).await? >= MAX_FIRING_GROUPS => {
                return Ok(None);
            }
            None => (build_alert_payload(&events[0], principal, self.clock.now()), None),
        };
        // A group may still be firing after retention has purged its snapshots.
        let is_new = match &existing_state {
            Some(group_state) => jobs::get_job(&mut *db, group_state.job).await?.is_purged,
            None => true,
        };
        let mut group_state = match existing_state {
            Some(group_state) if !is_new => group_state,
            existing_state => ExceptionGroupState {
                job: JobId::random(),
                hosts: Vec::new(),
                recent_event_ids: existing_state
                    .map(|group_state| group_state.recent_event_ids)
                    .unwrap_or_default(),
            },
        };
        let mut new_event_count = 0;
        for id in events.iter().map(ExceptionEvent::compute_event_id) {
            if !group_state.recent_event_ids.contains(&id) {
                group_state.recent_event_ids.push_back(id);
                new_event_count += 1;
            }
        }
        group_state
            .recent_event_ids
            .drain(..group_state.recent_event_ids.len().saturating_sub(MAX_RECENT_EXCEPTION_IDS));
        let incoming_alert = IncomingAlert { identity, payload, resolved_at: None };
        let alert = self
            .upsert_alert(db, principal, AlertSource::Exception, incoming_alert, new_event_count)
            .await?;
        if is_new {
            let scope = JobScope {
                recipe: APM_EXCEPTION.into(),
                app: None,
                hosts: Vec::new(),
                has_unenrolled_hosts: false,
            };
            jobs::insert_job(
                db,
                &build_snapshot_job(
                    group_state.job,
                    alert.id,
                    &events[0],
                    principal,
                    self.clock.now(),
                ),
                &scope,
                &[],
            )
            .await?;
        }
        let snapshots = claim_snapshots(db, &mut group_state, events).await?;
        exceptions::save_group_state(db, alert.id, &group_state).await?;
        Ok(Some(snapshots))
    }

    async fn store_snapshot(
        &self,
        PendingSnapshot { capture, host, artifact, bytes }: PendingSnapshot,
    ) -> Result<()> {
        let key = FileKey { job: capture.job, host: host.clone(), name: artifact.name.clone() };
        let open_body =
            |offset: u64| ready(Ok(stream::iter([Ok::<_, ()>(bytes.slice(offset as usize..))])));
        let progress =
            self.files.put_file_resuming(&key, artifact.size, artifact.sha256, open_body).await?;
        if !progress.complete {
            bail_with!(Unavailable, "cannot store the exception snapshot {key}; retry the export");
        }
        self.artifacts.commit_artifact(capture, host, artifact).await.map(drop)
    }

    /// Resolves groups with no exception for `AUTO_RESOLVE_TIMEOUT`. A later one opens a new alert.
    pub(in crate::service) async fn resolve_inactive_exceptions(&self) -> Result<()> {
        let cutoff = self.clock.now() - AUTO_RESOLVE_TIMEOUT;
        for identity in exceptions::list_idle_groups(self.store.reader_pool(), cutoff).await? {
            let mut transaction = self.store.begin_write().await?;
            let alert = alerts::find_by_identity(&mut *transaction, &identity).await?;
            let Some(alert) = alert.filter(|alert| alert.last_received_at < cutoff) else {
                continue;
            };
            let alert = AlertRow {
                identity: alert.id.to_string(),
                resolved_at: Some(self.clock.now()),
                ..alert
            };
            alerts::upsert_alert(&mut *transaction, &alert).await?;
            exceptions::clear_group_state(&mut *transaction, alert.id).await?;
            self.publish_alert_event(&mut transaction, &alert).await?;
            transaction.commit().await?;
        }
        Ok(())
    }
}

async fn claim_snapshots(
    db: &mut Connection,
    group_state: &mut ExceptionGroupState,
    events: &[ExceptionEvent],
) -> Result<Vec<PendingSnapshot>> {
    let (mut snapshots, mut claimed_names, mut visited) =
        (Vec::new(), BTreeMap::new(), BTreeSet::new());
    for event in events {
        let Some(capture) = get_or_create_capture(db, group_state, &event.host).await? else {
            continue;
        };
        let names = match claimed_names.entry(capture) {
            Entry::Occupied(names) => names.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(exceptions::list_claimed_names(&mut *db, capture).await?)
            }
        };
        // A log record often lacks the request, so it must not displace the matching span event.
        let suffix = if event.request.is_empty() { "" } else { "-request" };
        let directory = ArtifactName::sanitize_component(event.get_short_type().as_bytes());
        let name: ArtifactName =
            format!("{APM_EXCEPTION}/{directory}/{}{suffix}.json", event.compute_event_id())
                .parse()?;
        if !visited.insert((capture, name.clone())) {
            continue;
        }
        if !names.contains(&name) {
            let is_same_event =
                |other: &ArtifactName| other.as_str().contains(&event.compute_event_id());
            if names.len() >= MAX_SNAPSHOTS_PER_HOST
                || (suffix.is_empty() && names.iter().any(is_same_event))
            {
                continue;
            }
            names.push(name.clone());
        }
        let bytes = Bytes::from(
            serde_json::to_vec_pretty(event).expect("an exception event serializes to JSON"),
        );
        let artifact = Artifact {
            name,
            size: bytes.len() as u64,
            sha256: Digest::from_content(&bytes),
            truncated: false,
        };
        if artifacts::claim_name(db, capture, &event.host, &artifact).await? == ClaimResult::Granted
        {
            snapshots.push(PendingSnapshot { capture, host: event.host.clone(), artifact, bytes });
        }
    }
    Ok(snapshots)
}

async fn get_or_create_capture(
    db: &mut Connection,
    group_state: &mut ExceptionGroupState,
    host: &HostName,
) -> Result<Option<CaptureId>> {
    let index = group_state
        .hosts
        .iter()
        .position(|host_name| host_name == host)
        .unwrap_or(group_state.hosts.len());
    let capture = CaptureId { job: group_state.job, index: index as u32 };
    if index == group_state.hosts.len() && index < MAX_SNAPSHOT_HOSTS {
        let host_row = hosts::list_by_names(&mut *db, std::slice::from_ref(host)).await?.pop();
        let labels = host_row.map(|host| host.labels);
        let status = CaptureStatus {
            state: CaptureState::Succeeded,
            phase: Phase::Done,
            ..CaptureStatus::new_waiting()
        };
        exceptions::add_capture(db, capture, (host, labels), &status).await?;
        group_state.hosts.push(host.clone());
    }
    Ok((index < MAX_SNAPSHOT_HOSTS).then_some(capture))
}

fn build_alert_payload(
    first_event: &ExceptionEvent,
    principal: &Principal,
    now: Timestamp,
) -> AlertPayload {
    let (service, type_name) = (&first_event.service, first_event.get_short_type());
    let labels = [
        ("alertname", APM_EXCEPTION),
        ("service", service),
        ("exception", type_name),
        ("host", first_event.host.as_str()),
        ("severity", if first_event.is_warning { "warning" } else { "error" }),
    ];
    let annotations = [
        ("summary", format!("{type_name} in {service}")),
        ("type", first_event.type_name.clone()),
        ("thrown_at", first_event.get_throw_site()),
        ("route", first_event.request.get("http.route").cloned().unwrap_or_default()),
    ];
    let annotations = annotations.into_iter().filter(|(_, text)| !text.is_empty());
    AlertPayload {
        labels: Labels::from(labels.map(|(key, value)| (key.to_owned(), value.to_owned()))),
        annotations: annotations.map(|(key, text)| (key.to_owned(), text)).collect(),
        link: None,
        started_at: now,
        sender: principal.actor.to_string(),
        owner_id: Some(principal.owner_id.clone()),
    }
}

/// Builds the job that holds a group's snapshots. The job is stored as already ended, so the engine
/// never loads it and sends nothing to any host.
fn build_snapshot_job(
    id: JobId,
    alert: AlertId,
    first_event: &ExceptionEvent,
    principal: &Principal,
    now: Timestamp,
) -> JobRow {
    let request = JobRequest {
        recipe: APM_EXCEPTION.into(),
        reason: Some(fleetcap_protocol::text::sanitize_text(&format!(
            "{} in {}",
            first_event.get_short_type(),
            first_event.service
        ))),
        alert: Some(alert),
        ..JobRequest::default()
    };
    let spec = JobSpec { recipe: APM_EXCEPTION.into(), ..JobSpec::default() };
    let job = JobRow::new(
        id,
        now,
        &principal.actor.to_string(),
        request,
        spec,
        DurationMs::ZERO,
        CaptureCounts::default(),
    );
    JobRow {
        owner_id: principal.owner_id.clone(),
        state: JobState::Succeeded,
        ended_at: Some(job.created_at),
        ..job
    }
}
