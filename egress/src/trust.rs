//! A Session's authority, whose key is only ever in memory, and the files that make a guest trust it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::BufMut;
use eip_spec::{Error, ErrorType};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::response::Fault;

const BUNDLE_VARIABLES: [&str; 7] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "CARGO_HTTP_CAINFO",
];
const WGET: &str = "SYSTEM_WGETRC";
const JAVA: &str = "JAVA_TOOL_OPTIONS";
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

pub(crate) fn sets(variable: &str) -> bool {
    BUNDLE_VARIABLES.contains(&variable) || [WGET, JAVA].contains(&variable)
}

pub(crate) fn broken(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorType::ProviderUnavailable, format!("cannot make a key: {cause}"))
}

/// Files for one folder of a guest, and the variables that name them. None is a secret.
#[derive(Debug, Default)]
pub struct Trust {
    /// By their names. The first is the bundle, in PEM form.
    pub files: Vec<(&'static str, Vec<u8>)>,
    /// For every command.
    pub variables: BTreeMap<String, String>,
}

/// The system's roots, and the operator's.
pub(crate) struct Roots {
    pub(crate) client: ClientConfig,
    all: Vec<CertificateDer<'static>>,
    bundle: String,
}

impl Roots {
    pub(crate) fn load(ca_file: Option<&Path>) -> Result<Self, String> {
        let (mut all, mut store) =
            (rustls_native_certs::load_native_certs().certs, RootCertStore::empty());
        store.add_parsable_certificates(all.iter().cloned());
        for root in ca_file.map(eip_tls::read_certificates).transpose()?.unwrap_or_default() {
            (store.add(root.clone()))
                .map_err(|cause| format!("cannot use the CA file: {cause}"))?;
            all.push(root);
        }
        Ok(Self { client: eip_tls::trusting(store), bundle: all.iter().map(in_pem).collect(), all })
    }

    pub(crate) fn for_guest(&self, authority: Option<&Authority>, folder: &str) -> Trust {
        let own = authority.map(|authority| &authority.certificate);
        let bundle = own.map(in_pem).unwrap_or_default() + &self.bundle;
        let path = format!("{folder}/bundle.pem");
        let mut variables =
            BTreeMap::from(BUNDLE_VARIABLES.map(|name| (name.into(), path.clone())));
        variables.insert(WGET.into(), format!("{folder}/wgetrc"));
        variables.insert(JAVA.into(), format!("-Djavax.net.ssl.trustStore={folder}/cacerts"));
        let files = vec![
            ("bundle.pem", bundle.into()),
            ("wgetrc", format!("ca_certificate = {path}\n").into()),
            ("cacerts", java_store(&Vec::from_iter(own.into_iter().chain(&self.all)))),
        ];
        Trust { files, variables }
    }
}

fn in_pem(certificate: &CertificateDer) -> String {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new("CERTIFICATE", certificate.to_vec()), config)
}

/// A JKS file, with the usual password. Every Java reads that form.
fn java_store(roots: &[&CertificateDer]) -> Vec<u8> {
    const TRUSTED_CERTIFICATE: u32 = 2;
    let mut signed: Vec<u8> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
    signed.put_slice(b"Mighty Aphrodite");
    let start = signed.len();
    signed.put_slice(b"\xfe\xed\xfe\xed\0\0\0\x02");
    signed.put_uint(roots.len() as u64, 4);
    for (number, root) in roots.iter().enumerate() {
        signed.put_u32(TRUSTED_CERTIFICATE);
        // Its alias, its date and its type.
        signed.put_slice(format!("\0\x08{number:08}\0\0\0\0\0\0\0\0\0\x05X.509").as_bytes());
        signed.put_uint(root.len() as u64, 4);
        signed.put_slice(root);
    }
    [&signed[start..], digest(&SHA1_FOR_LEGACY_USE_ONLY, &signed).as_ref()].concat()
}

pub(crate) struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: CertificateDer<'static>,
}

impl Authority {
    pub(crate) fn new() -> Result<Self, Error> {
        let mut params = params("EIP gateway", 3650);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate().map_err(broken)?;
        let certificate = params.self_signed(&key).map_err(broken)?.der().clone();
        Ok(Self { issuer: Issuer::new(params, key), certificate })
    }

    /// Stands in for the server `name`, which has chosen `protocol`.
    pub(crate) fn server(
        &self,
        name: &str,
        protocol: Option<&[u8]>,
    ) -> Result<Arc<ServerConfig>, Fault> {
        let mut params = params("A host behind the EIP gateway", 30);
        params.subject_alt_names = vec![rcgen::SanType::DnsName(name.try_into()?)];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python refuses a certificate without it.
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let chain = vec![params.signed_by(&key, &self.issuer)?.der().clone()];
        let mut config = ServerConfig::builder_with_provider(eip_tls::provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        config.alpn_protocols.extend(protocol.map(Vec::from));
        // The next connection has another configuration, which would not know the ticket.
        config.send_tls13_tickets = 0;
        Ok(config.into())
    }
}

fn params(name: &str, days: u32) -> CertificateParams {
    let (mut params, now) = (CertificateParams::default(), SystemTime::now());
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = ((now - DAY).into(), (now + DAY * days).into());
    params
}
