//! What sysfs tells of InfiniBand, and of the module that lets it reach a GPU's memory.

use std::io;

use crate::lookup;

const ADAPTERS: &str = "/sys/class/infiniband";
const PEERMEM: &str = "/sys/module/nvidia_peermem/refcnt";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rdma {
    /// Also of Ethernet.
    pub has_adapter: bool,
    pub ports: Vec<Port>,
    /// How many users `nvidia-peermem` has. `None` if it is not loaded.
    pub peermem: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Port {
    /// Such as `mlx5_0/1`.
    pub name: String,
    pub is_up: bool,
    /// How often it has gone down.
    pub downs: Option<u64>,
}

impl Rdma {
    /// It leaves out the ports that go down in the ordinary course of things: Ethernet's, which follow
    /// their interfaces, and a host's virtual functions. A disabled port counts as down, since a dead
    /// transceiver looks the same.
    pub fn read() -> io::Result<Self> {
        let (adapters, mut ports) = (lookup::list(ADAPTERS)?, Vec::new());
        for adapter in &adapters {
            if lookup::exists(adapter.join("device/physfn"))? {
                continue;
            }
            for port in lookup::list(adapter.join("ports"))? {
                let read = |name| lookup::text(port.join(name));
                let state = read("phys_state")?;
                if read("link_layer")?.trim() == "InfiniBand" && !state.is_empty() {
                    let [adapter, number] =
                        [adapter, &port].map(|it| it.file_name().unwrap_or_default().display());
                    ports.push(Port {
                        name: format!("{adapter}/{number}"),
                        is_up: state.contains("LinkUp"),
                        downs: read("counters/link_downed")
                            .ok()
                            .and_then(|it| it.trim().parse().ok()),
                    });
                }
            }
        }
        Ok(Self {
            has_adapter: !adapters.is_empty(),
            ports,
            peermem: lookup::text(PEERMEM)?.trim().parse().ok(),
        })
    }
}
