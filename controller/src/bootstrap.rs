//! Writes the files with which users and workers first connect to the controller.

use std::{fs, path::Path};

use anyhow::{Context as _, Result};
use fleetcap_common::setup::{Context, JoinToken, parse_toml, read_text, write_private_file};
use fleetcap_protocol::api::Role;

use crate::{
    data_dir::{ADMIN_FILE, JOIN_FILE, METRICS_FILE},
    model::{JoinPolicy, Permissions},
    service::TokenService,
};

/// Updates the bootstrap files with the controller's addresses, and preserves their secrets.
/// `admin.toml` is written last, so its existence implies that the other files exist.
pub async fn write_bootstrap_files(
    tokens: &TokenService,
    directory: &Path,
    metrics_url: Option<String>,
) -> Result<Context> {
    match metrics_url {
        Some(url) => write_text_file(&directory.join(METRICS_FILE), &format!("{url}\n"))?,
        None => _ = fs::remove_file(directory.join(METRICS_FILE)),
    }

    let file = directory.join(JOIN_FILE);
    let existing = read_text(&file).and_then(|text| text.parse::<JoinToken>()).ok();
    let existing = existing.map(|token| token.secret);
    let (secret, invalid_reason) =
        tokens.get_or_create_bootstrap_secret(existing, "first", JoinPolicy::default()).await?;
    warn_if_invalid(invalid_reason, &file);
    write_text_file(&file, &format!("{}\n", tokens.build_join_token(secret).encode().expose()))?;

    let file = directory.join(ADMIN_FILE);
    let existing = read_text(&file).and_then(|text| parse_toml::<Context>(&text, &file)).ok();
    let admin_permissions = Permissions::new_unscoped(Role::Admin);
    let (secret, invalid_reason) = tokens
        .get_or_create_bootstrap_secret(
            existing.and_then(|context| context.token),
            "admin",
            admin_permissions,
        )
        .await?;
    warn_if_invalid(invalid_reason, &file);
    let endpoint = tokens.endpoint().clone();
    let context = Context { url: endpoint.url, token: Some(secret), ca: endpoint.ca };
    write_text_file(&file, &toml::to_string(&context)?)?;
    Ok(context)
}

fn warn_if_invalid(invalid_reason: Option<String>, file: &Path) {
    if let Some(reason) = invalid_reason {
        let file = file.display();
        tracing::warn!("the token in {file} {reason}; to replace it, delete the file and restart");
    }
}

fn write_text_file(file: &Path, text: &str) -> Result<()> {
    write_private_file(file, text.as_bytes())
        .with_context(|| format!("cannot write {}", file.display()))
}
