//! Certificates and keys in PEM files. No error quotes a file.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use rustls::client::ResolvesClientCert;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

/// The certificates in PEM text, unless it has none or a broken one.
pub fn certificates(pem: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_slice_iter(without_bom(pem)).collect::<Result<Vec<_>, _>>();
    found.ok().filter(|found| !found.is_empty())
}

/// The certificates in a file.
pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    certificates(&read(path)?).ok_or_else(|| format!("{path:?} holds no certificate in PEM form"))
}

/// A certificate chain, leaf first, with the private key that fits it.
pub fn read_identity(chain: &Path, key: &Path) -> Result<CertifiedKey, String> {
    let certificates = read_certificates(chain)?;
    let private = PrivateKeyDer::from_pem_slice(without_bom(&read(key)?)).map_err(|_| {
        format!("{key:?} holds no private key in PEM form, or only an encrypted one")
    })?;
    CertifiedKey::from_der(certificates, private, &crate::provider()).map_err(|cause| match cause {
        rustls::Error::InconsistentKeys(_) => format!("{key:?} is not the key of {chain:?}"),
        _ => format!("cannot use {chain:?} with {key:?}: {}", crate::explain(&cause)),
    })
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    eip_settings::read_bytes(path, 16 << 20)
        .map_err(|cause| format!("{path:?}: {}", eip_settings::in_words(cause)))
}

fn without_bom(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}

/// A client's certificate, whose files are read again for each handshake.
pub struct ClientCertificate {
    chain: PathBuf,
    key: PathBuf,
    last_good: Mutex<Arc<CertifiedKey>>,
}

impl ClientCertificate {
    /// Fails unless the files can be used now.
    pub fn new(chain: PathBuf, key: PathBuf) -> Result<Self, String> {
        let last_good = Arc::new(read_identity(&chain, &key)?).into();
        Ok(Self { chain, key, last_good })
    }
}

impl ResolvesClientCert for ClientCertificate {
    fn resolve(&self, _: &[&[u8]], _: &[rustls::SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        let mut last_good = self.last_good.lock().unwrap_or_else(PoisonError::into_inner);
        match read_identity(&self.chain, &self.key) {
            Ok(identity) => *last_good = identity.into(),
            Err(error) => tracing::warn!(error, "the earlier client certificate stays in use"),
        }
        Some(last_good.clone())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

impl fmt::Debug for ClientCertificate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("ClientCertificate").field(&self.chain).finish()
    }
}
