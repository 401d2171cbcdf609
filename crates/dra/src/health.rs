//! The devices' health as the kubelet shows it in the status of their pods.

use std::collections::BTreeMap;

use gpukit_health::{State, Time};
use gpukit_kube::claims::{ClaimOffer, records};
use gpukit_kube::proto::dra_health::{
    DeviceHealth, DeviceIdentifier, HealthStatus, NodeWatchResourcesResponse,
};

/// Only claimed devices matter to the kubelet. Their records also name those that have left DRA, or
/// no longer answer.
pub(crate) fn report(offer: &ClaimOffer) -> NodeWatchResourcesResponse {
    // The kubelet takes a device that is not listed for one of unknown health.
    let records = records::readable().unwrap_or_default();
    let mut devices = BTreeMap::new();
    for record in records {
        for claimed in record.devices {
            let (health, message) = match offer.snapshot.device(&claimed.uuid) {
                None => (
                    HealthStatus::Unhealthy,
                    Some("the device is gone".to_owned()),
                ),
                Some(it) if it.state != State::Unhealthy => {
                    (HealthStatus::Healthy, it.reason.clone())
                }
                Some(it) if it.has_known_fault() => (HealthStatus::Unhealthy, it.reason.clone()),
                Some(it) => (HealthStatus::Unknown, it.reason.clone()),
            };
            let device = DeviceIdentifier {
                pool_name: record.pool.clone(),
                device_name: claimed.name.clone(),
            };
            let entry = DeviceHealth {
                device: Some(device),
                health: health.into(),
                last_updated_time: Time::now().unix_seconds().cast_signed(),
                message: message.unwrap_or_default(),
            };
            devices.insert(claimed.name, entry);
        }
    }
    let devices = devices.into_values().collect();
    NodeWatchResourcesResponse { devices }
}
