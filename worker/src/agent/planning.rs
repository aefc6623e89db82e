//! Resolves a capture's plan on this host. It scans processes and walks directories, so it must not
//! run on the runtime thread, which also detects frozen runners.

use fleetcap_protocol::{
    api::SAVE_RING_RECIPE,
    invalid,
    model::{App, ByteSize, CaptureId, ValidationError},
    wire::DesiredState,
};

use crate::{
    capture::{
        directory::{CaptureDirectory, compute_directory_size, get_undelivered_directory},
        plan::Plan,
    },
    host::{apps, disk},
    recipe::{self, PlanRequest},
    settings::Settings,
};

pub struct DiskReservation {
    pub capture: CaptureId,
    /// `None` once the capture is settled.
    pub reserved_size: Option<ByteSize>,
}

/// `reservations` has an item for each other capture on the host.
pub fn plan_capture(
    settings: &Settings,
    desired: DesiredState,
    reservations: &[DiskReservation],
) -> Result<Plan, ValidationError> {
    let DesiredState { capture, mut start, may_pause_app, admission_deadline, .. } = desired;
    if let Some(app) = &mut start.app {
        // An IIS pool may have another process by now.
        *app = find_allowed_app(settings, app, &start.recipe)?;
    }
    let request = PlanRequest { capture, start: &start, may_pause_app, settings };
    let mut plan = recipe::find_recipe(settings, &start.recipe)?.build_plan(&request)?;
    let limits = &mut plan.limits;
    limits.admit_by = admission_deadline;
    (limits.min_free, limits.max_size) = match plan.start {
        Some(_) => {
            let usage = compute_disk_usage(settings, reservations);
            disk::reserve_space(settings, limits.reserved_size, usage)?
        }
        // Restoring APM writes no files, and a low disk must not prevent it.
        None => (ByteSize(0), ByteSize(u64::MAX)),
    };
    Ok(plan)
}

/// The allowlist applies to the app as this host sees it, not as the job describes it.
fn find_allowed_app(settings: &Settings, app: &App, recipe: &str) -> Result<App, ValidationError> {
    let (name, pid) = (&app.name, app.process.pid);
    let local_app = apps::find_live_app(app).filter(|local_app| local_app.name == *name);
    // Saving the ring buffer needs no process, and matters most after the app has crashed.
    let Some(local_app) = local_app.or_else(|| (recipe == SAVE_RING_RECIPE).then(|| app.clone()))
    else {
        invalid!("the app {name} (pid {pid}) has exited; start the job again");
    };
    if !settings.is_app_allowed(&local_app) {
        invalid!("this host does not allow tracing {name}; add it to `apps` in its worker.toml");
    }
    Ok(local_app)
}

fn compute_disk_usage(settings: &Settings, reservations: &[DiskReservation]) -> disk::DiskUsage {
    let used_bytes = compute_directory_size(&get_undelivered_directory(&settings.data_dir)).0;
    let mut usage = disk::DiskUsage { used_bytes, reserved_bytes: 0 };
    for &DiskReservation { capture, reserved_size } in reservations {
        let directory = CaptureDirectory::new(&settings.data_dir, capture);
        // A busy host retains hundreds of ended captures, whose size is negligible.
        if reserved_size.is_some() || !directory.remove_spool_if_empty() {
            let used_bytes = directory.compute_size().0;
            usage.used_bytes += used_bytes;
            usage.reserved_bytes +=
                reserved_size.map_or(0, |size| size.0.saturating_sub(used_bytes));
        }
    }
    usage
}
