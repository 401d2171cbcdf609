//! Device programs for cgroup v2, which decide on our devices first and leave the rest to others.

use std::io;

use super::CharDevice;

/// The kernel's `struct bpf_insn`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub(super) struct Instruction {
    code: u8,
    /// The destination and the source, in four bits each.
    registers: u8,
    offset: i16,
    value: i32,
}

const LOAD_WORD: u8 = 0x61;
const LOAD_ADDRESS: u8 = 0x18;
const AND: u8 = 0x57;
const OR_REGISTER: u8 = 0x4f;
const SHIFT_LEFT: u8 = 0x67;
const SET: u8 = 0xb7;
const JUMP: u8 = 0x05;
const JUMP_IF_EQUAL: u8 = 0x15;
const JUMP_UNLESS_EQUAL: u8 = 0x55;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

/// Offsets in the program's argument, which register 1 points to.
const ACCESS_AND_TYPE: i16 = 0;
const MAJOR: i16 = 4;
const MINOR: i16 = 8;
const CHARACTER_DEVICE: i32 = 2;
const ALLOWED: i32 = 1;
const DENIED: i32 = 0;
const MINOR_BITS: i32 = 20;
/// Only the kernel may use this register. It does when it hides a program's constants.
const BLINDING_REGISTER: u8 = 11;

fn instruction(code: u8, (to, from): (u8, u8), offset: i16, value: i32) -> Instruction {
    let registers = if cfg!(target_endian = "little") {
        from << 4 | to
    } else {
        to << 4 | from
    };
    Instruction {
        code,
        registers,
        offset,
        value,
    }
}

/// A program that allows `devices`, and leaves every other to `old`. Jumps are relative, and
/// register 1 is left alone, so `old` runs as it did.
pub(super) fn widen(old: &[Instruction], devices: &[CharDevice]) -> io::Result<Vec<Instruction>> {
    let is_blinded = |registers: u8| [registers >> 4, registers & 0xf].contains(&BLINDING_REGISTER);
    if old.is_empty() || old.iter().any(|step| is_blinded(step.registers)) {
        let cause = "the kernel does not show its program, as with net.core.bpf_jit_harden=2";
        return Err(io::Error::other(cause));
    }
    // The kernel rewrites the operands of these instructions when it loads them, so a dump cannot
    // be loaded again.
    if (old.iter()).any(|step| [CALL, LOAD_ADDRESS].contains(&step.code)) {
        return Err(io::Error::other(
            "its program uses maps or calls, and cannot be copied",
        ));
    }
    decide_first(devices, ALLOWED, old)
}

/// A program that refuses `devices` and nothing else.
pub(super) fn deny(devices: &[CharDevice]) -> io::Result<Vec<Instruction>> {
    decide_first(devices, DENIED, &exit_with(ALLOWED))
}

fn exit_with(verdict: i32) -> [Instruction; 2] {
    [
        instruction(SET, (0, 0), 0, verdict),
        instruction(EXIT, (0, 0), 0, 0),
    ]
}

fn decide_first(
    devices: &[CharDevice],
    verdict: i32,
    rest: &[Instruction],
) -> io::Result<Vec<Instruction>> {
    let too_large = |_| io::Error::other("there are too many devices, or a number is too large");
    let count = i16::try_from(devices.len() + 7).map_err(too_large)? - 7;
    let mut program = vec![
        instruction(LOAD_WORD, (2, 1), ACCESS_AND_TYPE, 0),
        instruction(AND, (2, 0), 0, 0xffff),
        instruction(JUMP_UNLESS_EQUAL, (2, 0), count + 7, CHARACTER_DEVICE),
        instruction(LOAD_WORD, (2, 1), MAJOR, 0),
        instruction(SHIFT_LEFT, (2, 0), 0, MINOR_BITS),
        instruction(LOAD_WORD, (3, 1), MINOR, 0),
        instruction(OR_REGISTER, (2, 3), 0, 0),
    ];
    for (device, to_verdict) in devices.iter().zip((1..=count).rev()) {
        let number = u64::from(device.major) << MINOR_BITS | u64::from(device.minor);
        let number = i32::try_from(number).map_err(too_large)?;
        program.push(instruction(JUMP_IF_EQUAL, (2, 0), to_verdict, number));
    }
    program.push(instruction(JUMP, (0, 0), 2, 0));
    program.extend(exit_with(verdict));
    program.extend(rest);
    Ok(program)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_cannot_be_copied_is_refused() {
        let devices = [CharDevice {
            major: 195,
            minor: 0,
        }];
        let exit = instruction(EXIT, (0, 0), 0, 0);
        let blinded = instruction(SET, (BLINDING_REGISTER, 0), 0, 7);
        let call = instruction(CALL, (0, 0), 0, 7);
        for (old, word) in [
            (&[][..], "bpf_jit_harden"),
            (&[blinded, exit], "bpf_jit_harden"),
            (&[call, exit], "calls"),
        ] {
            assert!(widen(old, &devices).unwrap_err().to_string().contains(word));
        }
    }
}
