//! A Unix socket on which gRPC services answer the kubelet.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpukit_linux::{Context, file};
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::{JoinHandle, JoinSet};
use tonic::service::Routes;

use crate::stamp::Stamp;

const ACCEPT_RETRY: Duration = Duration::from_millis(200);

/// Dropping it closes the connections and removes the file.
pub struct Listener {
    path: PathBuf,
    stamp: Option<Stamp>,
    task: JoinHandle<()>,
}

impl Listener {
    /// Replaces whatever is at `path`.
    pub fn bind(path: PathBuf, routes: Routes) -> io::Result<Self> {
        let listener = file::optional(std::fs::remove_file(&path))
            .and_then(|_| UnixListener::bind(&path))
            .cannot("listen on", &path)?;
        Ok(Self {
            stamp: Stamp::of(&path),
            task: tokio::spawn(serve(listener, routes)),
            path,
        })
    }

    pub fn is_in_place(&self) -> bool {
        self.stamp.is_some() && self.stamp == Stamp::of(&self.path)
    }

    /// Its connections stay open.
    pub fn remove_file(&self) {
        if self.is_in_place() {
            // If this fails, the next plugin removes the file.
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.task.abort();
        self.remove_file();
    }
}

/// Dropping the future closes every connection at once. tonic's own accept loop cannot do that,
/// and spins while the process is out of file descriptors.
async fn serve(listener: UnixListener, routes: Routes) {
    let service = TowerToHyperService::new(routes);
    let http = http2::Builder::new(TokioExecutor::new());
    let mut connections = JoinSet::new();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                connections.spawn(http.serve_connection(TokioIo::new(stream), service.clone()));
            }
            Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
        }
        while connections.try_join_next().is_some() {}
    }
}

/// Whether some process listens at `path`.
pub async fn is_served(path: &Path) -> io::Result<bool> {
    let Err(error) = UnixStream::connect(path).await else {
        return Ok(true);
    };
    match error.kind() {
        // The server's backlog is full.
        io::ErrorKind::WouldBlock => Ok(true),
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => Ok(false),
        _ => Err(error).cannot("connect to", path),
    }
}
