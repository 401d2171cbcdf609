//! HTTP, and a real Prometheus, on the sandbox's own loopback.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};

use gpukit_e2e::*;

use crate::health_common::Background;

pub(crate) const AGENT: &str = "127.0.0.1:9400";
const PROMETHEUS: &str = "127.0.0.1:9090";

/// The status and the body.
pub(crate) fn http(address: &str, request: &str) -> Option<(u16, String)> {
    let (mut stream, mut reply) = (TcpStream::connect(address).ok()?, String::new());
    write!(stream, "{request} HTTP/1.0\r\nContent-Length: 0\r\n\r\n").ok()?;
    stream.read_to_string(&mut reply).ok()?;
    let (head, body) = reply.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, body.to_owned()))
}

/// Waits until the metrics at `address` have these words, and returns them.
#[track_caller]
pub(crate) fn metrics_with(address: &str, words: &str) -> String {
    let mut text = String::new();
    eventually(words, || {
        text = http(address, "GET /metrics").unwrap_or_default().1;
        text.contains(words)
    });
    text
}

/// The value of each series of this name whose line has all of `words`.
pub(crate) fn values<'a>(metrics: &'a str, name: &str, words: &[&str]) -> Vec<&'a str> {
    let lines = metrics
        .lines()
        .filter(|line| line.starts_with(&format!("{name}{{")));
    let lines = lines.filter(|line| words.iter().all(|word| line.contains(word)));
    lines.filter_map(|line| line.rsplit(' ').next()).collect()
}

pub(crate) fn promtool() -> Command {
    Command::new(Part::Prometheus.directory().join("usr/bin/promtool"))
}

/// Returns once it has scraped the agent.
pub(crate) fn start_prometheus(rules: &[&Path]) -> Background {
    start_scraping(
        json!([{"job_name": "gpukit", "static_configs": [{"targets": [AGENT]}]}]),
        rules,
    )
}

/// Returns once some scrape has succeeded.
pub(crate) fn start_scraping(jobs: Value, rules: &[&Path]) -> Background {
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": rules,
        "scrape_configs": jobs,
    });
    write("/run/prometheus.yaml", config.to_string());
    let mut prometheus = Command::new(Part::Prometheus.directory().join("usr/bin/prometheus"));
    prometheus.args([
        "--config.file=/run/prometheus.yaml",
        "--storage.tsdb.path=/run/series",
    ]);
    prometheus.arg(format!("--web.listen-address={PROMETHEUS}"));
    let prometheus = Background(prometheus.stderr(Stdio::null()).spawn().unwrap());
    eventually("a target is scraped", || query("max(up)") == ["1"]);
    prometheus
}

fn series(expression: &str) -> Vec<Value> {
    let encoded = String::from_iter(expression.bytes().map(|byte| format!("%{byte:02x}")));
    let (_, body) =
        http(PROMETHEUS, &format!("GET /api/v1/query?query={encoded}")).unwrap_or_default();
    let reply: Value = serde_json::from_str(&body).unwrap_or_default();
    reply["data"]["result"]
        .as_array()
        .cloned()
        .unwrap_or_default()
}

/// The value of each series.
pub(crate) fn query(expression: &str) -> Vec<String> {
    let value = |series: &Value| series["value"][1].as_str().unwrap().to_owned();
    series(expression).iter().map(value).collect()
}

/// Each series as its labels' values and then its own, sorted, with commas between the series.
pub(crate) fn table(expression: &str) -> String {
    let row = |series: &Value| {
        let words = series["metric"]
            .as_object()
            .unwrap()
            .values()
            .chain([&series["value"][1]]);
        Vec::from_iter(words.map(|word| word.as_str().unwrap())).join(" ")
    };
    let mut rows = Vec::from_iter(series(expression).iter().map(row));
    rows.sort();
    rows.join(", ")
}
