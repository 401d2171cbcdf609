//! Asks Windows, through WSL2's `libdxcore`, which driver each GPU uses.
#![expect(unsafe_code, reason = "this is libdxcore's C interface")]

use std::ffi::c_void;
use std::path::PathBuf;
use std::ptr::null_mut;

use gpukit_model::{ErrorKind, Problem, Result};
use libloading::Library;
use serde::{Deserialize, Serialize};

use crate::protocol::Request;
use crate::session::Session;

const MAX_ADAPTERS: usize = 256;
/// Windows' `MAX_PATH`. A character has four bytes here.
const MAX_PATH: usize = 260;
const WITH_COMPUTE_ONLY: u64 = 1;
const QUERY_DRIVER_MODEL: u32 = 13;
const QUERY_REGISTRY: u32 = 48;
const DRIVER_STORE_PATH: u32 = 2;
/// WDDM 2.7. Older drivers have no files for Linux.
const OLDEST_DRIVER_MODEL: u32 = 2700;
const STATUS_DONE: u32 = 0;

/// The worker must have been started on `libdxcore`.
#[derive(Serialize, Deserialize)]
pub struct ListDriverStores;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Adapter {
    handle: u32,
    unused: [u32; 4],
}

/// The argument of `D3DKMTEnumAdapters3`. That of `D3DKMTEnumAdapters2` is its `list`.
#[repr(C)]
struct Enumeration {
    filter: u64,
    list: AdapterList,
}

#[repr(C)]
struct AdapterList {
    count: u32,
    adapters: *mut Adapter,
}

#[repr(C)]
struct Query {
    handle: u32,
    kind: u32,
    data: *mut c_void,
    size: u32,
}

#[repr(C, align(8))]
struct RegistryQuery {
    key: u32,
    /// Flags, a value's name and type, and the physical adapter.
    unused: [u32; MAX_PATH + 3],
    output_size: u32,
    status: u32,
    /// Windows counts the first two as part of the struct.
    output: [u32; MAX_PATH + 2],
}

const REGISTRY_QUERY_SIZE: usize = size_of::<RegistryQuery>() - 4 * MAX_PATH;
const _: () = assert!(REGISTRY_QUERY_SIZE == 1072 && size_of::<Adapter>() == 20);

struct Dxcore<'a>(&'a Library);

impl Request for ListDriverStores {
    /// In the order of the adapters, of every vendor.
    type Reply = Vec<PathBuf>;

    fn answer(self, session: &Session) -> Result<Self::Reply> {
        let dxcore = Dxcore(session.load("run `wsl --update` in Windows")?);
        let adapters = dxcore.adapters("D3DKMTEnumAdapters3", true);
        let adapters = adapters.or_else(|| dxcore.adapters("D3DKMTEnumAdapters2", false));
        let adapters = adapters.ok_or_else(|| {
            let remedy = "run `wsl --update` and `wsl --shutdown` in Windows";
            Problem::new("Windows does not list its GPUs", remedy)
                .with_kind(ErrorKind::DriverUnavailable)
        })?;
        // The handles are closed when the worker ends.
        let stores = adapters.iter().filter_map(|it| dxcore.store_of(it.handle));
        Ok(stores.collect())
    }
}

impl Dxcore<'_> {
    /// `None` if the function is missing or fails.
    fn call<T>(&self, name: &str, argument: &mut T) -> Option<()> {
        // SAFETY: each function takes a pointer to the struct that its caller here passes. Every
        // pointer in that struct is to as many bytes or entries as it states, and none is kept.
        let function = unsafe { self.0.get::<extern "C" fn(*mut T) -> i32>(name.as_bytes()) };
        (function.ok()?(argument) == 0).then_some(())
    }

    fn adapters(&self, function: &str, takes_filter: bool) -> Option<Vec<Adapter>> {
        let list = |count, adapters| {
            let mut argument = Enumeration {
                filter: WITH_COMPUTE_ONLY,
                list: AdapterList { count, adapters },
            };
            match takes_filter {
                true => self.call(function, &mut argument)?,
                false => self.call(function, &mut argument.list)?,
            }
            usize::try_from(argument.list.count).ok()
        };
        let mut adapters = vec![Adapter::default(); list(0, null_mut())?.min(MAX_ADAPTERS)];
        if !adapters.is_empty() {
            let count = list(adapters.len().try_into().ok()?, adapters.as_mut_ptr())?;
            adapters.truncate(count);
        }
        Some(adapters)
    }

    fn query<T>(&self, handle: u32, kind: u32, data: &mut T, size: usize) -> Option<()> {
        let mut query = Query {
            handle,
            kind,
            data: std::ptr::from_mut(data).cast(),
            size: size.min(size_of::<T>()).try_into().ok()?,
        };
        self.call("D3DKMTQueryAdapterInfo", &mut query)
    }

    fn store_of(&self, handle: u32) -> Option<PathBuf> {
        let mut model = 0;
        self.query(handle, QUERY_DRIVER_MODEL, &mut model, size_of::<u32>())?;
        if model < OLDEST_DRIVER_MODEL {
            return None;
        }
        let ask = |output_size: u32| {
            let mut query = RegistryQuery {
                key: DRIVER_STORE_PATH,
                unused: [0; _],
                output_size,
                status: STATUS_DONE,
                output: [0; _],
            };
            let room = usize::try_from(output_size)
                .ok()
                .filter(|it| *it <= 4 * MAX_PATH)?;
            self.query(
                handle,
                QUERY_REGISTRY,
                &mut query,
                REGISTRY_QUERY_SIZE + room,
            )?;
            Some(query)
        };
        let answer = ask(ask(0)?.output_size).filter(|it| it.status == STATUS_DONE)?;
        let characters = answer.output.into_iter().take_while(|it| *it != 0);
        let path: String = characters.map(char::from_u32).collect::<Option<_>>()?;
        Some(PathBuf::from(path)).filter(|path| path.is_absolute())
    }
}
