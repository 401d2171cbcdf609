//! The `bpf` system call, as far as a cgroup's device programs need it.
#![allow(unsafe_code, reason = "neither std nor rustix has this system call")]

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::process::{Resource, Rlimit, setrlimit};

use super::filter::Instruction;

const PROG_LOAD: i32 = 5;
const OBJ_PIN: i32 = 6;
const OBJ_GET: i32 = 7;
const PROG_ATTACH: i32 = 8;
const PROG_DETACH: i32 = 9;
const PROG_GET_FD_BY_ID: i32 = 13;
const OBJ_GET_INFO_BY_FD: i32 = 15;
const PROG_QUERY: i32 = 16;

const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
const ALLOW_MULTI: u32 = 2;
const REPLACE: u32 = 4;
/// The kernel's limit for one cgroup.
const MAX_PROGRAMS: u32 = 64;

// Each of these is the start of one member of the kernel's `union bpf_attr`, without padding.

#[derive(Default)]
#[repr(C)]
struct Query {
    cgroup: i32,
    attach_type: u32,
    query_flags: u32,
    attach_flags: u32,
    ids: u64,
    count: u32,
    unused: u32,
    /// Some kernels write a revision here whatever size they are given.
    later_fields: [u64; 4],
}

#[repr(C)]
struct Load {
    program_type: u32,
    count: u32,
    instructions: u64,
    license: u64,
}

#[repr(C)]
struct Attach {
    cgroup: i32,
    program: i32,
    attach_type: u32,
    flags: u32,
    replaced: i32,
}

#[repr(C)]
struct Pin {
    path: u64,
    program: i32,
    flags: u32,
}

#[repr(C)]
struct GetInfo {
    program: i32,
    size: u32,
    info: u64,
}

/// The start of `struct bpf_prog_info`.
#[derive(Default)]
#[repr(C)]
struct Info {
    program_type: u32,
    id: u32,
    tag: [u8; 8],
    compiled_size: u32,
    size: u32,
    compiled: u64,
    instructions: u64,
}

/// # Safety
/// `T` is the attribute of `command`, and each address in it is of live memory that is as large
/// as the attribute says, and writable if the command writes there.
unsafe fn bpf<T>(command: i32, attribute: &mut T) -> io::Result<i32> {
    // SAFETY: the kernel touches `attribute`, and the memory that the caller vouches for.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attribute, size_of::<T>()) };
    let result = i32::try_from(result).ok().filter(|result| *result >= 0);
    result.ok_or_else(io::Error::last_os_error)
}

fn at_pin(command: i32, path: &Path, program: i32) -> io::Result<i32> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut pin = Pin {
        path: path.as_ptr() as u64,
        program,
        flags: 0,
    };
    // SAFETY: both commands on pins only read the string, which outlives the call.
    unsafe { bpf(command, &mut pin) }
}

fn length(count: usize) -> io::Result<u32> {
    u32::try_from(count).map_err(io::Error::other)
}

/// The device programs of one cgroup, without those that it inherits.
pub(super) struct Attached {
    pub(super) ids: Vec<u32>,
    pub(super) flags: u32,
}

pub(super) fn attached(cgroup: &File) -> io::Result<Attached> {
    let mut ids = vec![0_u32; MAX_PROGRAMS as usize];
    let mut query = Query {
        cgroup: cgroup.as_raw_fd(),
        attach_type: ATTACH_CGROUP_DEVICE,
        ids: ids.as_mut_ptr() as u64,
        count: MAX_PROGRAMS,
        ..Query::default()
    };
    // SAFETY: `ids` has room for `count` numbers, and outlives the call.
    unsafe { bpf(PROG_QUERY, &mut query) }?;
    ids.truncate(query.count as usize);
    let flags = query.attach_flags;
    Ok(Attached { ids, flags })
}

pub(super) struct Program(OwnedFd);

impl Program {
    pub(super) fn by_id(mut id: u32) -> io::Result<Self> {
        // SAFETY: the attribute holds no address, and the result is a new descriptor.
        Ok(Self(unsafe {
            OwnedFd::from_raw_fd(bpf(PROG_GET_FD_BY_ID, &mut id)?)
        }))
    }

