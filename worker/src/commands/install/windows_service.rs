//! The worker as a Windows service.
//!
//! Invariant: runners survive a stop or restart of the service. A system shutdown terminates them.
//! Invariant: reinstalling the service, as after an upgrade, terminates no capture.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::OnceLock,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use fleetcap_common::setup::create_private_dir;
use tokio_util::sync::CancellationToken;
use windows_service::{
    define_windows_service,
    service::{
        Service, ServiceAccess, ServiceAction, ServiceActionType, ServiceControl,
        ServiceControlAccept, ServiceErrorControl, ServiceExitCode, ServiceFailureActions,
        ServiceFailureResetPeriod, ServiceInfo, ServiceStartType, ServiceState, ServiceStatus,
        ServiceType,
    },
    service_control_handler::{self, ServiceControlHandlerResult},
    service_dispatcher,
    service_manager::{ServiceManager, ServiceManagerAccess},
};

use crate::{
    capture::{
        directory::CaptureDirectory,
        journal::{Journal, JournalEntry},
    },
    commands::serve,
    os,
    settings::Settings,
};

const SERVICE_NAME: &str = "fleetcap-worker";
/// Any undo that is still pending after this timeout stays in the journal for the next boot.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(180);

static CONFIG_PATH: OnceLock<PathBuf> = OnceLock::new();

pub fn install(config: &Path) -> Result<()> {
    // Validate the config first, or the service would crash-loop unnoticed.
    let settings = Settings::load(Some(config))?;
    let rights = ServiceManagerAccess::CONNECT | ServiceManagerAccess::CREATE_SERVICE;
    let manager = ServiceManager::local_computer(None::<&str>, rights)
        .context("cannot install a service; run this from an elevated prompt")?;
    // This is `fleetcap worker` or `fleetcap-worker`, and the program may have been renamed.
    let subcommand = env::args_os().nth(1).filter(|first| first == "worker");
    let service_arguments =
        ["service".into(), "--config".into(), std::path::absolute(config)?.into()];
    let info = ServiceInfo {
        name: SERVICE_NAME.into(),
        display_name: "fleetcap worker".into(),
        service_type: ServiceType::OWN_PROCESS,
        start_type: ServiceStartType::AutoStart,
        error_control: ServiceErrorControl::Normal,
        executable_path: env::current_exe()?,
        launch_arguments: subcommand.into_iter().chain(service_arguments).collect(),
        dependencies: Vec::new(),
        account_name: None,
        account_password: None,
    };
    let service = match manager.open_service(SERVICE_NAME, ServiceAccess::ALL_ACCESS) {
        Ok(service) => service.change_config(&info).map(|()| service)?,
        Err(_) => manager.create_service(&info, ServiceAccess::ALL_ACCESS)?,
    };
    service.set_description("Runs fleetcap's captures on this host, and always undoes them")?;
    // The last failure action repeats indefinitely, so the runners always get a supervisor again.
    let restart =
        ServiceAction { action_type: ServiceActionType::Restart, delay: Duration::from_secs(2) };
    service.update_failure_actions(ServiceFailureActions {
        reset_period: ServiceFailureResetPeriod::Never,
        reboot_msg: None,
        command: None,
        actions: Some(vec![restart]),
    })?;
    service.set_preshutdown_timeout(SHUTDOWN_TIMEOUT)?;
    stop_service(&service)?;
    service.start::<&str>(&[]).context("the service is installed, but did not start")?;
    println!(
        "started the service {SERVICE_NAME}; its log is {}",
        get_log_path(&settings.data_dir).display()
    );
    Ok(())
}

