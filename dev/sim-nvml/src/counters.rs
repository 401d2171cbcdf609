//! Clocks, field values and GPM.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::abi::*;
use crate::state::{Handle, State, call};

const UNSIGNED_INT: u32 = 1;
const UNSIGNED_LONG_LONG: u32 = 3;
const GPM_PERIOD: Duration = Duration::from_millis(100);

#[repr(C)]
struct Field {
    id: u32,
    scope: u32,
    timestamp: i64,
    latency: i64,
    kind: u32,
    status: Code,
    value: u64,
}

#[repr(C)]
struct GpmMetric {
    id: u32,
    status: Code,
    value: f64,
    names: [usize; 3],
}

/// The shortest array that any header has.
#[repr(C)]
struct GpmRequest {
    version: u32,
    count: u32,
    older: Option<&'static GpmSample>,
    newer: Option<&'static GpmSample>,
    metrics: [GpmMetric; 98],
}

#[derive(Default)]
struct GpmSample(Option<(Handle, Option<u32>, Instant)>);

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetClockInfo(gpu: Handle, kind: u32, out: Out<u32>) -> Code {
    call(|state| match kind {
        1 => put(out, state.of(gpu, "sm_clock")?),
        2 => put(out, state.of(gpu, "memory_clock")?),
        _ => Err(NOT_SUPPORTED),
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetPcieReplayCounter(gpu: Handle, out: Out<u32>) -> Code {
    call(|state| put(out, state.of(gpu, "pcie_replays")?))
}

fn codec(gpu: Handle, name: &str, percent: Out<u32>, period: Out<u32>) -> Code {
    call(|state| {
        if state.recorded(gpu, "mig") == Ok(true) {
            return Err(NOT_SUPPORTED);
        }
        put(percent, state.of(gpu, name)?).and(put(period, 200_000))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetEncoderUtilization(
    gpu: Handle,
    percent: Out<u32>,
    period: Out<u32>,
) -> Code {
    codec(gpu, "encoder", percent, period)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetDecoderUtilization(
    gpu: Handle,
    percent: Out<u32>,
    period: Out<u32>,
) -> Code {
    codec(gpu, "decoder", percent, period)
}

/// The struct starts with whether licences apply, and their number.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGridLicensableFeatures_v4(gpu: Handle, out: Out<[u32; 2]>) -> Code {
    call(|state| state.check(gpu).and(put(out, [0, 0])))
}

fn field(state: &State, gpu: Handle, field: &Field) -> Result<(u32, u64)> {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    Ok(match field.id {
        // Some drivers state a wide type, and write only the lower half.
        82 => (
            UNSIGNED_LONG_LONG,
            state.of::<u64>(gpu, "memory_celsius")? | 0xdead << 32,
        ),
        83 => (UNSIGNED_LONG_LONG, state.of(gpu, "millijoules")?),
        138 | 139 if state.of::<u64>(gpu, "links")? > 0 => {
            let links = if field.scope == u32::MAX {
                1
            } else {
                state.of(gpu, "links")?
            };
            let microseconds = u64::try_from(START.elapsed().as_micros()).or(Err(UNKNOWN))?;
            (
                UNSIGNED_LONG_LONG,
                state.of::<u64>(gpu, "nvlink_rate")? * microseconds / 1_000_000 / links,
            )
        }
        142 => (UNSIGNED_INT, state.of(gpu, "correctable_rows")?),
        143 => (UNSIGNED_INT, state.of(gpu, "uncorrectable_rows")?),
        145 => (UNSIGNED_INT, state.of::<bool>(gpu, "remap_failed")?.into()),
        90 if state.of::<u64>(gpu, "links")? > 0 => (UNSIGNED_INT, 25_000),
        162 | 163 => {
            let count: u64 = state.of(
                gpu,
                if field.id == 162 {
                    "nvlink_recoveries"
                } else {
                    "nvlink_errors"
                },
            )?;
            (UNSIGNED_LONG_LONG, count * u64::from(field.scope == 0))
        }
        230 => (UNSIGNED_INT, state.of(gpu, "recovery_action")?),
        _ => return Err(NOT_SUPPORTED),
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetFieldValues(gpu: Handle, count: i32, fields: Buffer<Field>) -> Code {
    call(|state| {
        state.check(gpu)?;
        fields.edit(
            count.try_into().or(Err(INVALID_ARGUMENT))?,
            |one| match field(state, gpu, one) {
                Ok((kind, value)) => (one.status, one.kind, one.value) = (0, kind, value),
                Err(code) => one.status = code,
            },
        )
    })
}

/// The struct holds its version and the answer.
#[unsafe(no_mangle)]
extern "C" fn nvmlGpmQueryDeviceSupport(gpu: Handle, out: Option<&mut [u32; 2]>) -> Code {
    call(|state| match out {
        Some([1, answer]) => {
            *answer = state
                .recorded::<String>(state.check(gpu)?, "gpm")
                .is_ok()
                .into();
            Ok(())
        }
        _ => Err(INVALID_ARGUMENT),
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpmSampleAlloc(out: Out<Box<GpmSample>>) -> Code {
    call(|_| put(out, Box::default()))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpmSampleFree(sample: Option<Box<GpmSample>>) -> Code {
    sample.map_or(INVALID_ARGUMENT, |_| 0)
}

fn sample(gpu: Handle, instance: Option<u32>, out: Option<&mut GpmSample>) -> Code {
    call(|state| {
        state.of::<String>(gpu, "gpm")?;
        if instance.is_some() != state.mig_devices(gpu).next().is_some() {
            return Err(NOT_SUPPORTED);
        }
        out.ok_or(INVALID_ARGUMENT)?.0 = Some((gpu, instance, Instant::now()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpmSampleGet(gpu: Handle, out: Option<&mut GpmSample>) -> Code {
    sample(gpu, None, out)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpmMigSampleGet(gpu: Handle, instance: u32, out: Option<&mut GpmSample>) -> Code {
    sample(gpu, Some(instance), out)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpmMetricsGet(request: Option<&mut GpmRequest>) -> Code {
    call(|state| {
        let request = request
            .filter(|request| request.version == 1)
            .ok_or(INVALID_ARGUMENT)?;
        let taken =
            |sample: Option<&GpmSample>| sample.and_then(|sample| sample.0).ok_or(INVALID_ARGUMENT);
        let ((gpu, instance, then), (same_gpu, same_instance, now)) =
            (taken(request.older)?, taken(request.newer)?);
        if (gpu, instance) != (same_gpu, same_instance) {
            return Err(INVALID_ARGUMENT);
        }
        let planted: String = state.of(gpu, "gpm")?;
        for metric in request.metrics.iter_mut().take(request.count as usize) {
            let mut pairs = planted
                .split_whitespace()
                .filter_map(|pair| pair.split_once(':'));
            let value = pairs.find(|(id, _)| id.parse() == Ok(metric.id));
            (metric.status, metric.value) =
                match value.and_then(|(_, value)| value.parse::<f64>().ok()) {
                    None => (NOT_SUPPORTED, 0.0),
                    // Samples that are too close, or in the wrong order, divide by zero.
                    Some(_) if now.saturating_duration_since(then) <= GPM_PERIOD => (0, f64::NAN),
                    Some(value) => (0, value + f64::from(instance.unwrap_or(0))),
                };
        }
        Ok(())
    })
}
