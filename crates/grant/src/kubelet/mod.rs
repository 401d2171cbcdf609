//! What the kubelet has allocated, and to whom. Both are known before it calls the runtime.

mod checkpoint;
mod pod;

pub use checkpoint::{
    CLAIMS, Checkpoint, ContainerAllocateResponse, DEVICE_PLUGINS, PodDevicesEntry,
};
pub use pod::PodContainer;
