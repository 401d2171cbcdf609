//! What each XID and SXID means for the device.
//!
//! The classes follow the immediate actions in NVIDIA's Xid catalogue
//! (<https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html>). Where that says to
//! restart the application, the class is `Harmless` if an application can cause the error.

use gpukit_node::faults::{Action, DOUBLE_BIT_ERROR};

/// What the driver says of an SXID.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Severity {
    Fatal,
    NonFatal,
    Unknown,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    /// An application's fault, or a notice.
    Harmless,
    /// Degraded until the quiet period has passed.
    Warning,
    /// Degraded until the driver no longer asks for the IMEX domain to be recovered.
    ImexDown,
    /// Unhealthy until the quiet period has passed.
    Transient,
    /// Unhealthy until the action has been taken.
    Fatal(Action),
}

use Class::{Harmless, Transient, Warning};
const RESET: Class = Class::Fatal(Action::ResetGpu);
const REBOOT: Class = Class::Fatal(Action::Reboot);
const INSPECT: Class = Class::Fatal(Action::InspectHardware);

pub(crate) const OFF_THE_BUS: u32 = 79;
pub(crate) const RECOVERY_ACTION: u32 = 154;

/// Stands in for the text of an NVML event when the kernel's line will never be seen.
pub(crate) const NO_DETAILS: &str = "the kernel log cannot be read";

/// The highest code in each block of a thousand SXIDs, as of driver 595.
const LAST_SXIDS: [u32; 21] = [
    10010, 11047, 12051, 13008, 14018, 15020, 16003, 17008, 18020, 19084, 20038, 21010, 22013,
    23017, 24010, 25010, 26008, 27007, 28005, 29006, 30006,
];

/// Whether the class depends on the kernel's line, which NVML's events lack.
pub(crate) fn needs_text(code: u32) -> bool {
    matches!(code, 144..=150 | RECOVERY_ACTION)
}

/// `text` is what follows the code in the kernel's line. For NVML's event it is empty, and
/// where the class depends on it, the event is harmless and the line decides. An unknown code or
/// word counts as a fault.
pub(crate) fn xid(code: u32, text: &str) -> (Class, &'static str) {
    match code {
        8 | 43 | 174 => (Harmless, "an application's work was stopped"),
        11 | 25 | 32 | 69 | 80 => (Harmless, "an application sent bad commands"),
        13 => (Harmless, "an application caused an exception"),
        31 => (Harmless, "an application used a bad address"),
        45 => (
            Harmless,
            "work was cancelled after a signal or an earlier error",
        ),
        60 | 68 | 82..=84 | 86 | 88 | 89 | 96..=105 | 139 | 142 => {
            (Harmless, "a video or image engine failed a job")
        }
        63 => (Harmless, "bad memory was marked for replacement"),
        78 => (Harmless, "a vGPU could not start"),
        106 | 107 => (Harmless, "a test message"),
        137 => (
            Harmless,
            "an application made a forbidden access over NVLink",
        ),
        141 => (Harmless, "an error on CUDA's fast path"),
        152 | 153 => (Harmless, "the deep learning accelerator failed a job"),
        162 | 163 => (Harmless, "power smoothing was switched on or off"),
        171 | 172 => (Harmless, "details of an XID 48"),

        37 | 38 => (Warning, "a firmware error"),
        44 => (Warning, "a fault while switching contexts"),
        66 | 67 => (Warning, "the driver made a forbidden access"),
        92 => (Warning, "many corrected memory errors"),
        93 => (Warning, "the InfoROM is written too often"),
        94 => (Warning, "a memory error, confined to one application"),
        // NVIDIA advises a reset, but applications cause it too, and its device plugin ignores it.
        109 => (Warning, "a context switch timed out"),
        121 => (Warning, "corrected errors on the link to the CPU"),
        157 | 161 => (Warning, "a faulty unit has no spare to replace it"),
        160 => (Warning, "a memory channel was marked for replacement"),
        164 | 165 => (Warning, "the power smoothing circuit is wearing out"),
        176 => (Warning, "many corrected errors on the PCIe link"),

        39..=41 | 70..=72 | 75..=77 | 85 | 126..=135 => (Transient, "a copy engine failed"),
        166 | 170 => (Transient, "an error in the encryption of an NVLink"),
        168 => (Transient, "the GPU has less memory than it should"),
        159 => (Transient, "a request failed on the link to the CPU"),

        46 | 158 => (RESET, "the GPU stopped responding"),
        DOUBLE_BIT_ERROR => (RESET, "a double-bit memory error"),
        61 | 62 | 169 => (RESET, "a microcontroller halted"),
        64 => (RESET, "bad memory could not be replaced"),
        74 | 155 => (RESET, "an NVLink failed"),
        95 => (RESET, "a memory error that could not be confined"),
        110 => (RESET, "a security fault"),
        119 => (RESET, "the GPU's system processor did not answer"),
        120 => (RESET, "the GPU's system processor failed"),
        136 => (RESET, "a link could not be trained"),
        140 => (RESET, "a memory error that the driver could not handle"),
        143 => (RESET, "the GPU failed to start"),
        156 => (RESET, "a faulty unit waits to be replaced by a spare"),
        167 => (RESET, "a fatal timeout on the PCIe link"),
        173 => (RESET, "the link to the CPU has failed"),
        175 => (RESET, "the memory subsystem has failed"),
        OFF_THE_BUS => (REBOOT, "the GPU has fallen off the bus"),
        151 => (REBOOT, "encryption keys could not be renewed"),
        54 => (INSPECT, "a power cable is not connected"),

        // A line may start with the name of a process, which its owner chooses. The driver's own
        // words come after it, so both of these search from the end.
        144..=150 => match text
            .rsplit(' ')
            .find(|word| matches!(*word, "Fatal" | "Nonfatal"))
        {
            Some("Fatal") => (RESET, "a fatal NVLink error"),
            None if !text.is_empty() => (Transient, "an NVLink error of unknown severity"),
            _ => (Harmless, "an NVLink error"),
        },
        RECOVERY_ACTION => match asked_recovery(text) {
            Some(0) => (Harmless, "the driver asks for no recovery"),
            Some(1 | 4 | 6) => (RESET, "the driver asks for a reset"),
            Some(2 | 7) => (REBOOT, "the driver asks for a reboot"),
            Some(3) => (
                Transient,
                "the driver asks for traffic between GPUs to stop",
            ),
            Some(5) => (
                Class::ImexDown,
                "the driver asks for the IMEX domain to be recovered; see nvidia-imex",
            ),
            Some(_) => (
                RESET,
                "the driver asks for a recovery that gpukit does not know",
            ),
            None if text.is_empty() => (Harmless, "the driver's advice on recovery has changed"),
            None => (
                Transient,
                "the driver's advice on recovery has changed, and cannot be read",
            ),
        },
        _ => (Transient, "an error that gpukit does not know"),
    }
}

