//! One-time process initialization: logging and signal handling.

use std::io::IsTerminal;

use tokio_util::sync::CancellationToken;
use tracing_subscriber::{filter::Targets, fmt::format::debug_fn, prelude::*};

use fleetcap_protocol::text::sanitize_text;

/// Logs to stderr. `FLEETCAP_LOG`, such as `debug` or `fleetcap_worker=debug`, replaces `level`.
/// With `FLEETCAP_LOG_FORMAT=json`, each line is a JSON object.
pub fn init_logging(level: tracing::Level) {
    let env_filter = std::env::var("FLEETCAP_LOG").ok().and_then(|text| text.parse().ok());
    let default_filter =
        Targets::new().with_default(tracing::Level::WARN.min(level)).with_target("fleetcap", level);
    // Fields contain untrusted text from hosts, tools and requests.
    let sanitized_fields = debug_fn(|writer, field, value| {
        let text = sanitize_text(&format!("{value:?}"));
        match field.name() {
            "message" => write!(writer, "{text}"),
            name => write!(writer, "{name}={text}"),
        }
    });
    let layer = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        // Otherwise a closed stderr makes logging panic.
        .log_internal_errors(false);
    let layer = match is_json_logging() {
        true => {
            layer.json().flatten_event(true).with_current_span(false).with_span_list(false).boxed()
        }
        false => layer
            .fmt_fields(sanitized_fields.delimited(" "))
            .with_target(false)
            .with_ansi(std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
            .boxed(),
    };
    let filter = env_filter.unwrap_or(default_filter);
    let _ = tracing_subscriber::registry().with(layer).with(filter).try_init();
    if is_json_logging() {
        std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    } else if let Some(format) = get_log_format().filter(|format| format != "text") {
        tracing::warn!("FLEETCAP_LOG_FORMAT must be `text` or `json`, got `{format}`");
    }
}

/// Returns whether every line on stderr must be a JSON object, including a fatal error.
pub fn is_json_logging() -> bool {
    get_log_format().is_some_and(|format| format == "json")
}

fn get_log_format() -> Option<String> {
    let format = std::env::var("FLEETCAP_LOG_FORMAT").ok()?.trim().to_lowercase();
    (!format.is_empty()).then_some(format)
}

/// Installs the signal handlers, and returns a token that Ctrl-C or SIGTERM cancels.
pub fn shutdown_on_signal() -> std::io::Result<CancellationToken> {
    #[cfg(unix)]
    let (mut interrupt, mut terminate) = {
        use tokio::signal::unix::{SignalKind, signal};
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)
    };
    #[cfg(windows)]
    let (mut interrupt, mut terminate) =
        (tokio::signal::windows::ctrl_c()?, tokio::signal::windows::ctrl_shutdown()?);
    let token = CancellationToken::new();
    let signal_token = token.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        signal_token.cancel();
    });
    Ok(token)
}
