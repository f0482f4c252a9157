//! TLS for both directions, from PEM files.

use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::Error;

/// The certificate and key of an HTTPS listener.
#[derive(Clone)]
pub struct ServerTls(pub(super) TlsAcceptor);

impl std::fmt::Debug for ServerTls {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("ServerTls")
    }
}

impl ServerTls {
    /// Takes a certificate chain, leaf first, and its private key.
    pub fn from_pem_files(chain: impl AsRef<Path>, key: impl AsRef<Path>) -> Result<Self, Error> {
        let (chain, key_path) = (certificates(chain.as_ref())?, key.as_ref());
        // The parser's own errors quote the file.
        let key = PrivateKeyDer::from_pem_slice(&read_pem(key_path)?)
            .map_err(|_| Error(format!("{key_path:?} holds no private key in PEM form")))?;
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(Error::during("cannot use the TLS certificate and key"))?;
        Ok(Self(Arc::new(config).into()))
    }
}

/// Trusts the system's roots, and those in `ca_file`.
pub(super) fn connector(ca_file: Option<&Path>) -> Result<TlsConnector, Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if let Some(path) = ca_file {
        for certificate in certificates(path)? {
            roots.add(certificate).map_err(Error::during(format_args!("{path:?}")))?;
        }
    }
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(Error::during("cannot set up TLS"))?;
    Ok(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()).into())
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but is small and builds anywhere"
)]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn read_pem(path: &Path) -> Result<Vec<u8>, Error> {
    let bytes = eip_settings::read_bytes(path, 16 << 20)
        .map_err(Error::during(format_args!("{path:?}")))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    (CertificateDer::pem_slice_iter(&read_pem(path)?).collect::<Result<Vec<_>, _>>().ok())
        .filter(|certificates| !certificates.is_empty())
        .ok_or_else(|| Error(format!("{path:?} holds no certificate in PEM form")))
}
