//! Where an install and the node's settings meet.

use gpukit_config::keys::ON_GPU_FAILURE;
use gpukit_linux::host::Host;
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_settings::transaction::{self, Writer};
use gpukit_settings::{Edit, Scope, names};
use tracing::warn;

use crate::toolkit::{Toolkit, config, overrides};
use crate::{Run, node_spec, units};

/// Changes the node's settings, and with them the config of every installed toolkit.
pub const SETTINGS: Writer = Writer {
    lock_toolkits: || {
        Toolkit::all(&Host::here())
            .iter()
            .map(Toolkit::lock)
            .collect()
    },
    follow: overrides::follow,
};

/// Brings the settings in line with an install.
pub(crate) fn before_install(policy: Option<&str>, run: Run) -> Result<()> {
    // Otherwise the uncommitted values of an interrupted change would pass for the administrator's.
    if !run.dry
        && let Err(problem) = SETTINGS.recover()
    {
        warn!("{problem}");
    }
    // The stored setting would undo the flag at the next `gpukit set`.
    if let Some(policy) = policy
        && (transaction::stored()?.get(ON_GPU_FAILURE)).is_some_and(|old| old != policy)
    {
        let pair = format!("{}={policy}", names::full(ON_GPU_FAILURE));
        if run.step(format_args!("set {pair}")) {
            SETTINGS.commit(&Edit::from_pairs(&[pair])?, Scope::Node)?;
        }
    }
    Ok(())
}

/// Goes back to the programs from before the last install. Engines name only the toolkit's link, so
/// none needs an edit or a restart, and the installer's daemon may go on running.
pub fn roll_back(toolkit: &Toolkit, run: Run) -> Result<()> {
    if toolkit.is_packaged() {
        let cause = "these programs belong to the gpukit package, so no earlier ones are kept";
        let problem = Problem::new(cause, "install the earlier package, or NVIDIA's");
        return Err(problem.with_kind(ErrorKind::Unsupported));
    }
    let changes = !run.dry && toolkit.is_installed();
    let _lock = changes.then(|| toolkit.lock()).transpose()?;
    let without_settings = || gpukit_settings::without_settings(&config::system_text()?);
    let before = toolkit.config_location();
    toolkit.roll_back(&without_settings, run)?;
    // Only programs that know nothing of units and narrowed specs read a config of their own.
    let is_old = toolkit.config_location().is_installed_copy();
    if is_old && toolkit.config_location() != before {
        warn!(
            "the config in force is now {}, and edits of {} have no effect. The earlier programs \
             cannot remove the units, nor read settings that are newer than they are: keep this \
             release's gpukit to uninstall, or to unset those",
            toolkit.config_path().display(),
            before.path.display()
        );
    }
    let may_widen = is_old && node_spec::may_be_narrowed();
    units::follow_rollback(toolkit, may_widen, run)
}
