//! Search queries for jobs, and for the captures of a large job.

use fleetcap_protocol::{
    api::{CaptureFilter, CaptureStatusFilter, JobFilter},
    model::JobId,
    text::sanitize_text,
};
use sqlx::{AssertSqlSafe, any::AnyRow, query};

use super::{
    Db, Result, RowExt, fetch_readable_rows,
    jobs::{CaptureRow, JobRow, JobScope, PageCursor},
    to_json,
};
use crate::model::Permissions;

/// Builds the text that a job search matches, in addition to the names of the job's hosts.
pub(super) fn build_search_text(job: &JobRow) -> String {
    let request = &job.request;
    let required_fields = [job.id.to_string(), job.spec.recipe.clone(), job.created_by.clone()];
    let selector = request.on.as_ref().map(ToString::to_string);
    let app = request.app.as_ref().map(ToString::to_string);
    let optional_fields =
        [selector, app, request.reference.clone(), request.reason.clone()].into_iter().flatten();
    sanitize_text(
        &required_fields
            .into_iter()
            .chain(optional_fields)
            .collect::<Vec<_>>()
            .join(" ")
            .to_lowercase(),
    )
}

/// Lists matching jobs that are older than the cursor `before`, newest first. With `permissions`,
/// it also returns each job's scope, and filters out most of the jobs that the token cannot access.
/// The caller must authorize the remaining jobs.
pub async fn search_jobs(
    db: impl Db<'_>,
    filter: &JobFilter,
    permissions: Option<&Permissions>,
    before: Option<PageCursor>,
    limit: u32,
) -> Result<Vec<(PageCursor, Option<JobScope>)>> {
    let mut builder =
        WhereClauseBuilder { values: Vec::new(), first_placeholder_index: 4, sql: String::new() };
    for term in filter.search.iter().flat_map(|text| text.split_whitespace()) {
        let pattern = format!("%{}%", escape_like_pattern(&term.to_lowercase()));
        let in_search_text = builder.build_like_condition("words", pattern.clone());
        // The scope's JSON also contains keys and labels, so it serves only as a fast prefilter.
        let in_scope = builder.build_like_condition("scope", pattern.clone());
        let has_host = build_capture_condition(&builder.build_like_condition("host", pattern));
        builder.require_one_of(vec![in_search_text, format!("({in_scope} AND {has_host})")]);
    }
    if let Some(host) = &filter.host {
        let is_host = format!("host = {}", builder.bind_value(host.to_string()));
        builder.require_one_of(vec![build_capture_condition(&is_host)]);
    }
    permissions.into_iter().for_each(|permissions| builder.restrict_to_permissions(permissions));
    let reads_scopes = permissions.is_some() || !builder.sql.is_empty();
    let state = filter.state.map(|state| state.as_str().to_owned());
    let reference = filter.reference.as_deref().map(|text| sanitize_text(text.trim()));
    for (column, value) in [("state", state), ("reference", reference)] {
        let condition = value.map(|value| format!("{column} = {}", builder.bind_value(value)));
        builder.require_one_of(condition.into_iter().collect());
    }
    let active = if filter.active { "AND ended_at IS NULL" } else { "" };
    let with_files = if filter.with_files { "AND bytes > 0" } else { "" };
    // SQLite scans the first table of a CROSS JOIN, and `scopes` is the faster one to scan.
    let (tables, time, id) = match reads_scopes {
        false => ("jobs WHERE TRUE", "created_at", "id"),
        true if filter.active || filter.reference.is_some() => {
            ("jobs CROSS JOIN scopes WHERE job = id", "created_at", "id")
        }
        true => ("scopes CROSS JOIN jobs WHERE id = job", "began_at", "job"),
    };
    let scope = if permissions.is_some() { "scope" } else { "'null'" };
    let mut select = query(AssertSqlSafe(format!(
        "SELECT created_at, id, {scope} AS scope FROM {tables}
         AND ({time}, {id}) < ($1, $2) {} {active} {with_files}
         ORDER BY {time} DESC, {id} DESC LIMIT $3",
        builder.sql
    )))
    .bind(before.map_or(i64::MAX, |(time, _)| time.0))
    .bind(before.map(|(_, id)| id.to_string()).unwrap_or_default())
    .bind(i64::from(limit));
    for value in builder.values {
        select = select.bind(value);
    }
    let decode_row = |row: AnyRow| {
        Ok(((row.get_time("created_at")?, row.get_parsed("id")?), row.get_json("scope")?))
    };
    fetch_readable_rows(db, select, "id", decode_row).await
}

