//! The flags that Bottlerocket's `apiclient` takes with every command, and its `raw` command.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpukit_agent::api::DEFAULT_SOCKET;
use gpukit_agent::api::client::{self, Method, Request};
use gpukit_install::SETTINGS;
use gpukit_model::Result;
use gpukit_settings::transaction::Writer;

use crate::{log, output};

/// A commit waits for services to restart, and for the commits before it.
const TIMEOUT: Duration = Duration::from_secs(900);

#[derive(clap::Args)]
pub(super) struct Common {
    /// Go through the agent on this socket, such as /run/gpukit/api.sock
    #[arg(long, short, value_name = "PATH")]
    pub(super) socket_path: Option<PathBuf>,
    /// How much to say on standard error
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    log_level: Level,
    /// Print the status of each reply from the agent
    #[arg(long, short)]
    verbose: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Level {
    #[value(alias = "off")]
    Error,
    Warn,
    #[value(aliases = ["debug", "trace"])]
    Info,
}

#[derive(clap::Args)]
pub(super) struct Raw {
    /// The route, such as /settings
    #[arg(long, short)]
    uri: String,
    /// The HTTP method
    #[arg(long, short, short_alias = 'X', default_value = "GET")]
    method: Method,
    /// The body of the request
    #[arg(long, short, value_name = "JSON")]
    data: Option<String>,
    #[command(flatten)]
    common: Common,
}

impl Raw {
    pub(super) fn run(self) -> Result<()> {
        let body = self.data.unwrap_or_default();
        match self.common.request(self.method, &self.uri, &body)?.as_str() {
            "" => Ok(()),
            reply => output::print(format_args!("{}\n", reply.trim_end_matches('\n'))),
        }
    }
}

impl Common {
    /// The body of the agent's reply.
    pub(super) fn request(&self, method: Method, uri: &str, body: &str) -> Result<String> {
        let socket = self
            .socket_path
            .as_deref()
            .unwrap_or(Path::new(DEFAULT_SOCKET));
        let request = Request {
            method,
            uri,
            body,
            timeout: TIMEOUT,
        };
        let reply = (request.send(socket)?).ok_or_else(|| client::no_agent(socket))?;
        if self.verbose {
            tracing::info!("{}", reply.status);
        }
        Ok(reply.body)
    }

    /// The node's settings, for a command that does not go through the agent.
    pub(super) fn settings(&self) -> &'static Writer {
        log::set_level(match self.log_level {
            Level::Error => tracing::Level::ERROR,
            Level::Warn => tracing::Level::WARN,
            Level::Info => tracing::Level::INFO,
        });
        &SETTINGS
    }
}

/// apiclient takes its flags before the command too, and with no command it means `raw`.
pub(super) fn command_first(mut arguments: Vec<OsString>) -> Vec<OsString> {
    const WITH_VALUE: [&str; 10] = [
        "-s",
        "--socket-path",
        "--log-level",
        "-u",
        "--uri",
        "-m",
        "-X",
        "--method",
        "-d",
        "--data",
    ];
    let mut at = 1;
    while let Some(word) = arguments.get(at).and_then(|word| word.to_str()) {
        at += match word.split_once('=') {
            Some((flag, _)) if WITH_VALUE.contains(&flag) => 1,
            _ if WITH_VALUE.contains(&word) => 2,
            _ if matches!(word, "-v" | "--verbose") => 1,
            _ => break,
        };
    }
    if at < arguments.len() {
        arguments[1..=at].rotate_right(1);
    } else if at > 1 {
        arguments.insert(1, "raw".into());
    }
    arguments
}
