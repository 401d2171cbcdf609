//! Gives the node's labels to Node Feature Discovery, as gpu-feature-discovery does.

use std::fmt::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpukit_cluster::Client;
use gpukit_cluster::labels::{Labeller, Labels, TIMESTAMP};
use gpukit_cluster::node_feature::NodeFeature;
use gpukit_health::{Monitor, Time};
use gpukit_kube::plugin::ConfigFile;
use gpukit_linux::atomic;
use gpukit_model::{Remedy, Result};

use super::device_plugin::require_driver;
use crate::supervisor::{REPORT_BUG, Service};

/// How often the config and the driver are looked at.
const INTERVAL: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(10);

pub struct FeatureOptions {
    pub config_file: ConfigFile,
    pub output: Output,
    pub schedule: Schedule,
    pub machine_type_file: PathBuf,
    pub with_timestamp: bool,
    pub needs_driver: bool,
}

pub enum Output {
    /// With the kubeconfig to use instead of the pod's service account.
    Object(NodeFeature, Option<PathBuf>),
    File(PathBuf),
    Stream(fn(&str) -> Result<()>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Schedule {
    Once,
    OnceThenSleep,
    /// At each change, and after this long without one in case the output was removed.
    Repeat(Duration),
}

pub(crate) async fn run(
    service: Service,
    options: FeatureOptions,
    monitor: Arc<Monitor>,
) -> Result<()> {
    tokio::select! {
        ended = keep_labels(&service, &options, &monitor) => return ended,
        () = service.stopping() => {}
    }
    match (&options.output, options.schedule) {
        (Output::File(path), Schedule::Repeat(_)) => {
            atomic::remove(path).map(drop).remedy(WRITABLE)
        }
        _ => Ok(()),
    }
}

const WRITABLE: &str =
    "mount that directory from the host, writable, or name another --output-file";

async fn keep_labels(service: &Service, options: &FeatureOptions, monitor: &Monitor) -> Result<()> {
    let mut snapshots = monitor.subscribe();
    (snapshots
        .wait_for(|snapshot| !snapshot.is_starting())
        .await
        .map(drop))
    .remedy(REPORT_BUG)?;
    if options.needs_driver {
        require_driver(&mut snapshots).await.map_err(|problem| {
            let remedy = format!(
                "in a pod, set NVIDIA_VISIBLE_DEVICES=all; or {}",
                problem.remedy
            );
            problem.with_remedy(remedy)
        })?;
    }
    let (mut labeller, started) = (
        Labeller::new(options.machine_type_file.clone()),
        Time::now(),
    );
    let (mut config, mut client) = (options.config_file.current()?, None);
    let mut last: Option<(Labels, Instant, Result<()>)> = None;
    loop {
        let mut warnings = Vec::new();
        match options.config_file.current() {
            Ok(newest) => config = newest,
            Err(problem) => warnings.push(format!("keeping the last good config: {problem}")),
        }
        let (snapshot, readings) = (monitor.snapshot(), monitor.measurements().readings);
        warnings.extend(snapshot.inventory.as_ref().err().map(ToString::to_string));
        let labels = labeller.labels(&snapshot, &readings, &config, &mut warnings);
        let written = last
            .as_ref()
            .map(|(labels, ..)| labels.clone())
            .unwrap_or_default();
        let mut labels = labels.unwrap_or_else(|| labeller.without_driver(written, false));
        if options.with_timestamp {
            labels.insert(TIMESTAMP.to_owned(), started.unix_seconds().to_string());
        }
        let Schedule::Repeat(period) = options.schedule else {
            options.output.write(&labels, &mut client).await?;
            service.report_with(Ok(format!("{} labels", labels.len())), warnings);
            if options.schedule == Schedule::OnceThenSleep {
                std::future::pending::<()>().await;
            }
            return Ok(());
        };
        last.take_if(|(old, time, result)| {
            *old != labels || time.elapsed() >= if result.is_ok() { period } else { RETRY }
        });
        let written = match &last {
            Some((.., result)) => result.clone(),
            None => options.output.write(&labels, &mut client).await,
        };
        service.report_with(
            written.clone().map(|()| format!("{} labels", labels.len())),
            warnings,
        );
        last.get_or_insert((labels, Instant::now(), written));
        tokio::time::sleep(INTERVAL).await;
    }
}

impl Output {
    async fn write(&self, labels: &Labels, client: &mut Option<Client>) -> Result<()> {
        let lines = labels
            .iter()
            .fold(String::new(), |mut text, (name, value)| {
                let _ = writeln!(text, "{name}={value}");
                text
            });
        match self {
            Self::Stream(print) => print(&lines),
            Self::File(path) => atomic::write(path, lines.as_bytes(), 0o644)
                .map(drop)
                .remedy(WRITABLE),
            Self::Object(object, kubeconfig) => {
                let client = match client {
                    Some(client) => client,
                    none => none.insert(gpukit_cluster::connect(kubeconfig.as_deref()).await?),
                };
                object.write(client, labels).await
            }
        }
    }
}
