//! The web config file of Prometheus's exporters, which puts TLS and passwords before the metrics.
//!
//! It is read for each connection, so a renewed certificate needs no restart.

use std::collections::{BTreeMap, HashSet};
use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{Next, from_fn};
use axum::response::IntoResponse;
use base64::prelude::{BASE64_STANDARD, Engine};
use gpukit_linux::file::{self, MIB};
use gpukit_model::edits::or_empty;
use gpukit_model::{Problem, Remedy, Result};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig, version};
use serde::Deserialize;

use crate::supervisor::blocking;

const MAX_SIZE: u64 = 4 * MIB;
const KEYS: &str = "use only basic_auth_users, and in tls_server_config cert_file, key_file, \
                    client_auth_type, client_ca_file and min_version";

/// A key that we do not know may be meant to protect something, so it is refused.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WebConfig {
    tls_server_config: Option<Tls>,
    /// Each with the bcrypt hash of the password.
    #[serde(deserialize_with = "or_empty")]
    basic_auth_users: BTreeMap<String, String>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Tls {
    cert_file: PathBuf,
    key_file: PathBuf,
    client_auth_type: Option<ClientAuth>,
    client_ca_file: Option<PathBuf>,
    min_version: Option<MinVersion>,
}

#[derive(Debug, PartialEq, Deserialize)]
enum ClientAuth {
    NoClientCert,
    RequireAndVerifyClientCert,
}

#[derive(Debug, PartialEq, Deserialize)]
enum MinVersion {
    #[serde(rename = "TLS12")]
    Tls12,
    #[serde(rename = "TLS13")]
    Tls13,
}

/// What one connection is served with.
pub(crate) struct Protection {
    pub(crate) tls: Option<Arc<ServerConfig>>,
    users: BTreeMap<String, String>,
}

impl WebConfig {
    pub fn parse(text: &str) -> Result<Self> {
        let parsed = serde_saphyr::from_str::<Option<Self>>(text).map_err(|error| {
            // The further lines quote the file, which holds the hashes.
            let cause = error.to_string();
            Problem::invalid(cause.lines().next().unwrap_or_default(), KEYS)
        });
        // A file that is being written is empty for a moment, which must not open the port to all.
        let config = parsed?.unwrap_or_default();
        if config.tls_server_config.is_none() && config.basic_auth_users.is_empty() {
            let remedy = "add tls_server_config or basic_auth_users, or do not name the file";
            return Err(Problem::invalid(
                "it sets up neither TLS nor a user",
                remedy,
            ));
        }
        let mut users = config.basic_auth_users.iter();
        if let Some((user, _)) = users.find(|(_, hash)| hash.parse::<bcrypt::HashParts>().is_err())
        {
            let cause = format!("the password of {user:?} is not a bcrypt hash");
            return Err(Problem::invalid(cause, "make one with `htpasswd -nB NAME`"));
        }
        Ok(config)
    }
}

impl Protection {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let text = file::read_text(path, MAX_SIZE).remedy("name a web config that can be read")?;
        let read = || {
            let config = WebConfig::parse(&text)?;
            let tls = config
                .tls_server_config
                .map(|tls| tls.load(path.parent().unwrap_or(path)));
            let remedy = "name PEM files with a certificate and its key; client_ca_file goes \
                          with client_auth_type: RequireAndVerifyClientCert";
            let tls = tls
                .transpose()
                .map_err(|error| Problem::invalid(error, remedy))?;
            Ok(Self {
                tls: tls.map(Arc::new),
                users: config.basic_auth_users,
            })
        };
        read().map_err(|problem: Problem| problem.within(path.display()))
    }

    /// `routes`, for the users alone if there are any.
    pub(crate) fn guard(self, routes: Router) -> Router {
        if self.users.is_empty() {
            return routes;
        }
        let users = Arc::new(self.users);
        routes.layer(from_fn(move |request: Request, next: Next| {
            let (users, given) = (
                users.clone(),
                request.headers().get(header::AUTHORIZATION).cloned(),
            );
            async move {
                match blocking(move || admits(&users, given.as_ref()?)).await {
                    Ok(Some(true)) => next.run(request).await,
                    _ => (
                        StatusCode::UNAUTHORIZED,
                        [(header::WWW_AUTHENTICATE, "Basic")],
                    )
                        .into_response(),
                }
            }
        }))
    }
}

