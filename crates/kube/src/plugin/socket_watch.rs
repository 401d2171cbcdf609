//! Tells when a socket comes or goes in the kubelet's directory, and when the cordons change.
//!
//! After a reboot, the kubelet rejects every GPU pod unless the plugin has registered in the moment
//! between the start of its socket and the admission of its pods. Updates once a second miss that.

use std::io;

use gpukit_node::{cordons, faults};
use inotify::{EventStream, Inotify, WatchMask};
use tokio_stream::StreamExt;

use crate::proto::device_plugin::DIRECTORY;

#[derive(Default)]
pub struct SocketWatch(Option<EventStream<Vec<u8>>>);

impl SocketWatch {
    /// Never returns if the directory cannot be watched. The next call tries again.
    pub async fn changed(&mut self) {
        if self.next().await.is_err() {
            std::future::pending::<()>().await;
        }
    }

    async fn next(&mut self) -> io::Result<()> {
        let events = match &mut self.0 {
            Some(events) => events,
            none => none.insert(Inotify::init()?.into_event_stream(vec![0; 1024])?),
        };
        // The directory may be new. Otherwise this changes nothing.
        (events.watches()).add(DIRECTORY, WatchMask::CREATE | WatchMask::DELETE)?;
        for directory in [faults::DIRECTORY, faults::POD_DIRECTORY] {
            // A node has only one of the two, or none yet.
            let _ = events.watches().add(directory, WatchMask::MOVED_TO);
        }
        while let Some(event) = events.try_next().await? {
            if (event.name).is_some_and(|name| {
                name.as_encoded_bytes().ends_with(b".sock") || name == cordons::FILE
            }) {
                return Ok(());
            }
        }
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}