fn stop_service(service: &Service) -> Result<()> {
    let started_at = Instant::now();
    while service.query_status()?.current_state != ServiceState::Stopped {
        ensure!(
            started_at.elapsed() < SHUTDOWN_TIMEOUT,
            "the running service did not stop within {SHUTDOWN_TIMEOUT:?}"
        );
        // The stop request is rejected while the service is starting or stopping.
        let _ = service.stop();
        thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

/// Returns when the service has stopped.
pub fn run(config: &Path) -> Result<()> {
    define_windows_service!(entry, service_main);
    CONFIG_PATH.get_or_init(|| config.to_owned());
    service_dispatcher::start(SERVICE_NAME, entry)
        .context("only the Windows service manager can run this command; use `install`")
}

fn service_main(_arguments: Vec<OsString>) {
    if let Err(error) = CONFIG_PATH
        .get()
        .context("the config file path is not set")
        .and_then(|config| run_worker(config))
    {
        tracing::error!("{error:#}");
        // Windows restarts a service only if it exits without reporting `Stopped`.
        std::process::exit(1);
    }
}

fn run_worker(config: &Path) -> Result<()> {
    let data_dir = Settings::find_data_dir(Some(config))?;
    // A full disk must not prevent an undo.
    let _ = open_log(&data_dir);
    let (stop, shutdown) = (CancellationToken::new(), CancellationToken::new());
    let (stop_requested, shutting_down) = (stop.clone(), shutdown.clone());
    let handle = service_control_handler::register(SERVICE_NAME, move |control| {
        match control {
            ServiceControl::Stop => stop_requested.cancel(),
            ServiceControl::Preshutdown => shutting_down.cancel(),
            ServiceControl::Interrogate => {}
            _ => return ServiceControlHandlerResult::NotImplemented,
        }
        ServiceControlHandlerResult::NoError
    })?;
    let report_status = |current_state, controls_accepted| {
        handle.set_service_status(ServiceStatus {
            service_type: ServiceType::OWN_PROCESS,
            current_state,
            controls_accepted,
            exit_code: ServiceExitCode::NO_ERROR,
            checkpoint: 0,
            wait_hint: SHUTDOWN_TIMEOUT,
            process_id: None,
        })
    };
    // The preshutdown notification arrives while IIS and the APM agent are still running.
    report_status(
        ServiceState::Running,
        ServiceControlAccept::STOP | ServiceControlAccept::PRESHUTDOWN,
    )?;
    let terminate_on_shutdown = async {
        shutdown.cancelled().await;
        let _ = report_status(ServiceState::StopPending, ServiceControlAccept::empty());
        let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, terminate_captures(&data_dir)).await;
        stop.cancel();
        std::future::pending().await
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        tokio::select! {
            result = serve::run_worker(Some(config), stop.clone()) => result,
            never = terminate_on_shutdown => never,
        }
    });
    runtime.shutdown_background();
    result?;
    Ok(report_status(ServiceState::Stopped, ServiceControlAccept::empty())?)
}

/// Terminates every capture except one that requested this reboot. The worker keeps supervising.
async fn terminate_captures(data_dir: &Path) {
    loop {
        let directories = CaptureDirectory::list(data_dir).unwrap_or_default();
        let entries = directories
            .iter()
            .filter_map(|(_, directory)| Some(Journal::read_unlocked(directory).ok()??.last_entry));
        let open_captures: Vec<JournalEntry> = entries
            .filter(|entry| entry.runner_state.holds_resources() && !entry.is_rebooting())
            .collect();
        if open_captures.is_empty() {
            return;
        }
        open_captures.iter().for_each(JournalEntry::terminate_runner);
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

fn get_log_path(data_dir: &Path) -> PathBuf {
    data_dir.join("worker.log")
}

fn open_log(data_dir: &Path) -> std::io::Result<()> {
    const MAX_LOG_BYTES: u64 = 8 << 20;
    let log_path = get_log_path(data_dir);
    create_private_dir(data_dir)?;
    if log_path.metadata().is_ok_and(|metadata| metadata.len() > MAX_LOG_BYTES) {
        fs::rename(&log_path, log_path.with_extension("log.old"))?;
    }
    os::redirect_stderr(File::options().append(true).create(true).open(log_path)?)
}
