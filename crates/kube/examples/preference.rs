//! Times the choice of devices: `cargo run --release -p gpukit-kube --example preference`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use gpukit_config::plugin::Policy;
use gpukit_kube::prefer::prefer;
use gpukit_kube::resources::Device;
use gpukit_model::Result;
use gpukit_model::inventory::{PciePath, Peer};

const RUNS: usize = 11;

fn device(index: u32, replicas: Option<u32>) -> Device {
    let peer = |other| Peer {
        index: other,
        pcie: Some(PciePath::SameCpu),
        nvlinks: (index ^ other) % 5,
    };
    Device {
        uuid: format!("GPU-00000000-0000-0000-0000-{index:012x}"),
        index: index.to_string(),
        gpu_index: index,
        is_mig: false,
        numa_node: None,
        nodes: Vec::new(),
        peers: (0..16).filter(|other| *other != index).map(peer).collect(),
        replicas,
        mps: None,
        limits_memory: false,
        memory_mib: None,
    }
}

/// The best time of the slowest request, and that request's size and number of required ids.
fn slowest(
    devices: &[Device],
    sizes: impl Iterator<Item = usize>,
) -> Result<(Duration, usize, usize)> {
    let ids: Vec<_> = devices.iter().flat_map(Device::ids).collect();
    let mut worst = (Duration::ZERO, 0, 0);
    for size in sizes {
        for required in 0..size.min(3) {
            let last = &ids[ids.len() - required..];
            let mut times = [Duration::ZERO; RUNS];
            for time in &mut times {
                let start = Instant::now();
                black_box(prefer(&ids, last, size, devices, Policy::Distributed)?);
                *time = start.elapsed();
            }
            times.sort_unstable();
            worst = worst.max((times[0], size, required));
        }
    }
    Ok(worst)
}

fn main() -> Result<()> {
    let whole: Vec<_> = (0..16).map(|index| device(index, None)).collect();
    let shared: Vec<_> = (0..8).map(|index| device(index, Some(125))).collect();
    for (node, (time, size, required)) in [
        ("16 GPUs", slowest(&whole, 1..=16)?),
        (
            "1,000 replicas",
            slowest(&shared, [1, 10, 100, 1000].into_iter())?,
        ),
    ] {
        println!("{node}: at worst {time:.2?}, for {size} of which {required} are required");
    }
    Ok(())
}
