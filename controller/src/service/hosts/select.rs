//! Resolves selectors and host lists to the hosts in the scope of the caller's token.

use std::{
    collections::{BTreeSet, HashMap},
    net::{IpAddr, SocketAddr},
};

use fleetcap_protocol::{
    api::{ErrorCode, HostFilter},
    model::{HostName, Selector},
    text::{find_closest_match, format_count, format_suggestion, sanitize_text, truncate_text},
};

use super::HostService;
use crate::{
    auth::Principal,
    error::{Error, ErrorKind, Result, bail_with},
    service::text::format_truncated_list,
    store::{
        Store,
        hosts::{self, HostRow},
    },
};

/// Unmatched host list entries beyond this count are summarized in one warning.
const MAX_WARNINGS: usize = 100;

impl HostService {
    /// Returns one page of the hosts that `filter` selects.
    pub(in crate::service) async fn select_host_page(
        &self,
        principal: &Principal,
        filter: &HostFilter,
    ) -> Result<Vec<HostRow>> {
        let HostFilter { on, after, limit, .. } = filter;
        if *limit == Some(0) {
            bail_with!(Invalid, "`limit` must be 1 or more; omit it to list every host");
        }
        let mut hosts = self.select_hosts(principal, on.as_ref()).await?;
        hosts.retain(|host| after.as_ref().is_none_or(|after| host.name > *after));
        hosts.truncate(limit.map_or(usize::MAX, |limit| limit as usize));
        Ok(hosts)
    }

    /// Returns the matching hosts. No match is an error, unless `selector` is `all` or `None`.
    pub(in crate::service) async fn select_hosts(
        &self,
        principal: &Principal,
        selector: Option<&Selector>,
    ) -> Result<Vec<HostRow>> {
        self.audit_log.require_viewer(principal).await?;
        if let Some(selector) = selector
            && let Some(names) = extract_exact_names(selector)
            && let Ok(hosts) = filter_matching_hosts(
                principal,
                selector,
                hosts::list_by_names(self.store.reader_pool(), &names).await?,
            )
        {
            return Ok(hosts);
        }
        let fleet = hosts::list_hosts(self.store.reader_pool()).await?;
        match selector.filter(|selector| selector.keys().next().is_some()) {
            Some(selector) => filter_matching_hosts(principal, selector, fleet),
            None => Ok(filter_accessible_hosts(principal, fleet)),
        }
    }
}

/// Returns the only hosts that `selector` can match, if it requires literal names.
fn extract_exact_names(selector: &Selector) -> Option<Vec<HostName>> {
    let (_, globs) = selector.list_required_labels().find(|&(key, _)| key == "name")?;
    globs.iter().map(|name| name.parse().ok()).collect()
}

/// Makes each bare word that names a host in `fleet`, and no label, select that host.
pub fn resolve_host_names(selector: &Selector, fleet: &[HostRow]) -> Selector {
    selector.resolve_among(fleet.iter().map(|host| (&host.name, &host.labels)))
}

/// Resolves a selector that will be stored, so that a later label or host cannot widen it.
pub async fn resolve_stored_selector(store: &Store, selector: &Selector) -> Result<Selector> {
    let fleet = hosts::list_hosts(store.reader_pool()).await?;
    Ok(resolve_host_names(selector, &fleet)
        .exclude_future_hosts(|word| is_unknown_label(word, &fleet)))
}

fn is_unknown_label(key: &str, hosts: &[HostRow]) -> bool {
    key != "name" && hosts.iter().all(|host| !host.labels.contains_key(key))
}

pub fn filter_accessible_hosts(principal: &Principal, mut fleet: Vec<HostRow>) -> Vec<HostRow> {
    fleet.retain(|host| principal.can_access_host(&host.name, &host.labels));
    fleet
}

