//! Publishes the stored settings to the other services.

use std::time::Duration;

use gpukit_model::Result;
use gpukit_settings::{Settings, transaction};
use tokio::sync::watch;

use crate::supervisor::{Service, blocking};

/// The store is polled, because `gpukit set` works without the agent.
pub(super) const POLL: Duration = Duration::from_secs(2);

/// The last settings that could be read. It is `None` until the first attempt, and is sent again
/// after every attempt.
pub(crate) type Stored = watch::Receiver<Option<Settings>>;

pub(crate) async fn run(
    service: Service,
    publisher: watch::Sender<Option<Settings>>,
) -> Result<()> {
    let mut settings = Settings::default();
    loop {
        // Settings that cannot be read or applied may switch a plugin on, so they fail readiness.
        let problem = match blocking(transaction::stored).await? {
            Ok(stored) => {
                settings = stored;
                settings.unapplied()
            }
            Err(problem) => Some(problem),
        };
        service.report(problem.map_or(Ok("all settings are valid".to_owned()), Err));
        publisher.send_replace(Some(settings.clone()));
        tokio::time::sleep(POLL).await;
    }
}
