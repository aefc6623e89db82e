//! Two hosts with the app `catalog`, which has a CPU hot spot in `scan_catalog` only on `web-2`.
//!
//! The apps use a fixed CPU time, so the number of samples does not depend on the machine's load.

use fleetcap_test_support::*;

use crate::get_source_path;

pub struct HotSpot<'a> {
    fleet: &'a Fleet,
    apps: [Service; 2],
    _hosts: [Host<'a>; 2],
}

impl<'a> HotSpot<'a> {
    /// `None` means that the test was skipped.
    pub fn start(fleet: &'a Fleet) -> Option<Self> {
        let probe = fleet.build_program_cli(find_program("perf")?, "stat -e cpu-clock true");
        (probe.run().code == 0).then_some(()).or_else(|| skip_test("permission to use perf"))?;
        let compiler = fleet.build_program_cli(find_program("gcc")?, "-O1 -o catalog");
        compiler.arg(get_source_path("apps/catalog/catalog.c")).assert_success();
        let apps = ["0", "1200"].map(|scan_milliseconds| {
            let mut command = fleet.build_command(fleet.path("catalog"));
            command.arg(scan_milliseconds);
            fleet.start_service(&format!("catalog-{scan_milliseconds}"), command)
        });
        let hosts = [("web-1", &apps[0]), ("web-2", &apps[1])].map(|(name, app)| {
            let config = format!("labels.role = 'web'\napps = ['{}']", app.pid());
            fleet.build_host(name).with_config(&config).start()
        });
        Some(Self { fleet, apps, _hosts: hosts })
    }

    /// Runs the apps' workload while `job` records, and then stops `job`.
    pub fn run_workload(&self, job: &str) {
        self.fleet.build_cli(&format!("wait {job} --until recording")).assert_success();
        write_file(self.fleet.path("start"), "");
        for app in &self.apps {
            app.wait_until("the workload has finished", || app.log().contains("done"));
        }
        self.fleet.build_cli(&format!("stop {job}")).assert_success();
    }
}