/// Returns at least one host, or an error that explains why none matches.
pub fn filter_matching_hosts(
    principal: &Principal,
    selector: &Selector,
    fleet: Vec<HostRow>,
) -> Result<Vec<HostRow>> {
    let selector_text = truncate_text(&selector.to_string(), 200);
    let selector = &resolve_host_names(selector, &fleet);
    let is_match = |host: &HostRow| selector.matches_host(&host.name, &host.labels);
    let matches_any = fleet.iter().any(is_match);
    let mut hosts = filter_accessible_hosts(principal, fleet);
    if hosts.iter().any(is_match) {
        reject_misspelled_labels(selector, &hosts)?;
        hosts.retain(is_match);
        return Ok(hosts);
    }
    if matches_any {
        return Err(out_of_scope_error(principal, &selector_text));
    }
    if hosts.is_empty() && principal.permissions.on.is_none() {
        bail_with!(
            Invalid,
            code = NoMatchingHost,
            "no host matches `{selector_text}`, since none is enrolled; start a worker with a \
             join token"
        );
    }
    let keys: BTreeSet<&str> = selector.keys().collect();
    let hints: Vec<String> =
        keys.into_iter().take(5).map(|key| describe_label_usage(key, &hosts)).collect();
    bail_with!(
        Invalid,
        code = NoMatchingHost,
        "no host matches `{selector_text}`: {}. `fleetcap hosts` lists them",
        hints.join("; ")
    )
}

pub fn out_of_scope_error(principal: &Principal, selector_text: &str) -> Error {
    let restrictions = principal.describe_restrictions();
    let message =
        format!("`{selector_text}` matches only hosts that are out of scope: {restrictions}");
    Error::new(ErrorKind::Forbidden, message).with_code(ErrorCode::OutOfScope)
}

/// Rejects likely typos: every host matches `zome!=a`, which would silently widen a job.
fn reject_misspelled_labels(selector: &Selector, hosts: &[HostRow]) -> Result<()> {
    for word in selector.list_negated_words().filter(|word| is_unknown_label(word, hosts)) {
        if let Some(name) = find_closest_match(word, hosts.iter().map(|host| host.name.as_str())) {
            bail_with!(
                Invalid,
                "no host or label is named `{word}`, so `!{word}` excludes no host; did you mean \
                 `!{name}`? If not, remove it"
            );
        }
    }
    for key in selector.keys().filter(|key| is_unknown_label(key, hosts)) {
        let known_keys: BTreeSet<_> = hosts.iter().flat_map(|host| host.labels.keys()).collect();
        if let Some(suggestion) =
            find_closest_match(key, known_keys.into_iter().map(String::as_str).chain(["name"]))
        {
            bail_with!(
                Invalid,
                "no host has a label `{key}`, so it excludes no host; did you mean \
                 `{suggestion}`? If not, remove it"
            );
        }
    }
    Ok(())
}

fn describe_label_usage(key: &str, hosts: &[HostRow]) -> String {
    if key == "name" {
        return format!(
            "the names are {}",
            format_truncated_list(hosts.iter().map(|host| &host.name))
        );
    }
    let values: BTreeSet<_> = hosts.iter().filter_map(|host| host.labels.get(key)).collect();
    if values.is_empty() {
        let keys: BTreeSet<_> = hosts.iter().flat_map(|host| host.labels.keys()).collect();
        let hint = match find_closest_match(key, hosts.iter().map(|host| host.name.as_str())) {
            Some(name) => format!("did you mean the host `{name}`?"),
            None => format_suggestion(key, keys.into_iter().map(String::as_str).chain(["name"])),
        };
        return format!("none has a label `{key}` ({hint})");
    }
    format!("the values of `{key}` are {}", format_truncated_list(values))
}

