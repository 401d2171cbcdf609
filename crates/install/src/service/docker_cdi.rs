//! Docker's CDI, which came with release 25 behind a feature and is on by default from 28.2.

use std::io;
use std::time::Duration;

use gpukit_linux::{file, program};
use gpukit_model::{Result, Version};
use serde_json::Value;

use super::{docker, docker_api};
use crate::engine::Kind;
use crate::engine::docker_flags::DockerFlags;
use crate::target::Target;

const FIRST: (u32, u32) = (25, 0);
const ON_BY_DEFAULT: (u32, u32) = (28, 2);
const TIMEOUT: Duration = Duration::from_secs(5);

/// The major and minor number in a text such as `28.5.2+dfsg4` or `v2.1.9`.
pub fn release_in(text: &str) -> Option<(u32, u32)> {
    let mut words = text.split(|letter: char| !letter.is_ascii_digit() && letter != '.');
    let version: Version = words
        .find(|word| word.contains('.') && !word.starts_with('.'))?
        .parse()
        .ok()?;
    Some((version.major(), version.minor()))
}

impl Target {
    /// The release of the engine's program, which is the one that its next start runs.
    pub fn installed_release(&self) -> Option<(u32, u32)> {
        let mut command = self.engine.host.command(self.engine.kind.program());
        let output = program::run(command.arg("--version"), TIMEOUT).ok()?;
        release_in(&file::decode(&output))
    }

    /// `features.cdi` of Docker's config.
    fn cdi_feature(&self) -> Result<Option<bool>> {
        Ok(Value::from(docker::settings(self)?)["features"]["cdi"].as_bool())
    }

    /// Whether this is a Docker that has CDI off only because nobody has switched it on.
    pub(crate) fn needs_cdi_feature(&self) -> bool {
        // A config that cannot be read is reported when it is to be edited.
        self.engine.kind == Kind::Docker
            && self.cdi_feature() != Ok(Some(false))
            && (DockerFlags::of(&self.engine.host).value("--feature")).is_none()
            && (self.installed_release()).is_some_and(|it| (FIRST..ON_BY_DEFAULT).contains(&it))
    }

    /// Whether Docker has CDI once it has been started with its present config.
    pub fn is_set_up_for_cdi(&self) -> bool {
        match (self.cdi_feature(), self.installed_release()) {
            (Ok(Some(on)), release) => on && release.is_none_or(|release| release >= FIRST),
            (Ok(None), Some(release)) => release >= ON_BY_DEFAULT,
            _ => false,
        }
    }

    /// Whether the running Docker would have CDI after a restart, and has none now.
    pub(super) fn lacks_cdi(&self) -> io::Result<bool> {
        let is_wanted = self.service.enables_cdi || self.cdi_feature() == Ok(Some(true));
        // A release without CDI does not have this list at all.
        let is_off = |info: Value| info["CDISpecDirs"].as_array().is_some_and(Vec::is_empty);
        Ok(is_wanted && is_off(docker_api::info(&self.service.socket)?))
    }
}
