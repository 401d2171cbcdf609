//! `gpukit ps`, and the hidden command by which the runtime claims GPUs.

use std::io::IsTerminal;
use std::time::Duration;

use gpukit_config::location::Location;
use gpukit_health::{Time, parse_period};
use gpukit_holders::{DeviceHolders, DeviceOverview, Holder, HolderKind, Overview};
use gpukit_model::text::{abridged, printable};
use gpukit_model::{Remedy, Result};
use serde_json::{Value, json};

use crate::output::{self, table};

/// Moves the cursor home and clears the screen.
const CLEAR: &str = "\x1b[H\x1b[2J";
/// The driver counts a few MiB for no process on any GPU that is in use.
const NEGLIGIBLE_MIB: u64 = 64;
const UNKNOWN: &str = "-";

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print JSON; with --watch, one line each time
    #[arg(long)]
    json: bool,
    /// Show it again until interrupted [default: every 2s]
    #[arg(long, short, value_name = "PERIOD", num_args = 0..=1, default_missing_value = "2s", value_parser = parse_period)]
    watch: Option<Duration>,
}

fn read() -> Result<Overview> {
    Overview::read(&Location::find(None).load().intact()?.driver)
}

pub(super) fn run(args: &Args) -> Result<()> {
    if let Some(period) = args.watch {
        return watch(period, args.json);
    }
    let overview = read()?;
    if args.json {
        return output::print(format_args!("{:#}\n", as_json(&overview)));
    }
    output::print(as_text(&overview))?;
    (overview.warnings.iter()).for_each(|warning| tracing::warn!("{warning}"));
    Ok(())
}

/// A driver that is away for a moment does not end it.
fn watch(period: Duration, json: bool) -> Result<()> {
    let separator = if std::io::stdout().is_terminal() {
        CLEAR
    } else {
        "\n"
    };
    loop {
        let frame = match (read(), json) {
            (Ok(overview), true) => format!("{}\n", as_json(&overview)),
            (Err(problem), true) => format!("{}\n", json!({"error": problem})),
            (Ok(overview), false) => {
                let warnings = overview
                    .warnings
                    .iter()
                    .map(|warning| format!("warning: {warning}\n"));
                format!(
                    "{separator}{}{}",
                    as_text(&overview),
                    String::from_iter(warnings)
                )
            }
            (Err(problem), false) => format!("{separator}error: {problem}\n"),
        };
        if !output::print_while_read(frame)? {
            return Ok(());
        }
        std::thread::sleep(period);
    }
}

pub(super) fn claim_for_runtime(claim: &str) -> Result<()> {
    let claim = serde_json::from_str(claim).remedy("leave this command to gpukit-runtime")?;
    output::print(format_args!("\n{}\n", json!(gpukit_holders::claim(claim))))
}

pub(super) fn limit_for_runtime(limiting: &str) -> Result<()> {
    let limiting = serde_json::from_str(limiting).remedy("leave this command to gpukit-runtime")?;
    let limited = gpukit_holders::limit_memory(&limiting);
    output::print(format_args!("\n{}\n", json!(limited)))
}

fn as_text(overview: &Overview) -> String {
    let (mut rows, mut notes) = (Vec::new(), String::new());
    for row in &overview.devices {
        let name = row.device.index.as_ref().unwrap_or(&row.device.pci_bus_id);
        let mut lines = row.holders.as_ref().map(holder_cells).unwrap_or_default();
        let mark = match &row.holders {
            _ if row.is_free() => Some("(free)"),
            None if row.device.parent.is_none() && has_mig_devices(overview, row) => Some("(MIG)"),
            _ => lines.is_empty().then_some(UNKNOWN),
        };
        if let Some(mark) = mark {
            lines.insert(0, Default::default());
            mark.clone_into(&mut lines[0][0]);
        }
        // Each line names its GPU, for grep.
        rows.extend(
            lines
                .into_iter()
                .map(|[holder, id, image, user, since, memory, percent]| {
                    [
                        name.clone(),
                        row.state(),
                        holder,
                        id,
                        image,
                        user,
                        since,
                        memory,
                        percent,
                    ]
                }),
        );
        let parent = (overview.devices.iter())
            .find(|other| Some(&other.device.uuid) == row.device.parent.as_ref());
        if let Some(cordon) = row
            .cordon
            .as_ref()
            .filter(|_| parent.is_none_or(|gpu| gpu.cordon.is_none()))
        {
            notes += &format!("GPU {name} {}\n", printable(&cordon.describe()));
        }
        if let Some(reason) = row
            .device
            .reason
            .as_ref()
            .filter(|_| parent.is_none_or(|gpu| gpu.device.reason != row.device.reason))
        {
            notes += &format!("GPU {name} is {}: {reason}\n", row.device.state);
        }
    }
    if !overview.idle_with_all.is_empty() {
        notes += &format!(
            "Given all GPUs, and seen on none: {}\n",
            abridged(&overview.idle_with_all, 10)
        );
    }
    notes.extend(overview.note.iter().map(|note| format!("Note: {note}.\n")));
    let header = [
        "GPU", "STATE", "HOLDER", "ID", "IMAGE", "USER", "SINCE", "MEMORY", "UTIL",
    ];
    table(header, rows) + if notes.is_empty() { "" } else { "\n" } + &notes
}

