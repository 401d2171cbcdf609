//! Log lines in runc's two formats, for the files that engines read.

use std::cell::OnceCell;
use std::fmt::Display;
use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use gpukit_grant::Warnings;
use gpukit_node::recent::Recent;
use rustix::fs::OFlags;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Error,
    Warning,
    #[default]
    Info,
    Debug,
}

impl Level {
    /// Reads `log-level`. An unknown word is no reason to stop a container.
    pub fn from_name(name: &str) -> Self {
        match name.to_ascii_lowercase().as_str() {
            "panic" | "fatal" | "error" => Self::Error,
            "warn" | "warning" => Self::Warning,
            "debug" | "trace" => Self::Debug,
            _ => Self::Info,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Warning => "warning",
            Self::Info => "info",
            Self::Debug => "debug",
        }
    }
}

/// Files are opened for each line, so a start that has nothing to say pays nothing.
#[derive(Debug, Default)]
pub struct Log {
    /// The engine's `--log` file.
    pub engine_file: Option<PathBuf>,
    /// The `debug` file of config.toml.
    pub debug_file: Option<PathBuf>,
    pub json: bool,
    pub level: Level,
    /// The container's bundle, whose path holds its id.
    pub bundle: Option<PathBuf>,
    pub recent: OnceCell<Option<Recent>>,
}

impl Log {
    /// Opens the log of recent errors and warnings, once. Call it before entering a container's mount
    /// namespace, in which the path could be the image's.
    pub fn open_recent(&self) -> Option<&Recent> {
        self.recent.get_or_init(Recent::open).as_ref()
    }

    /// Keeps an error or a warning in that log, whatever the level is set to.
    pub fn keep(&self, level: Level, message: &dyn Display) {
        if level <= Level::Warning
            && let Some(recent) = self.open_recent()
        {
            recent.add(level.name(), self.bundle.as_deref(), &message.to_string());
        }
    }

    pub fn error(&self, message: impl Display) {
        self.write(Level::Error, &message);
    }

    pub fn warn(&self, message: impl Display) {
        self.write(Level::Warning, &message);
    }

    /// A warning that also goes to the container's standard error, where its user will see it.
    /// Runtimes discard a hook's output, so a hook passes the PID of the container, whose stream is
    /// then used.
    pub fn tell_user(&self, message: impl Display, container: Option<u32>) {
        self.keep(Level::Warning, &message);
        if self.level < Level::Warning {
            return;
        }
        self.write_to_files(Level::Warning, &message);
        let line = format!("warning: gpukit: {message}\n");
        let stream = container.map(|pid| PathBuf::from(format!("/proc/{pid}/fd/2")));
        // Only a pipe will do. A regular file would be opened with an offset of its own, and the
        // container would overwrite our line.
        let is_pipe = |path: &PathBuf| path.metadata().is_ok_and(|file| file.file_type().is_fifo());
        if !stream
            .filter(is_pipe)
            .is_some_and(|pipe| append(&pipe, &line))
        {
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }

    pub fn warn_of(&self, warnings: &Warnings, container: Option<u32>) {
        warnings
            .for_log
            .iter()
            .for_each(|warning| self.warn(warning));
        for warning in &warnings.for_user {
            self.tell_user(warning, container);
        }
    }

    pub fn debug(&self, message: impl Display) {
        self.write(Level::Debug, &message);
    }

    fn write(&self, level: Level, message: &dyn Display) {
        self.keep(level, message);
        if level > self.level {
            return;
        }
        let logged = self.write_to_files(level, message);
        // Under an engine, standard error is the container's own, so warnings stay out of it.
        if level == Level::Error || (level == Level::Warning && !logged) {
            let prefix = if level == Level::Warning {
                "warning: "
            } else {
                ""
            };
            let _ = writeln!(std::io::stderr(), "{prefix}gpukit: {message}");
        }
    }

    /// Tells whether the line was written to the engine's log.
    fn write_to_files(&self, level: Level, message: &dyn Display) -> bool {
        let line = self.format(level, &format!("gpukit: {message}"));
        if let Some(file) = &self.debug_file {
            append(file, &line);
        }
        (self.engine_file.as_deref()).is_some_and(|file| append(file, &line))
    }

    fn format(&self, level: Level, message: &str) -> String {
        let time = humantime::format_rfc3339_seconds(SystemTime::now());
        let (level, message) = (level.name(), serde_json::Value::from(message));
        if self.json {
            format!("{{\"level\":\"{level}\",\"msg\":{message},\"time\":\"{time}\"}}\n")
        } else {
            format!("time=\"{time}\" level={level} msg={message}\n")
        }
    }
}

/// A log that cannot be written, or a FIFO that nobody reads, must not stop a container.
fn append(path: &Path, line: &str) -> bool {
    let mut options = OpenOptions::new();
    options.append(true).create(true).mode(0o644);
    options.custom_flags(OFlags::NONBLOCK.bits().cast_signed());
    let file = options.open(path);
    file.and_then(|mut file| file.write_all(line.as_bytes()))
        .is_ok()
}
