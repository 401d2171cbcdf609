//! Reads the driver's reports from /dev/kmsg, starting with the oldest that the kernel still has.

use std::collections::VecDeque;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::time::Duration;

use gpukit_linux::file;
use gpukit_linux::host::Host;
use gpukit_model::inventory::normal_bus_id;
use gpukit_model::{Problem, Result};
use gpukit_node::faults::Uptime;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::catalogue::{OFF_THE_BUS, Severity};

const PATH: &str = "/dev/kmsg";
/// Twice the kernel's longest record. A read into a buffer that is too small fails.
const MAX_RECORD: usize = 16 << 10;
/// Containers often have a file or /dev/null in the log's place, and `poll` cannot wait on those.
const PAUSE_AT_END: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Record {
    /// The kernel counts its records from 0 in each boot.
    pub number: u64,
    pub(crate) at: Uptime,
    pub message: Message,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Message {
    Xid(Xid),
    Sxid {
        address: String,
        code: u32,
        severity: Severity,
    },
    /// The driver could not start this GPU.
    StartFailed {
        address: String,
    },
    DriverLoaded,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Xid {
    pub address: String,
    pub instance: Option<u32>,
    pub code: u32,
    pub(crate) text: String,
    pub(crate) source: Source,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Source {
    Log,
    /// The line that says in words that a GPU has fallen off the bus.
    LogWithoutCode,
    /// One worker's NVML events.
    Listener(u64),
}

impl Source {
    /// The id is random, because monitors in two containers may have the same process id.
    pub(crate) fn new_listener() -> Self {
        Self::Listener(RandomState::new().hash_one(()))
    }
}

pub(crate) struct KernelLog {
    reader: BufReader<File>,
    line: Vec<u8>,
    at_end_of_file: bool,
}

impl KernelLog {
    pub(crate) fn open() -> Result<Self> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC | OFlags::NOCTTY;
        let open = |host: &Host| rustix::fs::open(host.seen(PATH), flags, Mode::empty());
        let file = open(&Host::here())
            .or_else(|error| {
                Host::candidates()
                    .iter()
                    .find_map(|host| open(host).ok())
                    .ok_or(error)
            })
            .map_err(|error| unreadable(error.into()))?;
        Ok(Self {
            reader: BufReader::with_capacity(MAX_RECORD, file.into()),
            line: Vec::new(),
            at_end_of_file: false,
        })
    }

    /// The next of the driver's reports, or `None` if there is none yet.
    pub(crate) fn next_record(&mut self) -> Result<Option<Record>> {
        self.next(parse)
    }

    /// The next record that `pick` makes something of.
    fn next<T>(&mut self, pick: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        loop {
            let mut limited = (&mut self.reader).take(MAX_RECORD as u64);
            let read = limited.read_until(b'\n', &mut self.line);
            self.at_end_of_file = matches!(read, Ok(0));
            match read {
                Ok(0) => return Ok(None),
                Ok(_) if self.line.ends_with(b"\n") || self.line.len() >= MAX_RECORD => {
                    let record = pick(&file::decode(&self.line));
                    self.line.clear();
                    if record.is_some() {
                        return Ok(record);
                    }
                }
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                // The kernel overwrote records before we read them, and goes on with its oldest.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                Err(error) => return Err(unreadable(error)),
            }
        }
    }

    /// Blocks until there may be more.
    pub(crate) fn wait(&self) {
        let mut watched = [PollFd::new(self.reader.get_ref(), PollFlags::IN)];
        if self.at_end_of_file || poll(&mut watched, None).is_err() {
            std::thread::sleep(PAUSE_AT_END);
        }
    }
}

/// The newest records in which the driver's modules speak, as the kernel gives them.
pub fn driver_lines() -> Result<String> {
    const MOST: usize = 10_000;
    const SPEAKERS: [&str; 4] = ["NVRM", "nvidia", "nouveau", "NVSwitch"];
    let is_drivers = |line: &str| {
        // Other records, such as those of the audit system, may quote a command line.
        let (_, message) = line.split_once(';')?;
        (SPEAKERS.iter().any(|name| message.starts_with(name))).then(|| line.to_owned())
    };
    let (mut log, mut lines) = (KernelLog::open()?, VecDeque::new());
    while let Some(line) = log.next(is_drivers)? {
        lines.push_back(line);
        if lines.len() > MOST {
            lines.pop_front();
        }
    }
    Ok(lines.into_iter().collect())
}

fn unreadable(error: io::Error) -> Problem {
    Problem::new(
        format!("cannot read {PATH}: {error}, so SXIDs and earlier XIDs are not seen"),
        "run as root; in a container, also pass /dev/kmsg and CAP_SYSLOG",
    )
    .with_kind(error.kind().into())
}

/// A record is `PRIORITY,NUMBER,MICROSECONDS,FLAGS;MESSAGE`.
pub fn parse(line: &str) -> Option<Record> {
    let (head, message) = line.split_once(';')?;
    let mut fields = head.split(',').skip(1).map(|field| field.parse().ok());
    Some(Record {
        number: fields.next()??,
        at: Uptime(Duration::from_micros(fields.next()??)),
        message: parse_message(message.trim_end())?,
    })
}

/// Matches only at the start: other messages may quote the driver, or hold names that users choose.
fn parse_message(message: &str) -> Option<Message> {
    if let Some(rest) = message.strip_prefix("nvidia-nvswitch") {
        let (place, code, text) = split_error(rest.split_once(": SXid (")?.1)?;
        // The other lines with the same code are register dumps.
        let severity = match text.split(',').next()? {
            "Fatal" => Severity::Fatal,
            "Non-fatal" => Severity::NonFatal,
            word if !word.contains(' ') && text.contains(',') => Severity::Unknown,
            _ => return None,
        };
        let address = address(place)?;
        return Some(Message::Sxid {
            address,
            code,
            severity,
        });
    }
    let message = message.strip_prefix("NVRM: ")?;
    if let Some(rest) = message.strip_prefix("Xid (") {
        let (place, code, text) = split_error(rest)?;
        let mut words = place.split(' ');
        return Some(Message::Xid(Xid {
            address: address(words.next()?)?,
            instance: words.find_map(|word| word.strip_prefix("GPU-I:")?.parse().ok()),
            code,
            text: text.to_owned(),
            source: Source::Log,
        }));
    }
    if message.starts_with("loading NVIDIA UNIX") {
        return Some(Message::DriverLoaded);
    }
    if let Some((place, text)) = message
        .strip_prefix("GPU ")
        .and_then(|rest| rest.split_once(": "))
        && text.starts_with("RmInitAdapter failed")
    {
        return address(place).map(|address| Message::StartFailed { address });
    }
    // The kernel writes the line breaks of the longer form as `\x0a`.
    let rest = (message.strip_prefix("GPU at "))
        .or_else(|| message.strip_prefix("GPU "))
        .or_else(|| message.strip_prefix("The NVIDIA GPU "))
        .filter(|rest| rest.contains("fallen off the bus"))?;
    Some(Message::Xid(Xid {
        address: address(rest.split([' ', '\\']).next()?.trim_end_matches(':'))?,
        instance: None,
        code: OFF_THE_BUS,
        text: String::new(),
        source: Source::LogWithoutCode,
    }))
}

/// Splits `PLACE): CODE, TEXT`.
fn split_error(rest: &str) -> Option<(&str, u32, &str)> {
    let (place, rest) = rest.split_once("): ")?;
    let (code, text) = rest.split_once(',').unwrap_or((rest, ""));
    Some((place, code.parse().ok()?, text.trim()))
}

/// The driver may leave out the function, and the domain.
fn address(text: &str) -> Option<String> {
    let text = text.strip_prefix("PCI:").unwrap_or(text);
    let function = if text.contains('.') { "" } else { ".0" };
    normal_bus_id(&format!("{text}{function}"))
        .or_else(|| normal_bus_id(&format!("0:{text}{function}")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn summary(message: &str) -> String {
        match parse(&format!("4,7,1500000,-,caller=T1;{message}\n")).map(|record| record.message) {
            Some(Message::Xid(xid)) => format!("{} {:?} {}", xid.address, xid.instance, xid.code),
            Some(Message::Sxid {
                address,
                code,
                severity,
            }) => {
                format!("switch {address} {code} {severity:?}")
            }
            Some(Message::StartFailed { address }) => format!("{address} did not start"),
            Some(Message::DriverLoaded) => "loaded".into(),
            None => String::new(),
        }
    }

    #[test]
    fn reads_each_form_of_the_drivers_lines_and_nothing_else() {
        for (message, expected) in [
            (
                "NVRM: Xid (PCI:0000:3B:00): 79, pid='<unknown>', name=<unknown>, gone",
                "0000:3b:00.0 None 79",
            ),
            (
                "NVRM: Xid (0009:03:00): 13, Channel 00000001",
                "0009:03:00.0 None 13",
            ),
            (
                "NVRM: Xid (PCI:0000:01:00 GPU-I:13 GPU-CI:00): 94, pid=7",
                "0000:01:00.0 Some(13) 94",
            ),
            (
                "NVRM: Xid (PCI:0000:01:00): 31, name=): 79, x",
                "0000:01:00.0 None 31",
            ),
            (
                "NVRM: GPU 0000:29:00.0: GPU has fallen off the bus.",
                "0000:29:00.0 None 79",
            ),
            (
                "NVRM: GPU 18:00.0: GPU has fallen off the bus.",
                "0000:18:00.0 None 79",
            ),
            (
                "NVRM: GPU at 0000:18:00.0 has fallen off the bus.",
                "0000:18:00.0 None 79",
            ),
            (
                r"NVRM: The NVIDIA GPU 0000:18:00.0\x0aNVRM: fallen off the bus",
                "0000:18:00.0 None 79",
            ),
            (
                r"NVRM: The NVIDIA GPU 0000:18:00.0\x0aNVRM: is not supported",
                "",
            ),
            (
                "nvidia-nvswitch2: SXid (PCI:0000:07:00.0): 20034, Fatal, Link 3",
                "switch 0000:07:00.0 20034 Fatal",
            ),
            (
                "nvidia-nvswitch1: SXid (PCI:0000:0a:00.0): 22013, Non-fatal, Link 5",
                "switch 0000:0a:00.0 22013 NonFatal",
            ),
            (
                "nvidia-nvswitch2: SXid (PCI:0000:07:00.0): 20034, Data {0x1}",
                "",
            ),
            (
                "NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  580.178.04",
                "loaded",
            ),
            (
                "NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x22:0x56:897)",
                "0000:3b:00.0 did not start",
            ),
            ("NVRM: GPU 0000:3b:00.0: RmInitAdapter succeeded!", ""),
            (
                "nvidia-nvswitch1: SXid (PCI:0000:0a:00.0): 22013, Severe, Link 5",
                "switch 0000:0a:00.0 22013 Unknown",
            ),
            ("audit: comm=NVRM: Xid (PCI:0000:01:00): 79, gone", ""),
            ("NVRM: Xid (PCI:0000:01:00): 99999999999, too large", ""),
            ("NVRM: Xid (nowhere): 79, gone", ""),
        ] {
            assert_eq!(summary(message), expected, "{message}");
        }
    }

    proptest! {
        #[test]
        fn no_text_changes_the_gpu_or_the_code(bus: u8, code: u32, text in r"(\PC|\): 79,|GPU-I:1|;)*") {
            let message = format!("NVRM: Xid (PCI:0000:{bus:02x}:00): {code}, {text}");
            prop_assert_eq!(summary(&message), format!("0000:{bus:02x}:00.0 None {code}"));
        }
    }
}
