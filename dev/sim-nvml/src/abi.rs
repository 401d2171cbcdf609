//! NVML's return codes, and its ways of passing values.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

pub(crate) type Code = u32;
pub(crate) type Result<T = ()> = std::result::Result<T, Code>;

pub(crate) const UNINITIALIZED: Code = 1;
pub(crate) const INVALID_ARGUMENT: Code = 2;
pub(crate) const NOT_SUPPORTED: Code = 3;
pub(crate) const NO_PERMISSION: Code = 4;
pub(crate) const NOT_FOUND: Code = 6;
pub(crate) const INSUFFICIENT_SIZE: Code = 7;
pub(crate) const DRIVER_NOT_LOADED: Code = 9;
pub(crate) const TIMEOUT: Code = 10;
pub(crate) const LIBRARY_NOT_FOUND: Code = 12;
pub(crate) const FUNCTION_NOT_FOUND: Code = 13;
pub(crate) const GPU_IS_LOST: Code = 15;
pub(crate) const RESET_REQUIRED: Code = 16;
pub(crate) const OPERATING_SYSTEM: Code = 17;
pub(crate) const LIB_RM_VERSION_MISMATCH: Code = 18;
pub(crate) const IN_USE: Code = 19;
pub(crate) const INSUFFICIENT_RESOURCES: Code = 23;
pub(crate) const ARGUMENT_VERSION_MISMATCH: Code = 25;
pub(crate) const DEPRECATED: Code = 26;
pub(crate) const UNKNOWN: Code = 999;

/// A pointer through which a result is returned. It may be null.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

pub(crate) fn put<T>(out: Out<T>, value: T) -> Result {
    out.ok_or(INVALID_ARGUMENT)?.write(value);
    Ok(())
}

/// A versioned struct starts with its size, and its version in the top byte.
pub(crate) fn check_version<T>(given: u32, version: u32) -> Result {
    let is_right = given as usize == size_of::<T>() | (version as usize) << 24;
    is_right.then_some(()).ok_or(ARGUMENT_VERSION_MISMATCH)
}

/// Memory that the C caller offers for a list or a string. Only C makes these.
#[repr(transparent)]
pub(crate) struct Buffer<T>(*mut T);

impl<T: Copy> Buffer<T> {
    pub(crate) fn fill(self, capacity: u32, values: &[T]) -> Result {
        if self.0.is_null() {
            return Err(INVALID_ARGUMENT);
        }
        if values.len() > capacity as usize {
            return Err(INSUFFICIENT_SIZE);
        }
        // SAFETY: by NVML's contract the caller has room for `capacity` values.
        unsafe { self.0.copy_from(values.as_ptr(), values.len()) };
        Ok(())
    }
}

impl<T> Buffer<T> {
    /// The `count` values that the caller has filled in, and wants completed.
    pub(crate) fn edit(self, count: usize, change: impl FnMut(&mut T)) -> Result {
        if self.0.is_null() {
            return Err(INVALID_ARGUMENT);
        }
        // SAFETY: by NVML's contract the caller has set `count` values, and waits for us.
        let values = unsafe { std::slice::from_raw_parts_mut(self.0, count) };
        values.iter_mut().for_each(change);
        Ok(())
    }
}

impl<T: Copy> Buffer<T> {
    /// For a function whose caller must know how much room is needed, or may pass null to ask.
    pub(crate) fn list(self, count: Out<u32>, values: &[T]) -> Result {
        let length = values.len().try_into().or(Err(UNKNOWN))?;
        put(count, length)?;
        match self.0.is_null() {
            true => Ok(()),
            false => self.fill(length, values),
        }
    }
}

impl Buffer<u8> {
    pub(crate) fn text(self, capacity: u32, text: &str) -> Result {
        self.fill(capacity, format!("{text}\0").as_bytes())
    }
}

/// A string from the C caller. Only C makes these.
#[repr(transparent)]
pub(crate) struct Text(*const c_char);

impl Text {
    pub(crate) fn get(&self) -> Result<&str> {
        if self.0.is_null() {
            return Err(INVALID_ARGUMENT);
        }
        // SAFETY: by NVML's contract the string ends in NUL and outlives the call.
        unsafe { CStr::from_ptr(self.0) }
            .to_str()
            .or(Err(INVALID_ARGUMENT))
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: Code) -> *const c_char {
    match code {
        0 => c"Success",
        UNINITIALIZED => c"Uninitialized",
        INVALID_ARGUMENT => c"Invalid Argument",
        NOT_SUPPORTED => c"Not Supported",
        NOT_FOUND => c"Not Found",
        INSUFFICIENT_SIZE => c"Insufficient Size",
        DRIVER_NOT_LOADED => c"Driver Not Loaded",
        TIMEOUT => c"Timeout",
        IN_USE => c"In use by another client",
        INSUFFICIENT_RESOURCES => c"Insufficient Resources",
        GPU_IS_LOST => c"GPU is lost",
        LIB_RM_VERSION_MISMATCH => c"Driver/library version mismatch",
        _ => c"Unknown Error",
    }
    .as_ptr()
}
