//! NVML starts and memory.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use gpukit_e2e::{
    Bundle, Image, Nvml, Outcome, Simulation, Value, eventually, json, read, scratch, sh, write,
};
use rustix::param::page_size;

use super::stage::{Gets, MANY_LIBRARIES, Stage, Toolkit, in_place_of, runc};

const CROWD: usize = 64;
/// The kernel and GNU time count in KiB.
const KIB_PER_MB: f64 = 1e6 / 1024.0;

pub(super) fn report(node: &mut Simulation, stage: &Stage, toolkits: &[Toolkit]) {
    println!(
        "\n### NVML starts and peak memory\n\n\
         | | NVML starts, GPU container | Ordinary container | Shim, MB | Hook, MB | With {MANY_LIBRARIES} libraries | {CROWD} cold starts at once, NVML taking 2 s |\n\
         |---|---|---|---|---|---|---|"
    );
    let large = Stage::new(MANY_LIBRARIES);
    for toolkit in toolkits {
        let starts = |devices, gets| {
            stage.create(toolkit.shim(), &stage.config(devices), gets);
            let before = node.nvml_starts();
            stage.create(toolkit.shim(), &stage.config(devices), gets);
            node.nvml_starts() - before
        };
        let (gpu, ordinary) = (starts("0,1", Gets::Driver), starts("void", Gets::Nothing));
        let shim = shim_memory(stage, toolkit);
        let edited = toolkit.edited(&stage.config("all"));
        let [hook, large] =
            [stage, &large].map(|stage| hook_memory(stage, toolkit, edited.clone()));
        let crowd = crowd(node, toolkit);
        println!(
            "| {} | {gpu} | {ordinary} | {shim:.1} | {hook:.1} | {large:.1} | {crowd} |",
            toolkit.name
        );
    }
    // With a cold cache the peak would be that of discovery, in a child process.
    sh("gpukit refresh").ok();
    let prestart = hook_memory(stage, &toolkits[0], stage.config_with_prestart_hook("all"));
    println!("\ngpukit's hook for Docker's --gpus: {prestart:.1} MB");
}

/// The start of a command line that appends the peak resident kilobytes of the rest to `file`. A
/// child's peak includes its parent's, so the parent must be small.
fn measured(file: &std::path::Path) -> Vec<String> {
    // GNU's, since busybox's reports four times too much.
    [
        "/usr/bin/time",
        "-a",
        "-f",
        "%M",
        "-o",
        &file.to_string_lossy(),
    ]
    .map(String::from)
    .into()
}

fn largest_megabytes(file: &std::path::Path) -> f64 {
    let peaks = read(file);
    let largest = peaks
        .lines()
        .filter_map(|line| line.parse().ok())
        .fold(0.0, f64::max);
    assert!(largest > 0.0, "GNU time said {peaks:?}");
    largest / KIB_PER_MB
}

fn shim_memory(stage: &Stage, toolkit: &Toolkit) -> f64 {
    let (bundle, config) = (
        scratch("memory"),
        Toolkit::config_without_runtime(&toolkit.specs),
    );
    let (file, shim) = (
        bundle.join("peak"),
        toolkit.shim_alone(&config, &bundle, &stage.config("all")),
    );
    let mut line = measured(&file);
    line.push(shim.get_program().to_string_lossy().into_owned());
    Outcome::of(&mut in_place_of(&shim, &line)).ok();
    largest_megabytes(&file)
}

fn hook_memory(stage: &Stage, toolkit: &Toolkit, mut config: Value) -> f64 {
    let file = scratch("memory").join("peak");
    let stages = config["hooks"].as_object_mut().into_iter().flatten();
    for hook in stages
        .filter_map(|(_, hooks)| hooks.as_array_mut())
        .flatten()
    {
        let mut args: Vec<String> = serde_json::from_value(hook["args"].take()).unwrap_or_default();
        args[0] = toolkit
            .directory
            .join(&args[0])
            .to_string_lossy()
            .into_owned();
        let line = [measured(&file), args].concat();
        (hook["path"], hook["args"]) = (json!(line[0]), json!(line));
    }
    stage.create(runc(), &config, Gets::Driver);
    largest_megabytes(&file)
}

