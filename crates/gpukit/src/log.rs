//! Prints `tracing` events, by default on standard error.
//!
//! A command prints `message` or `warning: message`. A daemon starts each line with time and level.

use std::fmt::{Debug, Write as _};
use std::io::Write as _;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use gpukit_model::{Problem, Result};
use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

const LEVEL_VARIABLE: &str = "GPUKIT_LOG";

#[derive(Clone, Copy)]
struct Style {
    level: Level,
    is_daemon: bool,
    to_stdout: bool,
}

/// It changes after the start, since the arguments decide it and parsing them may already warn.
static STYLE: Mutex<Style> = Mutex::new(Style {
    level: Level::INFO,
    is_daemon: false,
    to_stdout: false,
});

fn style() -> MutexGuard<'static, Style> {
    STYLE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn init() {
    // This fails only when it is called twice.
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Printer));
}

pub(crate) fn set_level(level: Level) {
    style().level = level;
}

/// For commands such as `gpukit install`, whose steps are their result. Errors stay on standard
/// error.
pub(crate) fn to_stdout() {
    style().to_stdout = true;
}

/// From now on lines carry time and level, and `GPUKIT_LOG` chooses the level if it is set.
pub(crate) fn become_daemon() -> Result<()> {
    let name = std::env::var_os(LEVEL_VARIABLE).filter(|name| !name.is_empty());
    if let Some(name) = name {
        let level = name.to_str().and_then(|name| name.parse().ok());
        set_level(level.ok_or_else(|| {
            Problem::new(
                format!("{LEVEL_VARIABLE} is {name:?}, which is not a log level"),
                "set it to error, warn, info, debug or trace",
            )
        })?);
    }
    style().is_daemon = true;
    Ok(())
}

struct Printer;

impl<S: Subscriber> Layer<S> for Printer {
    /// Keeps `tracing` from caching what `enabled` says, since the level can change.
    fn register_callsite(&self, _: &Metadata) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata, _: Context<S>) -> bool {
        let level = style().level;
        // Only `trace` shows the events of libraries such as h2 and tonic.
        let is_shown = metadata.target().starts_with("gpukit") || level == Level::TRACE;
        metadata.is_event() && is_shown && *metadata.level() <= level
    }

    fn on_event(&self, event: &Event, _: Context<S>) {
        let (style, level) = (*style(), *event.metadata().level());
        let mut line = String::new();
        if style.is_daemon {
            line = format!("{} ", humantime::format_rfc3339_millis(SystemTime::now()));
        }
        line += match level {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ if !style.is_daemon => "",
            Level::INFO => "info: ",
            Level::DEBUG => "debug: ",
            Level::TRACE => "trace: ",
        };
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(line, "{value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        line.push('\n');
        // A closed pipe must not stop the work.
        let _ = match style.to_stdout && level != Level::ERROR {
            true => std::io::stdout().write_all(line.as_bytes()),
            false => std::io::stderr().write_all(line.as_bytes()),
        };
    }
}
