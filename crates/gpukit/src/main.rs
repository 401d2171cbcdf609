//! The `gpukit` executable, which also answers to the names of NVIDIA's tools.

mod agent;
mod cdi;
mod cli;
mod driver;
mod log;
mod mig;
mod nvidia;
mod output;

use std::path::PathBuf;
use std::process::ExitCode;

fn main() -> ExitCode {
    gpukit_linux::program::keep_exit_statuses();
    log::init();
    let called_as = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let name = called_as
        .file_name()
        .and_then(|name| name.to_str())
        .unwrap_or("gpukit");
    // NVIDIA's wrapper scripts add the suffix.
    let result = match name.trim_end_matches(".real") {
        "config-manager" => nvidia::config_manager::main(),
        "gpu-feature-discovery" => nvidia::feature_discovery::main(),
        "dcgm-exporter" => nvidia::dcgm_exporter::main(0),
        "mps-control-daemon" => nvidia::mps_control_daemon::main(),
        "nvidia-mig-parted" => nvidia::mig_parted::main(),
        "nvidia-container-cli" => nvidia::container_cli::main(),
        "nvidia-ctk" => nvidia::ctk::main(),
        "nvidia-ctk-installer" | "nvidia-toolkit" => nvidia::installer::main(),
        "nvidia-device-plugin" => nvidia::device_plugin::main(),
        _ => cli::main(),
    };
    result.unwrap_or_else(|problem| {
        output::error(&problem);
        ExitCode::FAILURE
    })
}
