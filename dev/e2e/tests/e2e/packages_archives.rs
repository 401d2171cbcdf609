//! The plain archive and the packed chart.

use std::path::Path;
use std::process::Command;

use gpukit_dist::{Arch, Package, VERSION, archives, licences};
use gpukit_e2e::*;

use crate::common::assert_has;

#[test]
fn the_plain_archive_serves_a_node() {
    sandboxed(Sandbox::plain().suite(Part::Forky).clean_root(), || {
        let package = Package {
            arch: Arch::HOST,
            version: VERSION,
            programs: build_product(),
            describer: &build_product().join("gpukit"),
            licences: licences::LEFT_OUT,
            gzip_level: 1,
        };
        let archive = package.archive(Path::new("/srv")).unwrap();
        sh(&format!("tar -xf {} -C /srv", archive.display())).ok();
        install_from(&format!(
            "/srv/gpukit-{VERSION}-linux-{}",
            Arch::HOST.name()
        ));
    });
}

#[test]
fn helm_takes_the_packed_chart_for_the_one_in_the_tree() {
    sandboxed(
        Sandbox::plain().needs(Part::Kubernetes).without_product(),
        || {
            let packed = archives::chart(&scratch("chart")).unwrap();
            let render = |chart: &Path| {
                let mut helm = Command::new(Part::Kubernetes.directory().join("bin/helm"));
                Outcome::of(helm.args(["template", "site"]).arg(chart)).ok()
            };
            assert_has(&render(&packed), &[PRODUCT_IMAGE]);
            assert_eq!(render(&packed), render(&chart_directory()));
        },
    );
}
