//! `gpukit test`.

use std::process::ExitCode;
use std::time::Duration;

use gpukit_health::{HealthConfig, parse_period};
use gpukit_model::Result;
use gpukit_selftest::{DEFAULT_TIMEOUT, Options, Report, Status};
use serde_json::json;

use crate::mig::driver_settings;
use crate::output::{self, table};

#[derive(clap::Args)]
pub(super) struct Args {
    /// An index, a UUID or a PCI address [default: all]
    #[arg(value_name = "DEVICE", value_delimiter = ',')]
    devices: Vec<String>,
    /// Also keep the GPUs under full load for this long, such as 10m
    #[arg(long, value_name = "DURATION", value_parser = parse_period)]
    burn: Option<Duration>,
    /// How long a step may take before the GPU counts as hung [default: 60s]
    #[arg(long, value_name = "DURATION", value_parser = parse_period)]
    timeout: Option<Duration>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub(super) fn run(self) -> Result<ExitCode> {
        let options = Options {
            devices: self.devices,
            burn: self.burn,
            timeout: self.timeout.unwrap_or(DEFAULT_TIMEOUT),
            is_of_boot: false,
            progress: output::progress,
        };
        let report = gpukit_selftest::run(&HealthConfig::new(driver_settings()?), &options)?;
        match self.json {
            true => output::print(format_args!("{:#}\n", json!(report))),
            false => output::print(as_text(&report)),
        }?;
        Ok(u8::from(report.has_failure()).into())
    }
}

fn as_text(report: &Report) -> String {
    let rows = report.gpus.iter().flat_map(|gpu| {
        let name = gpu.index.as_ref().unwrap_or(&gpu.uuid);
        (gpu.checks.iter())
            .map(move |it| [name, it.name, it.status.as_str(), &it.detail].map(str::to_owned))
    });
    let [passed, failed, skipped] = [Status::Pass, Status::Fail, Status::Skipped].map(|status| {
        report
            .gpus
            .iter()
            .filter(|gpu| gpu.status == status)
            .count()
    });
    let remedy = if failed > 0 {
        " `gpukit health` shows what has become of them, and what to do."
    } else {
        ""
    };
    format!(
        "{}\n{passed} passed, {failed} failed, {skipped} skipped.{remedy}\n",
        table(["GPU", "CHECK", "STATUS", "DETAIL"], rows)
    )
}
