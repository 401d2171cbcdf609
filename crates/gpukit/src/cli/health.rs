//! `gpukit health`. Each command goes through the agent if one runs, and works without.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use gpukit_agent::api::DEFAULT_SOCKET;
use gpukit_agent::api::client::{self, Method, Request};
use gpukit_config::location::Location;
use gpukit_health::{Cleared, DEFAULT_RELEASE, Device, HealthConfig, Report, Reset, parse_period};
use gpukit_model::{Problem, Remedy, Result};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;

use crate::output::{self, table};

const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// More than a release waits.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(120);
const EVENTS_SHOWN: usize = 10;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print JSON, with all stored events
    #[arg(long, global = true)]
    json: bool,
    /// Use the agent at this socket, and fail if it does not answer [default: /run/gpukit/api.sock, if an agent runs]
    #[arg(long, short, value_name = "PATH", global = true)]
    socket_path: Option<PathBuf>,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// End a device's faults, once it has been reset or repaired
    Clear {
        /// An index, a UUID or a PCI address
        #[arg(default_value = "all")]
        device: String,
    },
    /// Reset an idle GPU with the driver's nvidia-smi, and end its faults
    Reset {
        /// An index, a UUID or a PCI address
        device: String,
    },
    /// Let go of the driver, so that it can be unloaded or a GPU reset
    Release {
        /// Resume after this long in any case
        #[arg(long = "for", value_name = "PERIOD", default_value = DEFAULT_RELEASE, value_parser = parse_period)]
        period: Duration,
    },
    /// Use the driver again after a release
    Resume,
}

impl Args {
    pub(super) fn run(&self) -> Result<ExitCode> {
        match &self.command {
            None => return self.show(),
            Some(Command::Clear { device }) => return self.clear(device),
            Some(Command::Reset { device }) => return self.reset(device),
            Some(Command::Release { period }) => {
                self.release(*period)?;
                let period = humantime::format_duration(*period);
                tracing::info!("released for {period}, or until `gpukit health resume`");
            }
            Some(Command::Resume) => self.resume()?,
        }
        Ok(ExitCode::SUCCESS)
    }

    fn release(&self, period: Duration) -> Result<()> {
        let uri = format!("/health/release?for={}ms", period.as_millis());
        match self.ask(Method::POST, &uri)? {
            Some(_) => Ok(()),
            None => gpukit_health::release(period),
        }
    }

    fn resume(&self) -> Result<()> {
        match self.ask(Method::POST, "/health/resume")? {
            Some(_) => Ok(()),
            None => gpukit_health::resume(),
        }
    }

    fn reset(&self, device: &str) -> Result<ExitCode> {
        let settings = Location::find(None).load().intact()?.driver.clone();
        let reset = Reset::prepare(&self.report()?.devices, device, settings)?;
        let done = (self.release(2 * Reset::TIMEOUT))
            .and_then(|()| reset.run())
            .and_then(|()| self.clear(&reset.pci_bus_id));
        let resumed = self.resume();
        done.and_then(|code| resumed.map(|()| code))
    }

    /// The body of the agent's reply, if there is an agent.
    fn ask(&self, method: Method, uri: &str) -> Result<Option<String>> {
        let socket = self
            .socket_path
            .as_deref()
            .unwrap_or(Path::new(DEFAULT_SOCKET));
        let timeout = if method == Method::GET {
            READ_TIMEOUT
        } else {
            CHANGE_TIMEOUT
        };
        match (Request {
            method,
            uri,
            body: "",
            timeout,
        })
        .send(socket)?
        {
            None if self.socket_path.is_some() => Err(client::no_agent(socket)),
            reply => Ok(reply.map(|reply| reply.body)),
        }
    }

    fn report(&self) -> Result<Report> {
        Ok(match self.ask(Method::GET, "/health") {
            Ok(Some(body)) => parse(&body)?,
            Err(problem) if self.socket_path.is_some() => return Err(problem),
            unanswered => {
                let config =
                    HealthConfig::new(Location::find(None).load().intact()?.driver.clone());
                let mut snapshot = gpukit_health::check(&config, config.driver.timeout);
                snapshot.warnings.extend(unanswered.err());
                Report::from(snapshot)
            }
        })
    }

    fn show(&self) -> Result<ExitCode> {
        let report = self.report()?;
        if self.json {
            output::print(format_args!("{:#}\n", serde_json::json!(report)))?;
        } else {
            output::print(as_text(&report))?;
            for warning in &report.warnings {
                tracing::warn!("{warning}");
            }
        }
        report.all_usable().map(exit_code)
    }

    fn clear(&self, device: &str) -> Result<ExitCode> {
        let uri = format!(
            "/health/clear?device={}",
            utf8_percent_encode(device, NON_ALPHANUMERIC)
        );
        let outcome: Cleared = match self.ask(Method::POST, &uri)? {
            Some(body) => parse(&body)?,
            None => {
                // A damaged config must not keep a repaired GPU out of use.
                let config = HealthConfig::new(Location::find(None).load().config.driver);
                gpukit_health::clear(&config, device)??
            }
        };
        let Cleared { cleared, remaining } = &outcome;
        if self.json {
            output::print(format_args!("{:#}\n", serde_json::json!(outcome)))?;
        } else if cleared.is_empty() && remaining.is_empty() {
            output::print("There was no fault to clear.\n")?;
        } else {
            let cleared = cleared.iter().map(|reason| format!("Cleared: {reason}\n"));
            let remaining = remaining
                .iter()
                .map(|reason| format!("Still there: {reason}\n"));
            output::print(cleared.chain(remaining).collect::<String>())?;
        }
        Ok(exit_code(remaining.is_empty()))
    }
}

fn exit_code(good: bool) -> ExitCode {
    if good {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn parse<T: DeserializeOwned>(body: &str) -> Result<T> {
    serde_json::from_str(body)
        .remedy("restart the agent, so that it is of this release")
        .map_err(|problem: Problem| problem.within("cannot read the agent's reply"))
}

fn as_text(report: &Report) -> String {
    let short = |device: &Device| {
        let name = device.index.as_ref();
        name.unwrap_or(&device.pci_bus_id).clone()
    };
    let mut sections = Vec::new();
    if !report.devices.is_empty() {
        let rows = report.devices.iter().map(|device| {
            let since = device.since.map(|time| time.to_string());
            [
                short(device),
                device.uuid.clone(),
                device.state.to_string(),
                since.unwrap_or_default(),
                device.reason.clone().unwrap_or_default(),
            ]
        });
        sections.push(table(["GPU", "UUID", "STATE", "SINCE", "REASON"], rows));
    }

    sections.extend(
        report
            .unwatched
            .iter()
            .map(|note| format!("Note: {note}.\n")),
    );
    let remedies = report.remedies();
    let line = |(remedy, devices): &(String, Vec<&Device>)| {
        let devices: Vec<_> = devices.iter().copied().map(short).collect();
        format!("To fix {}: {remedy}\n", devices.join(", "))
    };
    sections.extend((!remedies.is_empty()).then(|| remedies.iter().map(line).collect()));

    let recent = &report.events[report.events.len().saturating_sub(EVENTS_SHOWN)..];
    let rows = recent.iter().map(|event| {
        let id = event.device.clone().unwrap_or_default();
        let device = report.devices.iter().find(|device| device.uuid == id);
        [
            event.time.to_string(),
            device.map_or(id, short),
            event.count.to_string(),
            event.message.clone(),
        ]
    });
    sections.extend((!recent.is_empty()).then(|| table(["TIME", "GPU", "COUNT", "EVENT"], rows)));
    sections.join("\n")
}
