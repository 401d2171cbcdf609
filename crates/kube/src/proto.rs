//! The code generated from proto/, and the connection that its clients use.

use std::error::Error;
use std::io;
use std::path::Path;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

pub mod cri {
    tonic::include_proto!("runtime.v1");
}

pub mod device_plugin {
    tonic::include_proto!("v1beta1");

    pub const VERSION: &str = "v1beta1";
    pub use gpukit_grant::kubelet::DEVICE_PLUGINS as DIRECTORY;
    pub const KUBELET_SOCKET: &str = "/var/lib/kubelet/device-plugins/kubelet.sock";
}

pub mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}

pub mod dra_health {
    tonic::include_proto!("v1alpha1");
}

pub mod plugin_registration {
    tonic::include_proto!("pluginregistration");
}

pub mod nri {
    tonic::include_proto!("nri.pkg.api.v1alpha1");
}

pub mod pod_resources {
    tonic::include_proto!("v1");
}

pub mod ttrpc {
    tonic::include_proto!("ttrpc");
}

const CALL_TIMEOUT: Duration = Duration::from_secs(5);

/// Clients accept messages of up to 4 MiB, which is tonic's default.
pub async fn connect(socket: &Path) -> io::Result<Channel> {
    let socket = socket.to_owned();
    let connector = tower::service_fn(move |_| {
        let socket = socket.clone();
        async { UnixStream::connect(socket).await.map(TokioIo::new) }
    });
    // The host becomes `:authority`, for which some servers refuse a socket's path.
    let endpoint = Endpoint::from_static("http://localhost");
    let channel = endpoint.connect_with_connector(connector).await;
    channel.map_err(|error| root_cause(&error))
}

/// Makes one call on a new connection. If the server fails it, the error is the server's message.
pub(crate) async fn call<T, F>(socket: &Path, send: impl FnOnce(Channel) -> F) -> io::Result<T>
where
    F: Future<Output = tonic::Result<tonic::Response<T>>>,
{
    let exchange = async {
        match send(connect(socket).await?).await {
            Ok(response) => Ok(response.into_inner()),
            Err(status) if status.source().is_some() => Err(root_cause(&status)),
            Err(status) if status.message().is_empty() => Err(io::Error::other(status)),
            Err(status) => Err(io::Error::other(status.message())),
        }
    };
    let answer = tokio::time::timeout(CALL_TIMEOUT, exchange).await;
    answer.unwrap_or_else(|_| {
        let cause = format!("no answer within {} s", CALL_TIMEOUT.as_secs());
        Err(io::Error::new(io::ErrorKind::TimedOut, cause))
    })
}

/// tonic's own errors say no more than "transport error".
fn root_cause(mut error: &(dyn Error + 'static)) -> io::Error {
    while let Some(source) = error.source() {
        error = source;
    }
    let kind = (error.downcast_ref()).map_or(io::ErrorKind::Other, io::Error::kind);
    io::Error::new(kind, error.to_string())
}
