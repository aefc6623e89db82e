//! The controller's TLS certificate: issued by the built-in CA, or loaded from the user's files.
//!
//! Invariant: the built-in CA never expires. Every join token, worker and saved context pins its
//! certificate, so replacing it would disconnect all of them. Only the server certificate expires,
//! and its key exists only in one process's memory.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use fleetcap_common::setup::read_text;
use fleetcap_protocol::model::Secret;
use jiff::Timestamp;
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, date_time_ymd,
};
use rustls::{
    ServerConfig,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

/// Applies both before and after the issue time, so that a host with clock skew still connects.
/// The total stays below the 825 days that Apple's systems accept.
const VALIDITY_PERIOD: Duration = Duration::from_hours(365 * 24);
const RENEWAL_INTERVAL: Duration = Duration::from_hours(30 * 24);
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

/// The server's TLS state. The certificate is renewed or reloaded during a handshake, so no
/// background task is needed.
#[derive(Debug, Clone)]
pub struct Tls(Arc<CertificateResolver>);

/// The built-in CA, in the PEM format in which the database stores it.
#[derive(Debug, Clone)]
pub struct CertificateAuthority {
    pub certificate: String,
    pub key: Secret,
}

impl CertificateAuthority {
    pub fn generate() -> Result<Self> {
        let key = generate_key_pair()?;
        let mut params = CertificateParams::default();
        // The name is unique because a trust store may contain the CAs of several fleets.
        let name = format!("fleetcap authority {:08x}", fastrand::u32(..));
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        params.not_after = date_time_ymd(9999, 12, 31);
        let certificate = params.self_signed(&key)?.pem();
        Ok(Self { certificate, key: Secret::new(key.serialize_pem()) })
    }

    fn issue_certificate(&self, names: &[String], now: SystemTime) -> Result<CertifiedKey> {
        let signer = KeyPair::from_pem(self.key.expose())?;
        let issuer = Issuer::from_ca_cert_pem(&self.certificate, signer)?;
        let mut params = CertificateParams::new(names)
            .with_context(|| format!("cannot issue a certificate for {}", names.join(", ")))?;
        params.distinguished_name.push(DnType::CommonName, "fleetcap controller");
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        params.not_before = (now - VALIDITY_PERIOD).into();
        params.not_after = (now + VALIDITY_PERIOD).into();
        let key = generate_key_pair()?;
        let chain = vec![params.signed_by(&key, &issuer)?.der().clone()];
        build_certified_key(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()))
    }
}

impl Tls {
    /// `names` are host names and IP addresses, IPv6 with or without brackets.
    pub fn from_ca(
        authority: CertificateAuthority,
        names: impl IntoIterator<Item = String>,
    ) -> Result<Self> {
        let normalize_name = |name: String| name.trim().trim_matches(['[', ']']).to_lowercase();
        let names: BTreeSet<_> = names.into_iter().map(normalize_name).collect();
        Self::new(CertificateSource::BuiltInCa(authority, names.into_iter().collect()))
    }

    /// Both files are PEM, and may be the same file. They are reloaded when they are replaced.
    pub fn from_files(certificate: &Path, key: &Path) -> Result<Self> {
        Self::new(CertificateSource::Files { certificate: certificate.into(), key: key.into() })
    }

    fn new(source: CertificateSource) -> Result<Self> {
        let now = SystemTime::now();
        let current = CachedCertificate {
            key: Arc::new(source.load_certificate(now)?),
            loaded_at: now,
            is_failing: false,
        };
        Ok(Self(Arc::new(CertificateResolver { source, current: Mutex::new(current) })))
    }

    pub fn build_server_config(&self) -> Arc<ServerConfig> {
        let builder = ServerConfig::builder_with_provider(default_provider().into());
        let builder = builder
            .with_safe_default_protocol_versions()
            .expect("aws-lc-rs supports TLS 1.2 and 1.3");
        let mut config = builder.with_no_client_auth().with_cert_resolver(self.0.clone());
        // HTTP/2's flow control would slow large uploads, and put small requests behind them.
        config.alpn_protocols = vec![b"http/1.1".into()];
        // Disable resumption: each CLI run is a new process, and a fleet would overflow the cache.
        config.send_tls13_tickets = 0;
        Arc::new(config)
    }

    /// Returns the earliest expiry time in the certificate chain that is being served.
    pub fn get_expiry(&self) -> Option<Timestamp> {
        self.0.get_key_at(SystemTime::now()).cert.iter().filter_map(parse_expiry).min()
    }

    pub fn is_auto_renewed(&self) -> bool {
        matches!(self.0.source, CertificateSource::BuiltInCa(..))
    }
}

#[derive(Debug)]
struct CertificateResolver {
    source: CertificateSource,
    current: Mutex<CachedCertificate>,
}

#[derive(Debug)]
enum CertificateSource {
    BuiltInCa(CertificateAuthority, Vec<String>),
    Files { certificate: PathBuf, key: PathBuf },
}

#[derive(Debug)]
struct CachedCertificate {
    key: Arc<CertifiedKey>,
    loaded_at: SystemTime,
    is_failing: bool,
}

impl CertificateResolver {
    fn get_key_at(&self, now: SystemTime) -> Arc<CertifiedKey> {
        let mut current = self.current.lock();
        let refresh_interval = match self.source {
            CertificateSource::BuiltInCa(..) => RENEWAL_INTERVAL,
            CertificateSource::Files { .. } => RELOAD_INTERVAL,
        };
        // The system clock may have stepped backwards.
        if now.duration_since(current.loaded_at).unwrap_or_else(|error| error.duration())
            >= refresh_interval
        {
            let loaded = self.source.load_certificate(now);
            match &loaded {
                // This happens, for example, when only one of the two files has been replaced yet.
                Err(error) if !current.is_failing => {
                    tracing::warn!(
                        "cannot reload the TLS certificate; keeping the current one: {error:#}"
                    );
                }
                _ => {}
            }
            let is_failing = loaded.is_err();
            let key = loaded.map_or_else(|_| current.key.clone(), Arc::new);
            *current = CachedCertificate { key, loaded_at: now, is_failing };
        }
        current.key.clone()
    }
}

