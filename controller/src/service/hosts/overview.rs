//! The fleet overview, whose size is bounded regardless of the number of hosts.

use std::{cmp::Reverse, collections::BTreeMap};

use fleetcap_protocol::{
    api::{
        ApmState, FleetFilter, FleetHost, FleetPage, HostApm, HostFilter, HostStatusFilter,
        KnownRecipe,
    },
    model::RESTORE_APM,
};

use super::{HostService, find_most_common_digests};
use crate::{auth::Principal, error::Result, service::validation::validate_page_size};

const MAX_APM_NOT_ON_HOSTS: usize = 20;

impl HostService {
    pub async fn get_fleet_page(
        &self,
        principal: &Principal,
        filter: FleetFilter,
    ) -> Result<FleetPage> {
        let limit = validate_page_size(filter.limit)? as usize;
        let hosts = self.select_hosts(principal, filter.on.as_ref()).await?;
        let apm = self.get_host_apm_states(&hosts, false).await?;
        let count_hosts =
            |status| apm.iter().filter(|host| matches_status_filter(status, host)).count();
        let mut apm_not_on: Vec<_> = apm.iter().filter(|host| compute_urgency(host) > 0).collect();
        apm_not_on.sort_by_key(|&host| Reverse(compute_urgency(host)));

        let matching_hosts = hosts.into_iter().zip(&apm).filter(|(host, apm)| {
            filter.after.as_ref().is_none_or(|after| host.name > *after)
                && filter.only.is_none_or(|status| matches_status_filter(status, apm))
        });
        let (page_hosts, page_apm_states): (Vec<_>, Vec<&HostApm>) =
            matching_hosts.take(limit).unzip();
        let page_hosts = self
            .build_host_responses(principal, page_hosts)
            .await?
            .into_iter()
            .zip(page_apm_states);
        Ok(FleetPage {
            online: count_hosts(HostStatusFilter::Online),
            offline: count_hosts(HostStatusFilter::Offline),
            apm_on: apm.iter().filter(|host| host.state == ApmState::On).count(),
            apm_off: count_hosts(HostStatusFilter::ApmOff),
            apm_unknown: count_hosts(HostStatusFilter::ApmUnknown),
            apm_overdue: apm.iter().filter(|host| is_overdue(host)).count(),
            apm_not_on: apm_not_on.into_iter().take(MAX_APM_NOT_ON_HOSTS).cloned().collect(),
            hosts: page_hosts.map(|(host, apm)| FleetHost { host, apm: apm.clone() }).collect(),
        })
    }

    pub async fn list_known_recipes(
        &self,
        principal: &Principal,
        filter: HostFilter,
    ) -> Result<Vec<KnownRecipe>> {
        let hosts = self.select_hosts(principal, filter.on.as_ref()).await?;
        let catalogs = self.get_catalogs(&hosts.iter().collect::<Vec<_>>()).await?;
        let most_common_digests = find_most_common_digests(&catalogs);
        let mut recipes_by_name = BTreeMap::new();
        for (name, spec) in catalogs.values().flat_map(|catalog| &catalog.recipes) {
            let (selected_spec, host_count) = recipes_by_name.entry(name).or_insert((spec, 0));
            *host_count += 1;
            if spec.digest != selected_spec.digest
                && spec.digest == most_common_digests[name.as_str()]
            {
                *selected_spec = spec;
            }
        }
        recipes_by_name.retain(|&name, _| name != RESTORE_APM && principal.can_run_recipe(name));
        Ok(recipes_by_name
            .into_values()
            .map(|(spec, hosts)| KnownRecipe { spec: spec.clone(), hosts })
            .collect())
    }
}

fn matches_status_filter(status: HostStatusFilter, host: &HostApm) -> bool {
    match status {
        HostStatusFilter::Online => host.online,
        HostStatusFilter::Offline => !host.online,
        HostStatusFilter::ApmOff => host.state == ApmState::Off,
        HostStatusFilter::ApmUnknown => host.state == ApmState::Unknown,
    }
}

fn is_overdue(host: &HostApm) -> bool {
    host.obligations.iter().any(|obligation| obligation.overdue)
}

fn compute_urgency(host: &HostApm) -> u8 {
    match host.state {
        _ if is_overdue(host) => 4,
        ApmState::Unknown if !host.obligations.is_empty() => 3,
        ApmState::Off => 2,
        ApmState::Unknown => 1,
        ApmState::On | ApmState::NotConfigured => 0,
    }
}
