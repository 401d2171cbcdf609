//! Shell completions and man pages, made from the command lines themselves.

use std::path::Path;

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use gpukit_linux::atomic;
use gpukit_model::{Remedy, Result};

use crate::{nvidia, output};

const NOT_WRITABLE: &str = "name a directory that is writable";

pub(super) fn print_completions(shell: Shell) -> Result<()> {
    output::print(String::from_utf8_lossy(&completions(
        shell,
        super::Cli::command(),
    )))
}

/// Writes every program's pages and completions, laid out as they are beneath `/usr/share`.
pub(super) fn write_all(share: &Path) -> Result<()> {
    let pages = share.join("man/man1");
    atomic::create_directories(&pages).remedy(NOT_WRITABLE)?;
    for command in [
        super::Cli::command(),
        nvidia::ctk::command(),
        nvidia::container_cli::command(),
        nvidia::device_plugin::command(),
        nvidia::installer::command(),
    ] {
        let name = command.get_name().to_owned();
        for (shell, path) in [
            (Shell::Bash, format!("bash-completion/completions/{name}")),
            (
                Shell::Fish,
                format!("fish/vendor_completions.d/{name}.fish"),
            ),
            (Shell::Zsh, format!("zsh/site-functions/_{name}")),
        ] {
            let script = completions(shell, command.clone());
            atomic::write(share.join(path), &script, 0o644).remedy(NOT_WRITABLE)?;
        }
        // A page is named after the display name, which is for `--version` in some of these.
        clap_mangen::generate_to(command.display_name(name), &pages).remedy(NOT_WRITABLE)?;
    }
    Ok(())
}

fn completions(shell: Shell, mut command: Command) -> Vec<u8> {
    let name = command.get_name().to_owned();
    // The generator would offer hidden commands too, and clap cannot take one out.
    if name == "gpukit" {
        let shown = command.get_subcommands().filter(|sub| !sub.is_hide_set());
        let bare = Command::new("gpukit").version(env!("CARGO_PKG_VERSION"));
        command = bare.subcommands(shown);
    }
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, name, &mut script);
    script
}
