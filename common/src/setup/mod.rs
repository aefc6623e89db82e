//! Startup code shared by every fleetcap process.

mod credentials;
mod files;
mod metrics;
mod process;
mod settings;
mod tls;

pub use self::metrics::Metrics;
pub use credentials::{Context, JoinToken};
pub use files::{
    create_private_dir, ignore_not_found, parse_toml, read_text, sync_dir, write_private_file,
};
pub use process::{init_logging, is_json_logging, shutdown_on_signal};
pub use settings::{LoadedSettings, get_field_names, load_settings};
pub use tls::{
    build_bulk_upload_client, build_https_client, build_unverified_client, install_crypto_provider,
};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
