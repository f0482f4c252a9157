//! TLS for both directions, from PEM files.

use std::path::Path;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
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
        let config = ServerConfig::builder_with_provider(eip_tls::provider())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(Error::during("cannot use the TLS certificate and key"))?;
        Ok(Self(Arc::new(config).into()))
    }
}

/// Trusts the system's roots, and those in `ca_file`.
pub(super) fn connector(ca_file: Option<&Path>) -> Result<TlsConnector, Error> {
    let more = ca_file.map(certificates).transpose()?.unwrap_or_default();
    let config = eip_tls::client(more).map_err(Error::during("cannot use the CA file"))?;
    Ok(Arc::new(config).into())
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
