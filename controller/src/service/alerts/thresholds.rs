//! Converts the threshold violations that a host reports into alerts.
//!
//! Invariant: a host can raise only two alert names, and does not control the `host` label. A
//! trigger that the alert fires can access only that host.

use std::{collections::BTreeSet, time::Instant};

use fleetcap_protocol::{
    api::{
        APP_EXITED, AlertReceipt, AlertSource, MAX_VIOLATIONS_PER_HOST, OVER_THRESHOLD, Role,
        ThresholdViolation,
    },
    model::{Digest, HostName},
    text::{sanitize_text, truncate_text},
};

use super::{AlertService, new_send_operation};
use crate::{
    auth::{AuthenticatedHost, Principal},
    error::{Result, bail_with},
    model::{Actor, AlertPayload, IncomingAlert, Permissions},
    store::{
        alerts::{self, AlertRow},
        hosts, to_json,
    },
};

impl AlertService {
    /// `violations` is the host's complete list, so its other threshold alerts are resolved.
    pub async fn ingest_violations(
        &self,
        host: &AuthenticatedHost,
        violations: Vec<ThresholdViolation>,
    ) -> Result<AlertReceipt> {
        self.replace_violations(host.name(), violations).await
    }

    async fn replace_violations(
        &self,
        name: &HostName,
        violations: Vec<ThresholdViolation>,
    ) -> Result<AlertReceipt> {
        if violations.len() > MAX_VIOLATIONS_PER_HOST {
            bail_with!(
                Invalid,
                "a host can report at most {MAX_VIOLATIONS_PER_HOST} threshold violations"
            );
        }
        let source = AlertSource::Threshold;
        if self.threshold_rate_limit.try_acquire(name.as_str(), Instant::now()).is_none() {
            bail_with!(Busy, "a host may update its threshold violations once in 10 s; try again");
        }
        let selector = Some(format!("name={name}").parse()?);
        let permissions = Permissions { on: selector, ..Permissions::new_unscoped(Role::Sender) };
        let principal = Principal::new_internal(Actor::Host(name.to_string()), permissions);
        let (prefix, mut receipt) = (format!("{name}/"), AlertReceipt::default());

        // Every worker sends a list when it starts, and most have nothing to resolve.
        if violations.is_empty()
            && alerts::list_firing_alerts(self.store.reader_pool(), source, &prefix)
                .await?
                .is_empty()
        {
            return Ok(receipt);
        }
        let principal = &principal;
        new_send_operation(principal)
            .run(&self.store, &self.audit_log, |operation| async move {
                let mut transaction = operation.begin_write().await?;
                let db = &mut *transaction;
                let mut resolved_alerts =
                    alerts::list_firing_alerts(&mut *db, source, &prefix).await?;
                for violation in violations {
                    let incoming_alert = build_violation_alert(name, principal, violation);
                    resolved_alerts.retain(|alert| alert.identity != incoming_alert.identity);
                    receipt.alerts.push(
                        self.upsert_alert(db, principal, source, incoming_alert, 1).await?.id,
                    );
                }
                for alert in resolved_alerts {
                    let (identity, payload) = (alert.identity, alert.payload);
                    let incoming_alert =
                        IncomingAlert { identity, payload, resolved_at: Some(self.clock.now()) };
                    self.upsert_alert(db, principal, source, incoming_alert, 0).await?;
                }
                operation.commit_unaudited(transaction).await?;
                Ok(receipt)
            })
            .await
    }

    /// Resolves the threshold alerts of removed hosts, which can no longer report their end.
    pub(in crate::service) async fn resolve_violations_of_removed_hosts(&self) -> Result<()> {
        let firing_alerts =
            alerts::list_firing_alerts(self.store.reader_pool(), AlertSource::Threshold, "")
                .await?;
        let parse_host = |alert: &AlertRow| alert.identity.split_once('/')?.0.parse().ok();
        for name in firing_alerts.iter().filter_map(parse_host).collect::<BTreeSet<HostName>>() {
            if hosts::list_by_names(self.store.reader_pool(), std::slice::from_ref(&name))
                .await?
                .is_empty()
            {
                self.replace_violations(&name, Vec::new()).await?;
            }
        }
        Ok(())
    }
}

fn build_violation_alert(
    host: &HostName,
    principal: &Principal,
    violation: ThresholdViolation,
) -> IncomingAlert {
    let ThresholdViolation { threshold, app, pid, since, summary, exit_cause } = violation;
    let digest = Digest::from_content(to_json(&(&threshold, pid, since)).as_bytes());
    let labels = [
        ("alertname", exit_cause.map_or(OVER_THRESHOLD, |_| APP_EXITED).to_owned()),
        ("host", host.to_string()),
        ("threshold", threshold),
        ("app", app),
        ("pid", pid.to_string()),
    ];
    let cause_label = exit_cause.map(|cause| ("cause", cause.to_string()));
    let sanitize_entry =
        |(key, text): (&str, String)| (key.into(), sanitize_text(&truncate_text(&text, 500)));
    let payload = AlertPayload {
        labels: labels.into_iter().chain(cause_label).map(sanitize_entry).collect(),
        annotations: [("summary", summary)].map(sanitize_entry).into(),
        link: None,
        started_at: since,
        sender: principal.actor.to_string(),
        owner_id: None,
    };
    IncomingAlert { identity: format!("{host}/{digest}"), payload, resolved_at: None }
}