fn admits(users: &BTreeMap<String, String>, authorization: &HeaderValue) -> Option<bool> {
    /// The hashes and passwords that have matched. bcrypt is slow on purpose, and the lock keeps a
    /// client that guesses from using more than one core.
    static MATCHED: Mutex<Option<HashSet<(String, String)>>> = Mutex::new(None);

    let encoded = authorization.to_str().ok()?.strip_prefix("Basic ")?;
    let decoded = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
    let (user, password) = decoded.split_once(':')?;
    // An unknown name takes as long as a wrong password.
    let hash = users.get(user).or(users.values().next())?;
    let pair = (hash.clone(), password.to_owned());
    let mut matched = MATCHED.lock().unwrap_or_else(PoisonError::into_inner);
    let matched = matched.get_or_insert_default();
    let is_right = (matched.contains(&pair) || bcrypt::verify(password, hash).ok()?)
        && users.contains_key(user);
    // bcrypt reads only 72 bytes, so countless longer passwords can match.
    if is_right && password.len() <= 72 {
        matched.insert(pair);
    }
    Some(is_right)
}

type Loaded<T> = Result<T, Box<dyn Error + Send + Sync>>;

impl Tls {
    fn load(self, directory: &Path) -> Loaded<ServerConfig> {
        let provider = cryptography();
        let builder = ServerConfig::builder_with_provider(provider.clone());
        let builder = match self.min_version {
            Some(MinVersion::Tls13) => builder.with_protocol_versions(&[&version::TLS13]),
            Some(MinVersion::Tls12) | None => builder.with_safe_default_protocol_versions(),
        }?;
        let verifies = self.client_auth_type == Some(ClientAuth::RequireAndVerifyClientCert);
        let builder = match (verifies, self.client_ca_file) {
            (false, None) => builder.with_no_client_auth(),
            (true, Some(path)) => {
                let roots = trusted_roots(&directory.join(path))?;
                builder.with_client_cert_verifier(
                    WebPkiClientVerifier::builder_with_provider(roots.into(), provider).build()?,
                )
            }
            _ => return Err("client_auth_type and client_ca_file do not agree".into()),
        };
        let key_file = directory.join(self.key_file);
        let key = PrivateKeyDer::from_pem_slice(&file::read(&key_file, MAX_SIZE)?);
        let key = key.map_err(|error| format!("{} holds no key: {error}", key_file.display()))?;
        Ok(builder.with_single_cert(certificates(&directory.join(self.cert_file))?, key)?)
    }
}

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but aws-lc takes minutes to build"
)]
fn cryptography() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn certificates(path: &Path) -> Loaded<Vec<CertificateDer<'static>>> {
    let bytes = file::read(path, MAX_SIZE)?;
    match CertificateDer::pem_slice_iter(&bytes).collect::<Result<Vec<_>, _>>() {
        Ok(found) if !found.is_empty() => Ok(found),
        _ => Err(format!("{} holds no certificate", path.display()).into()),
    }
}

fn trusted_roots(path: &Path) -> Loaded<RootCertStore> {
    let mut roots = RootCertStore::empty();
    (certificates(path)?.into_iter()).try_for_each(|certificate| roots.add(certificate))?;
    Ok(roots)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const HASH: &str = "$2b$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW";

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn a_file_that_is_cut_short_is_refused_or_still_protects(cut: prop::sample::Index) {
            let text = format!("# users\nbasic_auth_users:\n  ann: {HASH}\n");
            prop_assert!(WebConfig::parse(&text).is_ok());
            match WebConfig::parse(&text[..cut.index(text.len())]) {
                Ok(config) => prop_assert_eq!(&config.basic_auth_users["ann"], HASH),
                Err(problem) => prop_assert!(!problem.cause.contains("abcdefgh")),
            }
        }
    }
}
