//! Formats lists for error messages and audit details.

use std::fmt::Display;

pub fn format_truncated_list(items: impl IntoIterator<Item = impl Display>) -> String {
    const MAX_ITEMS: usize = 12;
    fleetcap_protocol::text::format_list(items, MAX_ITEMS)
}
