//! `fleetcap version`: prints the versions of the CLI and of the controller.

use fleetcap_common::setup::VERSION;

use super::GlobalOptions;
use crate::{context, exit::Exit, output};

pub async fn print_versions(options: &GlobalOptions) -> Exit {
    let request = async { options.create_client()?.get_version().await };
    let controller_version = match context::find_context_file(options.context.as_deref()) {
        Ok(_) => (request.await.map(|response| response.version))
            .inspect_err(|error| {
                output::print_warning(format!("cannot get the controller's version: {error:#}"));
            })
            .ok(),
        Err(_) => None,
    };
    let result = serde_json::json!({ "client": VERSION, "controller": controller_version });
    options.print_result(&result, |_| {
        output::print_stdout(format!("fleetcap {VERSION}"));
        controller_version.inspect(|version| output::print_stdout(format!("controller {version}")));
    });
    Exit::Success
}