fn has_mig_devices(overview: &Overview, gpu: &DeviceOverview) -> bool {
    (overview.devices.iter()).any(|other| other.device.parent.as_ref() == Some(&gpu.device.uuid))
}

fn holder_cells(held: &DeviceHolders) -> Vec<[String; 7]> {
    let cell = |text: Option<String>| text.map_or(UNKNOWN.to_owned(), |text| printable(&text));
    let mib = |bytes: u64| format!("{} MiB", bytes >> 20);
    let holders = held.holders.iter().map(|holder| {
        [
            Some(holder.to_string()),
            holder.short_id().map(str::to_owned),
            holder.identity.image.clone(),
            holder.identity.user.clone(),
            holder.since.map(age),
            holder.memory_bytes.map(mib),
            holder
                .utilization_percent
                .map(|percent| format!("{percent}%")),
        ]
    });
    let rest = &held.unattributed;
    let rest = (!rest.pids.is_empty() || rest.memory_bytes >> 20 >= NEGLIGIBLE_MIB).then(|| {
        [
            Some("(unattributed)".to_owned()),
            None,
            None,
            None,
            None,
            Some(mib(rest.memory_bytes)),
            None,
        ]
    });
    holders.chain(rest).map(|cells| cells.map(cell)).collect()
}

/// In its two largest units, as in `3h12m`.
fn age(since: Time) -> String {
    let seconds = since.distance(Time::now()).as_secs();
    let (days, hours, minutes) = (seconds / 86_400, seconds / 3600 % 24, seconds / 60 % 60);
    match (days, hours, minutes) {
        (0, 0, 0) => format!("{seconds}s"),
        (0, 0, _) => format!("{minutes}m"),
        (0, ..) => format!("{hours}h{minutes}m"),
        _ => format!("{days}d{hours}h"),
    }
}

/// These fields are promised to scripts, so they are spelt out here and not taken from our types.
fn as_json(overview: &Overview) -> Value {
    let gpus = overview.devices.iter().map(|row| {
        let (device, held) = (&row.device, row.holders.as_ref());
        let usage = held.and_then(|held| held.usage.as_ref());
        let memory = usage.and_then(|usage| usage.memory);
        json!({
            "index": device.index,
            "uuid": device.uuid,
            "name": device.name,
            "parent": device.parent,
            "profile": device.profile,
            "state": row.state(),
            "reason": device.reason,
            "cordon": row.cordon.as_ref().map(|cordon| json!({"reason": cordon.reason, "since": cordon.since})),
            "free": row.is_free(),
            "memory_used_mib": memory.map(|memory| memory.used >> 20),
            "memory_total_mib": memory.map(|memory| memory.total >> 20),
            "utilization": usage.and_then(|usage| usage.utilization_percent),
            "holders": held.iter().flat_map(|held| &held.holders).map(holder_json).collect::<Value>(),
            "unattributed": {
                "pids": held.map(|held| held.unattributed.pids.clone()).unwrap_or_default(),
                "memory_mib": held.map_or(0, |held| held.unattributed.memory_bytes >> 20),
            },
        })
    });
    json!({
        "gpus": gpus.collect::<Value>(),
        "idle_with_all": overview.idle_with_all.iter().map(holder_json).collect::<Value>(),
        "warnings": overview.warnings,
        "note": overview.note,
    })
}

fn holder_json(holder: &Holder) -> Value {
    let identity = &holder.identity;
    json!({
        "kind": match holder.kind {
            HolderKind::Container => "container",
            HolderKind::Process => "process",
            HolderKind::Display => "display",
        },
        "container_id": identity.container_id,
        "name": identity.name,
        "pod": identity.pod,
        "namespace": identity.namespace,
        "image": identity.image,
        "user": identity.user,
        "since": holder.since,
        "pids": holder.pids,
        "memory_mib": holder.memory_bytes.map(|bytes| bytes >> 20),
        "utilization": holder.utilization_percent,
    })
}