/// Returns SQL that is true if a capture of the current row of `scopes` satisfies `condition`.
fn build_capture_condition(condition: &str) -> String {
    format!("EXISTS (SELECT 1 FROM captures WHERE captures.job = scopes.job AND {condition})")
}

/// Lists up to `limit` captures of `job` that match `filter`, sorted by index.
pub async fn search_captures(
    db: impl Db<'_>,
    job: JobId,
    filter: &CaptureFilter,
    limit: u32,
) -> Result<Vec<CaptureRow>> {
    // Quotes inside JSON strings are escaped, so a string value cannot match these patterns.
    let status_condition = match filter.only {
        None => "TRUE",
        Some(CaptureStatusFilter::Running) => r#"status LIKE '%"state":"running"%'"#,
        Some(CaptureStatusFilter::Failed) => r#"status LIKE '%"state":"failed"%'"#,
        Some(CaptureStatusFilter::ApmNotRestored) => {
            r#"(status LIKE '%"apm":"off"%' OR status LIKE '%"apm":"unknown"%')"#
        }
    };
    let host =
        escape_like_pattern(&filter.host.as_deref().unwrap_or_default().trim().to_lowercase());
    Ok(query(AssertSqlSafe(format!(
        "SELECT number, host, app, status FROM captures
         WHERE job = $1 AND number > $2 AND host LIKE $3 ESCAPE '!' AND {status_condition}
         ORDER BY number LIMIT $4"
    )))
    .bind(job.to_string())
    .bind(filter.after.map_or(-1, i64::from))
    .bind(format!("%{host}%"))
    .bind(i64::from(limit))
    .try_map(CaptureRow::from_row)
    .fetch_all(db)
    .await?)
}

/// Builds the conditions of a `WHERE` clause, and collects their bind values.
struct WhereClauseBuilder {
    sql: String,
    values: Vec<String>,
    /// The number of the first value's placeholder.
    first_placeholder_index: usize,
}

impl WhereClauseBuilder {
    fn bind_value(&mut self, value: String) -> String {
        self.values.push(value);
        format!("${}", self.first_placeholder_index + self.values.len() - 1)
    }

    fn build_like_condition(&mut self, column: &str, pattern: String) -> String {
        format!("{column} LIKE {} ESCAPE '!'", self.bind_value(pattern))
    }

    /// Adds the disjunction of `conditions`. An empty list adds nothing.
    fn require_one_of(&mut self, conditions: Vec<String>) {
        if !conditions.is_empty() {
            self.sql += &format!(" AND ({})", conditions.join(" OR "));
        }
    }

    /// Adds the patterns that a scope's JSON must match for `permissions` to allow access.
    fn restrict_to_permissions(&mut self, permissions: &Permissions) {
        /// Databases limit the terms of a query. Omitting terms only makes the prefilter weaker.
        const MAX_TERMS: usize = 20;
        let format_recipe_pattern =
            |name: &String| format!("{{\"recipe\":{}%", escape_like_pattern(&to_json(name)));
        let mut required: Vec<Vec<String>> =
            vec![permissions.recipes.iter().map(format_recipe_pattern).collect()];
        for (key, globs) in permissions
            .on
            .iter()
            .flat_map(|selector| selector.list_required_labels())
            .take(MAX_TERMS)
        {
            let key = if key == "name" {
                String::new()
            } else {
                format!("\"{}\":", escape_like_pattern(key))
            };
            let pattern =
                |glob: String| escape_like_pattern(&glob).replace('*', "%").replace('?', "_");
            required.push(
                globs.into_iter().map(|glob| format!("%{key}\"{}\"%", pattern(glob))).collect(),
            );
        }
        for patterns in required.into_iter().filter(|patterns| patterns.len() <= MAX_TERMS) {
            let conditions = patterns
                .into_iter()
                .map(|pattern| self.build_like_condition("scope", pattern))
                .collect();
            self.require_one_of(conditions);
        }
    }
}

/// Escapes `text` so that it matches literally in a `LIKE` pattern with `ESCAPE '!'`.
fn escape_like_pattern(text: &str) -> String {
    sanitize_text(text).replace('!', "!!").replace('%', "!%").replace('_', "!_")
}