impl ResolvesServerCert for CertificateResolver {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.get_key_at(SystemTime::now()))
    }
}

impl CertificateSource {
    fn load_certificate(&self, now: SystemTime) -> Result<CertifiedKey> {
        let (certificate, key) = match self {
            Self::BuiltInCa(authority, names) => return authority.issue_certificate(names, now),
            Self::Files { certificate, key } => (certificate, key),
        };
        let chain: Result<Vec<_>, _> =
            CertificateDer::pem_slice_iter(read_text(certificate)?.as_bytes()).collect();
        let chain = chain.unwrap_or_default();
        ensure!(!chain.is_empty(), "{} contains no PEM certificate", certificate.display());
        // The parser's own error may quote a line of the key.
        let private_key = PrivateKeyDer::from_pem_slice(read_text(key)?.as_bytes()).ok();
        let private_key = private_key.with_context(|| {
            format!("{} contains no unencrypted PEM private key", key.display())
        })?;
        build_certified_key(chain, private_key).with_context(|| {
            let (key, certificate) = (key.display(), certificate.display());
            format!("{key} must be the key of the first certificate in {certificate}")
        })
    }
}

/// Uses P-256: a whole fleet may connect concurrently, and a handshake with the default, P-384,
/// costs several times as much.
fn generate_key_pair() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

fn build_certified_key(
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
) -> Result<CertifiedKey> {
    Ok(CertifiedKey::from_der(chain, key, &default_provider())?)
}

fn parse_expiry(certificate: &CertificateDer<'_>) -> Option<Timestamp> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
    Timestamp::from_second(parsed.validity().not_after.timestamp()).ok()
}

#[cfg(test)]
mod tests {
    use fleetcap_common::setup::build_https_client;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    async fn is_trusted(tls: &Tls, ca: &str) -> bool {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}/", listener.local_addr().unwrap());
        let acceptor = tokio_rustls::TlsAcceptor::from(tls.build_server_config());
        tokio::spawn(async move {
            let mut stream = acceptor.accept(listener.accept().await?.0).await?;
            let _request = stream.read(&mut [0; 1024]).await?;
            stream.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await?;
            stream.shutdown().await
        });
        build_https_client(Some(ca)).unwrap().build().unwrap().get(url).send().await.is_ok()
    }

    fn create_tls_with_ca(names: &[&str]) -> (Tls, String) {
        let authority = CertificateAuthority::generate().unwrap();
        let names = names.iter().map(|&name| name.to_owned());
        (Tls::from_ca(authority.clone(), names).unwrap(), authority.certificate)
    }

    #[tokio::test]
    async fn client_trusts_only_pinned_ca_and_listed_names() {
        let (tls, ca) = create_tls_with_ca(&["Fleet.Example", "[::1]", "127.0.0.1"]);
        let (other_tls, other_ca) = create_tls_with_ca(&["fleet.example"]);
        assert!(is_trusted(&tls, &ca).await);
        assert!(!is_trusted(&tls, &other_ca).await);
        assert!(!is_trusted(&other_tls, &other_ca).await);
    }

    #[tokio::test]
    async fn certificate_is_renewed_before_expiry_and_after_clock_step() {
        let (tls, ca) = create_tls_with_ca(&["127.0.0.1"]);
        let get_expiry_at = |now| parse_expiry(&tls.0.get_key_at(now).cert[0]).unwrap();
        let (now, initial_expiry) = (SystemTime::now(), tls.get_expiry().unwrap());
        assert_eq!(get_expiry_at(now + RENEWAL_INTERVAL / 2), initial_expiry);
        assert!(get_expiry_at(now + RENEWAL_INTERVAL * 2) > initial_expiry);
        // A certificate issued this far in the future is not valid yet.
        get_expiry_at(now + VALIDITY_PERIOD * 50);
        assert!(is_trusted(&tls, &ca).await);
    }

    #[test]
    fn replaced_files_are_reloaded_once_key_matches_certificate() {
        let directory = tempfile::tempdir().unwrap();
        let (certificate, key) =
            (directory.path().join("tls.crt"), directory.path().join("tls.key"));
        let [old, new] = [(); 2].map(|()| rcgen::generate_simple_self_signed([]).unwrap());
        let add_bom_and_crlf = |pem: String| format!("\u{feff}{}", pem.replace('\n', "\r\n"));
        std::fs::write(&certificate, add_bom_and_crlf(old.cert.pem())).unwrap();
        std::fs::write(&key, add_bom_and_crlf(old.signing_key.serialize_pem())).unwrap();
        let tls = Tls::from_files(&certificate, &key).unwrap();
        let get_served_certificate = |interval_count| {
            tls.0.get_key_at(SystemTime::now() + RELOAD_INTERVAL * interval_count).cert[0].clone()
        };

        std::fs::write(&certificate, new.cert.pem()).unwrap();
        assert_eq!(&get_served_certificate(10), old.cert.der());
        let error = format!("{:#}", Tls::from_files(&certificate, &key).unwrap_err());
        assert!(error.contains("must be the key of"), "{error}");
        std::fs::write(&key, new.signing_key.serialize_pem()).unwrap();
        assert_eq!(&get_served_certificate(20), new.cert.der());
    }
}
