//! Each device's state together with its holders, as `gpukit ps` shows it and a claim needs it.

use gpukit_health::cordons::{Cordon, Cordons};
use gpukit_health::{Device, HealthConfig, Snapshot, State, check_with_usage};
use gpukit_kube::claims::{DRIVER, records};
use gpukit_kube::live_pods;
use gpukit_kube::pod_resources::{self, PodDevice};
use gpukit_linux::host::Host;
use gpukit_linux::namespace::we_are_in_a_user_namespace;
use gpukit_model::inventory::DriverSettings;
use gpukit_model::text::abridged;
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_nvml::Usage;

use crate::finder::Finder;
use crate::holder::{DeviceHolders, Holder};

const HOLDERS_SHOWN: usize = 3;

#[derive(Debug)]
pub struct Overview {
    /// Each GPU, followed by its MIG devices.
    pub devices: Vec<DeviceOverview>,
    pub idle_with_all: Vec<Holder>,
    pub(crate) opaque: usize,
    pub warnings: Vec<Problem>,
    /// What this platform does not show.
    pub note: Option<String>,
}

#[derive(Debug)]
pub struct DeviceOverview {
    pub device: Device,
    pub cordon: Option<Cordon>,
    /// `None` for a GPU in MIG mode.
    pub holders: Option<DeviceHolders>,
}

impl DeviceOverview {
    /// Its health, or `cordoned` unless that is worse.
    pub fn state(&self) -> String {
        match &self.cordon {
            Some(_) if self.device.state != State::Unhealthy => "cordoned".to_owned(),
            _ => self.device.state.to_string(),
        }
    }

    /// What follows the device's name in a sentence, if anyone holds it or may.
    pub fn who_holds(&self) -> Option<String> {
        let held = self.holders.as_ref()?;
        if !held.is_held() {
            return (!held.is_known())
                .then(|| "may be held, since NVML does not list its processes".to_owned());
        }
        let names = held.blocking().map(|holder| match &holder.identity.user {
            // A rootless engine's namespace maps the user ids, so it would name the wrong people.
            Some(user) if !["root", "0"].contains(&&**user) && !we_are_in_a_user_namespace() => {
                format!("{holder} of {user}")
            }
            _ => holder.to_string(),
        });
        let unknown = held
            .unattributed
            .is_work()
            .then(|| "an unattributed process".to_owned());
        Some(format!(
            "is held by {}",
            abridged(names.chain(unknown), HOLDERS_SHOWN)
        ))
    }

    pub fn is_free(&self) -> bool {
        self.device.state == State::Healthy
            && self.cordon.is_none()
            && (self.holders.as_ref()).is_some_and(|held| held.is_known() && !held.is_held())
    }
}

/// What NVML has said. That may take seconds, so a claim asks before it takes the lock.
pub(crate) struct Observation {
    pub(crate) snapshot: Snapshot,
    pub(crate) usage: Result<Vec<Usage>>,
}

impl Observation {
    pub(crate) fn new(settings: &DriverSettings) -> Self {
        let config = HealthConfig::new(settings.clone());
        let (snapshot, usage) = check_with_usage(&config, settings.timeout);
        Self { snapshot, usage }
    }

    pub(crate) fn overview(
        &self,
        finder: &mut Finder,
        allocations: &[PodDevice],
    ) -> Result<Overview> {
        let (snapshot, cordons) = (&self.snapshot, Cordons::read()?);
        let usage = self.usage.as_deref().unwrap_or_default();
        let mut found = finder.find(snapshot, usage, allocations)?;
        let devices = snapshot.devices.iter().map(|device| DeviceOverview {
            device: device.clone(),
            cordon: cordons.of(device, snapshot).cloned(),
            holders: found.devices.remove(&device.uuid),
        });
        let driver = snapshot
            .inventory
            .iter()
            .map(|it| &it.driver)
            .find(|it| !it.lists_processes());
        Ok(Overview {
            note: driver.map(|it| {
                format!(
                    "{} does not tell which processes use a GPU, so only containers are shown",
                    it.platform
                )
            }),
            devices: devices.collect(),
            idle_with_all: found.idle_with_all,
            opaque: found.opaque,
            warnings: found.warnings,
        })
    }
}

impl Overview {
    /// Like [`DeviceOverview::who_holds`]. Anyone may hold a device that is not known.
    pub fn who_holds(&self, uuid: &str) -> Option<String> {
        let row = self.devices.iter().find(|row| row.device.uuid == uuid);
        row.map_or(
            Some("does not answer".to_owned()),
            DeviceOverview::who_holds,
        )
    }

    /// It asks NVML, so the calling process must be `gpukit`.
    pub fn read(settings: &DriverSettings) -> Result<Self> {
        Self::with(settings, |host| pod_resources::list(host, None))
    }

    /// For a change that would take a device from its holder. It also has the pods that the
    /// kubelet's API does not list, and fails where those cannot be known.
    pub fn before_change(settings: &DriverSettings) -> Result<Self> {
        let live = live_pods::devices(Host::visible().as_ref())?;
        // A damaged record names no device, and may stay so for as long as its claim.
        let records = records::all()?.into_iter().map(|(_, record)| record);
        let records =
            records.filter(|it| !matches!(it, Err(why) if why.kind == ErrorKind::Damaged));
        let claims = records
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .flat_map(|record| {
                let held = record.devices.into_iter().filter(|it| !it.admin_access);
                held.map(move |device| PodDevice {
                    namespace: record.namespace.clone(),
                    pod: "claim".to_owned(),
                    container: record.name.clone(),
                    resource: DRIVER.to_owned(),
                    id: device.name,
                })
            });
        let mut all = Vec::from_iter(live.into_iter().map(|it| it.device));
        let unlisted = Vec::from_iter(claims.filter(|new| all.iter().all(|it| it.id != new.id)));
        all.extend(unlisted);
        Self::with(settings, |_| Ok(all))
    }

    fn with(
        settings: &DriverSettings,
        list: impl FnOnce(Option<&Host>) -> Result<Vec<PodDevice>>,
    ) -> Result<Self> {
        let (observation, host) = (Observation::new(settings), Host::visible());
        let allocations = list(host.as_ref());
        let listed = allocations.as_deref().unwrap_or_default();
        let mut finder = Finder::new(host);
        finder.records = true;
        let mut overview = observation.overview(&mut finder, listed)?;
        let blind = observation.usage.err();
        (overview.warnings).extend(blind.map(|why| why.within("no process is known")));
        overview.warnings.extend(allocations.err());
        Ok(overview)
    }
}
