//! How a GPU behaves under the stand-in `libcuda`.

#[derive(Clone, Debug, PartialEq)]
pub struct Cuda {
    pub fault: CudaFault,
    /// In GB/s, to and from the host.
    pub host_rate: f64,
    /// In GB/s, to another GPU. With 0 it reaches none.
    pub peer_rate: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CudaFault {
    None,
    NoStart,
    /// One thread of multiprocessor 1 gets one bit of one operation wrong.
    WrongResult,
    IdleMultiprocessor,
    /// One bit near the end of the memory stays 0.
    StuckBit,
    WrongUpload,
    WrongDownload,
    /// Of those that it sends.
    WrongPeerCopy,
    Hang,
    Crash,
}

impl Default for Cuda {
    fn default() -> Self {
        Self {
            fault: CudaFault::None,
            host_rate: 25.0,
            peer_rate: 240.0,
        }
    }
}
