//! FORWARDER: use `gpukit_cdi`.

pub use gpukit_cdi::{
    Existing, Generator, Header, Origin, Owner, Recipe, default_hook, refresh, service_settings,
    write,
};