/// The hosts that `entries` name, and warnings about the entries that name none.
pub fn resolve_host_list(
    entries: &[String],
    mut hosts: Vec<HostRow>,
) -> (Vec<HostRow>, Vec<String>) {
    let lookup = HostLookup::from_hosts(&hosts);
    let (mut selected_names, mut warned_addresses, mut warnings) =
        (BTreeSet::new(), BTreeSet::new(), Vec::new());
    for entry in entries.iter().map(|entry| entry.trim()).filter(|entry| !entry.is_empty()) {
        let address = normalize_address(entry);
        let host_indexes = lookup.find_indexes(&address);
        let display_entry = sanitize_text(&truncate_text(entry, 300));
        match host_indexes.first() {
            Some(&index) if host_indexes.len() == 1 => {
                _ = selected_names.insert(hosts[index].name.clone())
            }
            _ if !warned_addresses.insert(address) => {}
            Some(_) => warnings.push(format!(
                "`{display_entry}` could be any of {}, so it was skipped; use the host's name",
                format_truncated_list(host_indexes.iter().map(|&index| &hosts[index].name))
            )),
            None => warnings.push(format!("`{display_entry}` matches no host")),
        }
    }
    if warnings.len() > MAX_WARNINGS {
        let omitted_count = warnings.split_off(MAX_WARNINGS).len();
        warnings.push(format!("and the same for {}", format_count(omitted_count, "more name")));
    }
    hosts.retain(|host| selected_names.contains(&host.name));
    (hosts, warnings)
}

/// Finds hosts by name or address. A name takes precedence over another host's reported address.
#[derive(Default)]
struct HostLookup {
    names: HostIndex,
    addresses: HostIndex,
    /// Indexed by the first label of each fully qualified domain name.
    short_names: HostIndex,
}

type HostIndex = HashMap<String, BTreeSet<usize>>;

impl HostLookup {
    fn from_hosts(hosts: &[HostRow]) -> Self {
        let mut lookup = Self::default();
        for (index, host) in hosts.iter().enumerate() {
            let insert_key = |host_index: &mut HostIndex, key: &str| {
                host_index.entry(key.into()).or_default().insert(index)
            };
            insert_key(&mut lookup.names, host.name.as_str());
            let addresses = host.info.iter().flat_map(|host_info| &host_info.addresses);
            for address in
                addresses.map(|address| normalize_address(address)).chain([host.name.to_string()])
            {
                insert_key(&mut lookup.addresses, &address);
                get_short_name(&address)
                    .map(|short_name| insert_key(&mut lookup.short_names, short_name));
            }
        }
        lookup
    }

    /// `web-1` and `web-1.example.com` match each other, but names in different domains do not.
    fn find_indexes(&self, address: &str) -> BTreeSet<usize> {
        let find_without_domain = || {
            let short_name = get_short_name(address)?;
            let in_another_domain = self.short_names.get(short_name).cloned().unwrap_or_default();
            Some(self.names.get(short_name)? - &in_another_domain)
        };
        let indexes = [&self.names, &self.addresses, &self.short_names];
        let host_indexes = indexes.into_iter().find_map(|index| index.get(address));
        host_indexes.cloned().or_else(find_without_domain).unwrap_or_default()
    }
}

fn get_short_name(address: &str) -> Option<&str> {
    address
        .split_once('.')
        .map(|(short_name, _)| short_name)
        .filter(|_| address.parse::<IpAddr>().is_err())
}

/// Strips the scheme, port and path of a Prometheus target, and canonicalizes the rest.
fn normalize_address(entry: &str) -> String {
    let entry = entry.trim_matches(['"', '\'']);
    let authority = entry.split_once("://").map_or(entry, |(_, rest)| rest);
    let authority = authority.split('/').next().unwrap_or_default();
    let ip = authority.parse::<SocketAddr>().map(|socket| socket.ip());
    match ip.or_else(|_| authority.trim_matches(['[', ']']).parse()) {
        Ok(ip) => ip.to_canonical().to_string(),
        Err(_) => {
            let name = authority.split(':').next().unwrap_or_default();
            name.trim_end_matches('.').to_lowercase()
        }
    }
}
