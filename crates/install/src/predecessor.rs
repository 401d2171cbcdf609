//! The drop-in that NVIDIA's package had for an engine, which an install rewrites as its own.

use gpukit_linux::program;
use gpukit_model::Result;
use serde::{Deserialize, Serialize};

use crate::engine::Plan;
use crate::target::Target;
use gpukit_edit::change::{self, FileChange};

const RUNTIME: &str = "/usr/bin/nvidia-container-runtime";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Predecessor {
    text: String,
    /// It made `nvidia` the default, which pods may rely on.
    pub was_default: bool,
    /// What our last edit left in its place.
    ours: Option<String>,
}

impl Predecessor {
    /// For an engine that has not been edited yet.
    pub(crate) fn find(target: &Target) -> Result<Option<Self>> {
        let text = target.engine.drop_in.as_deref().map(change::read);
        // One that also names an installer's toolkit must not come back once that is removed.
        let is_packages = |text: &String| text.contains(RUNTIME) && !text.contains("/toolkit/");
        let Some(text) = text.transpose()?.flatten().filter(is_packages) else {
            return Ok(None);
        };
        Ok(Some(Self {
            was_default: target.state()?.default.as_deref() == Some("nvidia"),
            ours: Some(text.clone()),
            text,
        }))
    }

    /// Notes a plan's edit of the drop-in, unless the administrator has edited it since our last edit.
    pub(crate) fn follow(&mut self, target: &Target, plan: &Plan) {
        for change in &plan.changes {
            if Some(&change.path) == target.engine.drop_in.as_ref() && change.old == self.ours {
                self.ours.clone_from(&change.new);
            }
        }
    }

    /// Makes a revert end with the old text, unless that would lose an administrator's edit or
    /// name a program that has been removed.
    pub(crate) fn restore(&self, target: &Target, plan: &mut Plan) -> Result<()> {
        let Some(path) = &target.engine.drop_in else {
            return Ok(());
        };
        let (now, text) = (change::read(path)?, Some(self.text.clone()));
        let runs = program::is_executable(&target.engine.host.seen(RUNTIME));
        if runs && (now == self.ours || now == text) {
            plan.changes.retain(|change| change.path != *path);
            plan.changes.extend(FileChange::between(path, now, text));
        }
        Ok(())
    }
}