    pub(super) fn load(instructions: &[Instruction]) -> io::Result<Self> {
        // Before Linux 5.11, programs count against this limit, together with all other programs of
        // root.
        let (current, maximum) = (None, None);
        let _ = setrlimit(Resource::Memlock, Rlimit { current, maximum });
        let mut load = Load {
            program_type: PROG_TYPE_CGROUP_DEVICE,
            count: length(instructions.len())?,
            instructions: instructions.as_ptr() as u64,
            license: c"Apache-2.0".as_ptr() as u64,
        };
        // SAFETY: the kernel only reads the slice and the string. The result is a new descriptor.
        Ok(Self(unsafe {
            OwnedFd::from_raw_fd(bpf(PROG_LOAD, &mut load)?)
        }))
    }

    pub(super) fn pinned_at(path: &Path) -> io::Result<Self> {
        let fd = at_pin(OBJ_GET, path, 0)?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// Takes the place of the program that is pinned at `path`, in one step.
    pub(super) fn pin_over(&self, path: &Path) -> io::Result<()> {
        // The file system takes no dot in a name.
        let temporary = path.with_file_name(format!("gpukit-{}", self.id()?));
        at_pin(OBJ_PIN, &temporary, self.0.as_raw_fd())?;
        fs::rename(&temporary, path).inspect_err(|_| drop(fs::remove_file(&temporary)))
    }

    pub(super) fn id(&self) -> io::Result<u32> {
        Ok(self.copy_into(&mut [])?.id)
    }

    /// Empty if the kernel will not show them.
    pub(super) fn instructions(&self) -> io::Result<Vec<Instruction>> {
        let size = self.copy_into(&mut [])?.size as usize;
        let mut instructions = vec![Instruction::default(); size / size_of::<Instruction>()];
        if self.copy_into(&mut instructions)?.instructions == 0 {
            instructions.clear();
        }
        Ok(instructions)
    }

    fn copy_into(&self, instructions: &mut [Instruction]) -> io::Result<Info> {
        let mut info = Info {
            size: length(size_of_val(instructions))?,
            instructions: instructions.as_mut_ptr() as u64,
            ..Info::default()
        };
        let mut get = GetInfo {
            program: self.0.as_raw_fd(),
            size: length(size_of::<Info>())?,
            info: &raw mut info as u64,
        };
        // SAFETY: both sizes are those of the memory they describe, and any bytes are a valid
        // `Info` or `Instruction`.
        unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut get) }?;
        Ok(info)
    }

    /// Takes the place of `old`, which was attached with `flags`.
    pub(super) fn replace(&self, old: &Self, cgroup: &File, flags: u32) -> io::Result<()> {
        if flags & ALLOW_MULTI == 0 {
            // Such a cgroup has one program, which attaching replaces.
            return self.change(PROG_ATTACH, cgroup, flags, None);
        }
        match self.change(PROG_ATTACH, cgroup, ALLOW_MULTI | REPLACE, Some(old)) {
            // Before Linux 5.6. While both are attached, a device must pass both.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                self.attach(cgroup)?;
                old.detach(cgroup)
            }
            replaced => replaced,
        }
    }

    /// Attaches it beside the programs that are there. A device must pass all of them.
    pub(super) fn attach(&self, cgroup: &File) -> io::Result<()> {
        self.change(PROG_ATTACH, cgroup, ALLOW_MULTI, None)
    }

    pub(super) fn detach(&self, cgroup: &File) -> io::Result<()> {
        self.change(PROG_DETACH, cgroup, 0, None)
    }

    fn change(
        &self,
        command: i32,
        cgroup: &File,
        flags: u32,
        old: Option<&Self>,
    ) -> io::Result<()> {
        let mut attach = Attach {
            cgroup: cgroup.as_raw_fd(),
            program: self.0.as_raw_fd(),
            attach_type: ATTACH_CGROUP_DEVICE,
            flags,
            replaced: old.map_or(0, |old| old.0.as_raw_fd()),
        };
        // SAFETY: the attribute holds no address.
        unsafe { bpf(command, &mut attach) }.map(drop)
    }
}
