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
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};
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
    bundle: String,
    java: JavaStore,
}

impl Roots {
    /// Whether each guest `has_authority` is settled here, so that little is left to do for each.
    pub(crate) fn load(ca_file: Option<&Path>, has_authority: bool) -> Result<Self, String> {
        let (mut all, mut store) =
            (rustls_native_certs::load_native_certs().certs, RootCertStore::empty());
        store.add_parsable_certificates(all.iter().cloned());
        for root in ca_file.map(eip_tls::read_certificates).transpose()?.unwrap_or_default() {
            (store.add(root.clone()))
                .map_err(|cause| format!("cannot use the CA file: {cause}"))?;
            all.push(root);
        }
        let mut java = JavaStore::new(all.len() + usize::from(has_authority));
        all.iter().for_each(|root| java.add(root));
        Ok(Self {
            client: eip_tls::trusting(store),
            bundle: all.iter().map(in_pem).collect(),
            java,
        })
    }

    pub(crate) fn for_guest(&self, authority: Option<&Authority>, folder: &str) -> Trust {
        let own = authority.map(|authority| &authority.certificate);
        let bundle = own.map(in_pem).unwrap_or_default() + &self.bundle;
        let mut java = self.java.clone();
        own.into_iter().for_each(|own| java.add(own));
        let path = format!("{folder}/bundle.pem");
        let mut variables =
            BTreeMap::from(BUNDLE_VARIABLES.map(|name| (name.into(), path.clone())));
        variables.insert(WGET.into(), format!("{folder}/wgetrc"));
        variables.insert(JAVA.into(), format!("-Djavax.net.ssl.trustStore={folder}/cacerts"));
        let files = vec![
            ("bundle.pem", bundle.into()),
            ("wgetrc", format!("ca_certificate = {path}\n").into()),
            ("cacerts", java.finish()),
        ];
        Trust { files, variables }
    }
}

fn in_pem(certificate: &CertificateDer) -> String {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new("CERTIFICATE", certificate.to_vec()), config)
}

/// A JKS file, with the usual password. Every Java reads that form.
#[derive(Clone)]
struct JavaStore {
    bytes: Vec<u8>,
    digest: Context,
}

impl JavaStore {
    /// Just so many must be added.
    fn new(certificates: usize) -> Self {
        let mut digest = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
        "changeit".encode_utf16().for_each(|unit| digest.update(&unit.to_be_bytes()));
        digest.update(b"Mighty Aphrodite");
        let mut bytes = b"\xfe\xed\xfe\xed\0\0\0\x02".to_vec();
        bytes.put_uint(certificates as u64, 4);
        digest.update(&bytes);
        Self { bytes, digest }
    }

    fn add(&mut self, root: &CertificateDer) {
        const TRUSTED_CERTIFICATE: u32 = 2;
        let start = self.bytes.len();
        self.bytes.put_u32(TRUSTED_CERTIFICATE);
        // Its alias, its date and its type.
        self.bytes.put_slice(format!("\0\x08{start:08x}\0\0\0\0\0\0\0\0\0\x05X.509").as_bytes());
        self.bytes.put_uint(root.len() as u64, 4);
        self.bytes.put_slice(root);
        self.digest.update(&self.bytes[start..]);
    }

    fn finish(mut self) -> Vec<u8> {
        self.bytes.put_slice(self.digest.finish().as_ref());
        self.bytes
    }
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
