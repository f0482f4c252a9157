//! The one TLS set-up of the daemon, the client and the providers, and its errors in plain words.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod files;

use std::error::Error;
use std::io;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::{AlertDescription as Alert, CertificateError, ClientConfig, RootCertStore};

pub use self::files::{ClientCertificate, certificates, read_certificates, read_identity};

/// Ring, whichever provider the rest of the process uses.
#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but is small and builds anywhere"
)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Trusts the system's roots, and those in `more`.
pub fn client(
    more: impl IntoIterator<Item = CertificateDer<'static>>,
) -> Result<ClientConfig, rustls::Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    more.into_iter().try_for_each(|certificate| roots.add(certificate))?;
    Ok(trusting(roots))
}

/// Trusts these roots alone.
pub fn trusting(roots: RootCertStore) -> ClientConfig {
    ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("ring has every default version")
        .with_root_certificates(roots)
        .with_no_client_auth()
}

/// Why a connection failed: the cause at the bottom of a library's layers, with the next step if that
/// is one of TLS.
pub fn explain(error: &(dyn Error + 'static)) -> String {
    // An `io::Error` passes over what it wraps when it is asked for its source.
    let below = match error.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
        Some(wrapped) => Some(wrapped as &dyn Error),
        None => error.source(),
    };
    match (error.downcast_ref(), below) {
        (Some(rustls::Error::InvalidCertificate(fault)), _) => certificate(fault),
        (Some(rustls::Error::InvalidMessage(_)), _) => {
            "it does not answer in TLS; if it serves plain text, use http:// or ws://".into()
        }
        (
            Some(rustls::Error::AlertReceived(
                alert @ (Alert::UnknownCA
                | Alert::BadCertificate
                | Alert::CertificateExpired
                | Alert::CertificateRequired
                | Alert::CertificateUnknown
                | Alert::UnsupportedCertificate
                | Alert::DecryptError),
            )),
            _,
        ) => format!(
            "it refused the client certificate ({alert:?}); give --client-cert one that is current, and signed by an authority that it trusts"
        ),
        (_, Some(below)) => explain(below),
        (_, None) => error.to_string(),
    }
}

fn certificate(fault: &CertificateError) -> String {
    use CertificateError as Fault;
    let why = match fault {
        Fault::UnknownIssuer if rustls_native_certs::load_native_certs().certs.is_empty() => {
            "cannot be checked against the system's authorities, because none were found; check \
             SSL_CERT_FILE and SSL_CERT_DIR, install ca-certificates, or give its own with --ca-file"
        }
        Fault::UnknownIssuer | Fault::BadSignature => {
            "is not signed by an authority that is trusted here; give that one with --ca-file"
        }
        Fault::Expired | Fault::ExpiredContext { .. } => "has expired; renew it",
        Fault::NotValidYet | Fault::NotValidYetContext { .. } => {
            "is not valid yet; check the clock of this machine"
        }
        Fault::NotValidForName | Fault::NotValidForNameContext { .. } => {
            "is not for the name in the URL; use a name in its subjectAltName, or add this one there"
        }
        Fault::Other(other) => match other.0.downcast_ref() {
            Some(webpki::Error::CaUsedAsEndEntity) => {
                "is marked as an authority's, as `openssl req -x509` does by default; make it again \
                 with `-addext basicConstraints=critical,CA:FALSE`"
            }
            Some(webpki::Error::UnsupportedCertVersion) => {
                "is of an old version; make it again with a subjectAltName"
            }
            _ => return format!("its certificate cannot be used ({other})"),
        },
        _ => return format!("its certificate cannot be used ({fault})"),
    };
    format!("its certificate {why}")
}
