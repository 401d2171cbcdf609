//! Reads the administrator's own config of the device plugin, on top of which the settings go.

use gpukit_config::plugin::PATH;
use gpukit_edit::change;
use gpukit_model::Result;

use crate::render::plugin::Base;
use crate::render::{Displaced, drop_in, is_rendered};
use crate::{service, store};

pub(crate) fn displaced() -> Result<Displaced> {
    Ok(store::DISPLACED.load()?.unwrap_or_default())
}

pub(crate) fn read_base(displaced: &Displaced) -> Result<Base> {
    let now = change::read(PATH.as_ref())?;
    let of_unit = drop_in::own_config(&unit_without_ours(displaced)?.unwrap_or_default());
    Base::new(now.as_deref(), displaced.original(PATH), of_unit)
}

/// The text of the plugin's unit, followed by the drop-ins that ours overrides or has replaced.
pub(crate) fn unit_without_ours(displaced: &Displaced) -> Result<Option<String>> {
    let Some(unit) = service::unit_text()? else {
        return Ok(None);
    };
    let earlier = service::earlier_drop_ins()?;
    let now = change::read(drop_in::PATH.as_ref())?;
    let replaced = (now.as_deref().filter(|text| !is_rendered(text)))
        .or(displaced.original(drop_in::PATH))
        .unwrap_or_default();
    Ok(Some([&unit, &earlier, replaced].join("\n\n")))
}