/// From `GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)`.
pub(crate) fn asked_recovery(text: &str) -> Option<u32> {
    let (_, action) = text.rsplit_once(" to 0x")?;
    u32::from_str_radix(action.split(' ').next()?, 16).ok()
}

/// An SXID affects every GPU, so only what the driver or NVIDIA's list calls fatal takes them away.
pub(crate) fn sxid(code: u32, severity: Severity) -> (Class, &'static str) {
    let always_fatal = matches!(code, 12020 | 22003 | 22011 | 23001..=23017);
    let is_known = (LAST_SXIDS.iter()).any(|last| (last - last % 1000..=*last).contains(&code));
    match code {
        _ if severity == Severity::Fatal || always_fatal => (REBOOT, "a fatal NVSwitch error"),
        _ if severity == Severity::Unknown => (Transient, "an NVSwitch error of unknown severity"),
        _ if !is_known => (Warning, "an NVSwitch error that gpukit does not know"),
        // If the link stays down, a fatal error follows.
        11004 | 12028 | 19084 => (Warning, "traffic on an NVLink has stalled"),
        _ => (Harmless, "an NVSwitch error that is not fatal"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_nvidias_device_plugin_ignores_takes_no_gpu_away() {
        for code in [13, 31, 43, 45, 68, 109] {
            assert!(matches!(xid(code, "").0, Harmless | Warning), "{code}");
        }
    }

    #[test]
    fn nothing_that_a_newer_driver_adds_is_harmless() {
        let action = |to: u32| xid(154, &format!("from 0x0 (None) to {to:#x} (New)")).0;
        assert_eq!(
            [5, 6, 7, 8, u32::MAX].map(action),
            [Class::ImexDown, RESET, REBOOT, RESET, RESET]
        );
        assert_eq!([167, 173, 175].map(|code| xid(code, "").0), [RESET; 3]);
        for (code, text) in [
            (177, ""),
            (u32::MAX, ""),
            (149, "NETIR Severe"),
            (154, "new wording"),
            (154, NO_DETAILS),
        ] {
            assert_eq!(xid(code, text).0, Transient, "{code} {text}");
        }
        for (code, severity, expected) in [
            (22013, Severity::NonFatal, Harmless),
            (22014, Severity::NonFatal, Warning),
            (31001, Severity::NonFatal, Warning),
            (22013, Severity::Unknown, Transient),
        ] {
            assert_eq!(sxid(code, severity).0, expected, "{code}");
        }
    }

    #[test]
    fn the_drivers_words_decide_and_a_process_name_does_not() {
        let changed = "GPU recovery action changed from";
        for (code, text, expected) in [
            (149, "NETIR_LINK_EVT  Fatal   XC0 i0 Link 01".into(), RESET),
            (
                145,
                "pid=7, name=a Fatal b, RLW_REMAP Nonfatal XC0".into(),
                Harmless,
            ),
            (
                154,
                format!("{changed} 0x0 (None) to 0x4 (Drain and Reset)"),
                RESET,
            ),
            (
                154,
                format!("{changed} 0x1 (GPU Reset Required) to 0x2 (Reboot)"),
                REBOOT,
            ),
            (
                154,
                format!("name= to 0x2 , {changed} 0x3 (Drain P2P) to 0x0 (None)"),
                Harmless,
            ),
            (154, String::new(), Harmless),
        ] {
            assert_eq!(xid(code, &text).0, expected, "{text}");
        }
    }
}
