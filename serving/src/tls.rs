//! The TLS of a listener, from PEM files that may be replaced while it runs.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::server::WebPkiClientVerifier;
use rustls::sign::SingleCertAndKey;
use rustls::{RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

use crate::{Error, Followed};

/// The certificate and key of an HTTPS listener.
///
/// It follows changes to its files within a second. Until they fit together again, the earlier ones stay.
#[derive(Clone)]
pub struct ServerTls {
    files: Files,
    loaded: Arc<Followed<Loaded>>,
}

#[derive(Clone)]
struct Files {
    chain: PathBuf,
    key: PathBuf,
    client_ca: Option<PathBuf>,
}

#[derive(Clone)]
struct Loaded {
    /// The chain, and the authorities of clients.
    certificates: [Vec<CertificateDer<'static>>; 2],
    acceptor: TlsAcceptor,
}

impl ServerTls {
    /// Takes a certificate chain, leaf first, and its private key.
    pub fn from_pem_files(chain: impl AsRef<Path>, key: impl AsRef<Path>) -> Result<Self, Error> {
        Self::follow(Files {
            chain: chain.as_ref().into(),
            key: key.as_ref().into(),
            client_ca: None,
        })
    }

    /// Serves only clients whose certificate is signed by an authority in this PEM file.
    pub fn require_client_certificate(self, ca_file: impl Into<PathBuf>) -> Result<Self, Error> {
        Self::follow(Files { client_ca: Some(ca_file.into()), ..self.files })
    }

    fn follow(files: Files) -> Result<Self, Error> {
        let followed = files.clone();
        let loaded = Followed::new(files.load(None)?, move |earlier| followed.load(Some(earlier)));
        Ok(Self { files, loaded })
    }

    pub(crate) fn requires_certificate(&self) -> bool {
        self.files.client_ca.is_some()
    }

    pub(crate) async fn acceptor(&self) -> TlsAcceptor {
        match self.loaded.recent() {
            Some(loaded) => loaded.acceptor.clone(),
            None => self.loaded.latest().await.acceptor.clone(),
        }
    }

    /// Reads the files now, and logs what is wrong with them.
    pub async fn reload(&self) {
        self.loaded.reload().await;
    }
}

impl Files {
    fn load(&self, earlier: Option<&Loaded>) -> Result<Loaded, Error> {
        let identity = eip_tls::read_identity(&self.chain, &self.key).map_err(Error)?;
        let authorities = self.client_ca.as_deref().map(eip_tls::read_certificates);
        let authorities = authorities.transpose().map_err(Error)?.unwrap_or_default();
        let certificates = [identity.cert.clone(), authorities.clone()];
        // The same acceptor keeps its clients' sessions.
        if let Some(same) = earlier.filter(|earlier| earlier.certificates == certificates) {
            return Ok(same.clone());
        }
        let clients = match &self.client_ca {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(path) => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(authorities);
                // A health check has no certificate, so a missing one is refused by HTTP.
                WebPkiClientVerifier::builder_with_provider(roots.into(), eip_tls::provider())
                    .allow_unauthenticated()
                    .build()
                    .map_err(Error::during(format_args!("cannot use {path:?}")))?
            }
        };
        let config = ServerConfig::builder_with_provider(eip_tls::provider())
            .with_safe_default_protocol_versions()
            .map_err(Error::during("cannot use TLS"))?
            .with_client_cert_verifier(clients)
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
        tracing::debug!(chain = ?self.chain, "a certificate is loaded");
        Ok(Loaded { certificates, acceptor: Arc::new(config).into() })
    }
}

impl std::fmt::Debug for ServerTls {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("ServerTls")
    }
}
