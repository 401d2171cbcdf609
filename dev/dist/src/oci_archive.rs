//! Writes a one-layer OCI image as an archive. The same input gives the same bytes.

use std::io;

use serde_json::{Value, json};

use crate::Arch;
use crate::files::Files;
use crate::tools::sha256;

const MEDIA_TYPE: &str = "application/vnd.oci.image";

/// Returns its descriptor.
fn add_blob(files: &mut Files, kind: &str, bytes: impl Into<Vec<u8>>) -> Value {
    let bytes = bytes.into();
    let descriptor = json!({
        "mediaType": format!("{MEDIA_TYPE}.{kind}"),
        "digest": format!("sha256:{}", sha256(&bytes)),
        "size": bytes.len(),
    });
    files.add_data(blob_path(&descriptor), bytes);
    descriptor
}

fn blob_path(descriptor: &Value) -> String {
    let digest = descriptor["digest"].as_str().unwrap_or_default();
    format!("blobs/{}", digest.replace(':', "/"))
}

/// `settings` is the `config` object of the image's configuration.
pub(crate) fn archive(
    name: &str,
    arch: Arch,
    root: &Files,
    settings: &Value,
) -> io::Result<Vec<u8>> {
    let mut files = Files::default();
    let layer = add_blob(&mut files, "layer.v1.tar", root.tar()?);
    let config = json!({
        "architecture": arch.name(),
        "os": "linux",
        "config": settings,
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
    });
    let config = add_blob(&mut files, "config.v1+json", config.to_string());
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": format!("{MEDIA_TYPE}.manifest.v1+json"),
        "config": config,
        "layers": [layer],
    });
    let mut manifest = add_blob(&mut files, "manifest.v1+json", manifest.to_string());
    manifest["annotations"] = json!({
        "io.containerd.image.name": name,
        "org.opencontainers.image.ref.name": name,
    });
    let index = json!({"schemaVersion": 2, "manifests": [manifest]});
    files.add_data("index.json", index.to_string());
    files.add_data("oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#);
    // Docker's classic image store reads only this.
    let for_docker = json!([{
        "Config": blob_path(&config),
        "RepoTags": [name],
        "Layers": [blob_path(&layer)],
    }]);
    files.add_data("manifest.json", for_docker.to_string());
    files.tar()
}