fn crowd(node: &mut Simulation, toolkit: &Toolkit) -> String {
    let image = Image::debian();
    let bundles: Vec<_> = (0..CROWD)
        .map(|number| Bundle::new(&image).gpus(&(number % 8).to_string()))
        .collect();
    bundles
        .iter()
        .for_each(|bundle| bundle.save(&["/bin/true"]));
    node.change(|node| node.nvml = Nvml::Slow(Duration::from_secs(2)));
    sh("rm -rf /run/gpukit").ok();
    let (before, start) = (node.nvml_starts(), Instant::now());
    let spawn = |bundle: &Bundle| {
        let mut shim = toolkit.shim();
        // NVIDIA's shim gives no GPU to `run`.
        shim.args(["create", "--bundle"])
            .arg(bundle.directory())
            .arg(bundle.id())
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
    };
    let children: Vec<_> = bundles.iter().map(spawn).collect();
    let statuses: Vec<_> = children.into_iter().map(|child| child?.wait()).collect();
    let (starts, seconds) = (node.nvml_starts() - before, start.elapsed().as_secs_f64());
    let is_served = |(status, bundle): &(_, &Bundle)| {
        matches!(status, Ok(status) if ExitStatus::success(status))
            && bundle.saved_config().to_string().contains("/dev/nvidiactl")
            && bundle.rootfs().join("usr/lib64/libcuda.so.1").is_symlink()
    };
    let failures = CROWD - statuses.into_iter().zip(&bundles).filter(is_served).count();
    node.change(|node| node.nvml = Nvml::Sound);
    sh("runc list -q | xargs -r -P16 -n1 runc delete --force").ok();
    format!("NVML starts: {starts}, failures: {failures}, {seconds:.1} s")
}

/// No kubelet is there to register with, for either.
pub(super) fn idle_plugins(peer: Option<&Toolkit>) {
    const SOCKET: &str = "/var/lib/kubelet/device-plugins/nvidia-gpu.sock";
    println!(
        "\n### Idle with the device plugin\n\n| | Resident MB, with child processes | The sum of their RSS | Of their PSS |\n|---|---|---|---|"
    );
    write(
        "/var/lib/kubelet/device-plugins/plugin.yaml",
        "version: v1\n",
    );
    let mut agent = Command::new("gpukit");
    agent.args([
        "agent",
        "--device-plugin-config",
        "/var/lib/kubelet/device-plugins/plugin.yaml",
    ]);
    let mut commands = vec![("gpukit agent", agent)];
    if let Some(peer) = peer.filter(|peer| peer.directory.join("nvidia-device-plugin").exists()) {
        let mut plugin = peer.command("nvidia-device-plugin");
        plugin.args(["--kubelet-socket=", "--container-driver-root=/"]);
        // It loads NVML by name, and the node's loader does not search this directory.
        plugin.env("LD_LIBRARY_PATH", "/usr/lib64");
        commands.push(("the peer's plugin", plugin));
    }
    for (name, mut command) in commands {
        let _ = std::fs::remove_file(SOCKET);
        let Ok(mut child) = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn() else {
            continue;
        };
        eventually("the plugin serves", || {
            std::path::Path::new(SOCKET).exists()
        });
        std::thread::sleep(Duration::from_secs(15));
        let pids = sh(&format!("echo {0} $(pgrep -P {0})", child.id())).ok();
        let sum = |field: &str| {
            let script = format!(
                "for pid in {pids}; do cat /proc/$pid/smaps_rollup; done | \
                 awk '$1 == \"{field}:\" {{ sum += $2 }} END {{ printf \"%.1f\", sum / {KIB_PER_MB} }}'"
            );
            sh(&script).ok()
        };
        let resident = resident_megabytes(&pids);
        println!(
            "| {name} | {resident:.1} | {} | {} |",
            sum("Rss"),
            sum("Pss")
        );
        let _ = child.kill().and_then(|()| child.wait());
    }
}

/// Of the processes with these pids together, which have spaces between them.
pub(super) fn resident_megabytes(pids: &str) -> f64 {
    let frames: HashSet<u64> = pids.split(' ').flat_map(page_frames).collect();
    (frames.len() * page_size()) as f64 / 1e6
}

/// The physical pages that a process has mapped. Two processes of one executable share most.
fn page_frames(pid: &str) -> Vec<u64> {
    const PRESENT: u64 = 1 << 63;
    const FRAME: u64 = (1 << 55) - 1;
    let entries = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let page = |address| Some(usize::from_str_radix(address, 16).ok()? / page_size());
        let (start, end) = (page(start)?, page(end)?);
        let mut bytes = vec![0; 8 * (end - start)];
        let pagemap = File::open(format!("/proc/{pid}/pagemap")).ok()?;
        pagemap.read_exact_at(&mut bytes, 8 * start as u64).ok()?;
        Some(bytes)
    };
    let maps = read(format!("/proc/{pid}/maps"));
    let accessible = maps.lines().filter(|line| !line.contains(" ---p "));
    let bytes: Vec<u8> = accessible.filter_map(entries).flatten().collect();
    let entries = bytes
        .as_chunks()
        .0
        .iter()
        .map(|entry| u64::from_ne_bytes(*entry));
    let frames: Vec<u64> = entries
        .filter(|entry| entry & PRESENT != 0)
        .map(|entry| entry & FRAME)
        .collect();
    assert!(
        frames.iter().any(|frame| *frame != 0),
        "the kernel hides the page frames of process {pid}"
    );
    frames
}
