//! TLS listeners, client certificates, certificate reloading and outgoing connections.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;

use larder::Config;
use larder::internal::{build_client_config, create_crypto_provider};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio_rustls::rustls::pki_types::PrivateKeyDer;
use tokio_rustls::rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::process::{RespClient, ServerProcess, build_command, find_free_port, wait_until};

pub struct CertificateAuthority(CertifiedIssuer<'static, KeyPair>);

impl CertificateAuthority {
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn issue_certificate(&self) -> (rcgen::Certificate, KeyPair) {
        let key = KeyPair::generate().unwrap();
        (CertificateParams::new(["localhost".into()]).unwrap().signed_by(&key, &self.0).unwrap(), key)
    }

    pub fn write_files(&self, directory: &Path) {
        let (certificate, key) = self.issue_certificate();
        for (name, pem) in [("ca", self.0.pem()), ("cert", certificate.pem()), ("key", key.serialize_pem())] {
            std::fs::write(directory.join(name), pem).unwrap();
        }
    }

    /// Starts a TLS server with a certificate from this CA. Returns the server, its port and its arguments.
    fn start_server(&self, extra_arguments: &str) -> (ServerProcess, u16, String) {
        let directory = tempfile::tempdir().unwrap();
        let port = find_free_port();
        self.write_files(directory.path());
        let arguments =
            format!("--port 0 --tls-port {port} --tls-cert-file cert --tls-key-file key {extra_arguments}");
        (
            ServerProcess::start_command(&mut build_command(directory.path(), &arguments), directory),
            port,
            arguments,
        )
    }

    /// Connects a client that trusts this CA, and presents a certificate from `issuer` if there is one.
    fn connect(&self, port: u16, issuer: Option<&Self>) -> RespClient<impl Read + Write + use<>> {
        let mut root_store = RootCertStore::empty();
        root_store.add(self.0.der().clone()).unwrap();
        let builder = ClientConfig::builder_with_provider(create_crypto_provider())
            .with_safe_default_protocol_versions();
        let builder = builder.unwrap().with_root_certificates(root_store);
        let config = match issuer.map(Self::issue_certificate) {
            Some((certificate, key)) => {
                let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
                builder.with_client_auth_cert(vec![certificate.into()], key).unwrap()
            }
            None => builder.with_no_client_auth(),
        };
        let tls_connection = ClientConnection::new(config.into(), "localhost".try_into().unwrap()).unwrap();
        RespClient::new(StreamOwned::new(tls_connection, TcpStream::connect(("127.0.0.1", port)).unwrap()))
    }
}

#[test]
fn large_replies_and_connection_rejections_are_sent_over_tls() {
    let authority = CertificateAuthority::new("one");
    let (server, port, arguments) = authority.start_server("--requirepass p");
    assert!(server.run_ping(&arguments));
    assert_ne!(
        RespClient::new(TcpStream::connect(("127.0.0.1", port)).unwrap()).run_command("AUTH p"),
        "+OK"
    );
    let mut client = authority.connect(port, None);
    assert_eq!(
        [client.run_command("AUTH p"), client.run_command("SETRANGE k 3000000 x")],
        ["+OK", ":3000001"]
    );
    assert_eq!(client.run_command("GET k").len(), 3_000_001);
    assert_eq!(client.run_command("CONFIG SET maxclients 1"), "+OK");
    assert_eq!(authority.connect(port, None).run_command("PING"), "-ERR max number of clients reached");
}

#[test]
fn client_certificates_are_required_or_optional() {
    let (trusted_ca, untrusted_ca) = (CertificateAuthority::new("ours"), CertificateAuthority::new("other"));
    let (server, port, arguments) = trusted_ca.start_server("--tls-ca-cert-file ca");
    let probe_clients = || {
        [Some(&trusted_ca), None, Some(&untrusted_ca)]
            .map(|issuer| trusted_ca.connect(port, issuer).run_command("PING") == "+PONG")
    };
    assert_eq!(probe_clients(), [true, false, false]);
    assert!(server.run_ping(&arguments));
    assert_eq!(
        trusted_ca.connect(port, Some(&trusted_ca)).run_command("CONFIG SET tls-auth-clients optional"),
        "+OK"
    );
    assert_eq!(probe_clients(), [true, true, false]);
}

#[test]
fn valid_certificate_is_reloaded_and_invalid_one_is_ignored() {
    let (old_ca, new_ca) = (CertificateAuthority::new("old"), CertificateAuthority::new("new"));
    let (mut server, port, _) = old_ca.start_server("");
    let mut existing_client = old_ca.connect(port, None);
    assert_eq!(existing_client.run_command("PING"), "+PONG");

    std::fs::write(server.directory.path().join("key"), KeyPair::generate().unwrap().serialize_pem())
        .unwrap();
    server.wait_for_log("keeping the earlier TLS certificate");
    assert_eq!(old_ca.connect(port, None).run_command("PING"), "+PONG");

    new_ca.write_files(server.directory.path());
    wait_until(|| new_ca.connect(port, None).run_command("PING") == "+PONG");
    assert_eq!(existing_client.run_command("PING"), "+PONG");
}

/// Sends PING over an outgoing connection configured with `file_settings`, which are (setting, file name) pairs.
fn ping_as_node(
    server: &ServerProcess,
    port: u16,
    host: &'static str,
    file_settings: &[(&str, &str)],
) -> bool {
    let mut config = Config::default();
    for (setting, file_name) in file_settings {
        config.set_value(setting, server.directory.path().join(file_name).to_str().unwrap()).unwrap();
    }
    let tls_connection =
        ClientConnection::new(build_client_config(&config).unwrap().into(), host.try_into().unwrap())
            .unwrap();
    RespClient::new(StreamOwned::new(tls_connection, TcpStream::connect(("127.0.0.1", port)).unwrap()))
        .run_command("PING")
        == "+PONG"
}

#[test]
fn outgoing_connections_present_the_client_certificate() {
    let (server_ca, client_ca) = (CertificateAuthority::new("server"), CertificateAuthority::new("client"));
    let directory = tempfile::tempdir().unwrap();
    let port = find_free_port();
    std::fs::create_dir(directory.path().join("client")).unwrap();
    server_ca.write_files(directory.path());
    client_ca.write_files(&directory.path().join("client"));
    let arguments = format!(
        "--port 0 --tls-port {port} --tls-cert-file cert --tls-key-file key --tls-ca-cert-file client/ca"
    );
    let server = ServerProcess::start_command(&mut build_command(directory.path(), &arguments), directory);
    let file_settings = [
        ("cluster-ca-file", "ca"),
        ("tls-cert-file", "cert"),
        ("tls-key-file", "key"),
        ("tls-client-cert-file", "client/cert"),
        ("tls-client-key-file", "client/key"),
    ];
    assert!(ping_as_node(&server, port, "localhost", &file_settings));
    assert!(!ping_as_node(&server, port, "localhost", &file_settings[..3]));
    assert!(server.run_ping(&format!(
        "{arguments} --tls-client-cert-file client/cert --tls-client-key-file client/key"
    )));
    assert!(!server.run_ping(&arguments));
}

#[test]
fn a_ca_certificate_identifies_a_peer_only_if_it_is_trusted_and_valid() {
    let directory = tempfile::tempdir().unwrap();
    let port = find_free_port();
    let write_self_signed = |name: &str, expiry_year| {
        let mut params = CertificateParams::new(["localhost".into()]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_after = rcgen::date_time_ymd(expiry_year, 1, 1);
        let key = KeyPair::generate().unwrap();
        let certificate = params.self_signed(&key).unwrap().pem();
        std::fs::write(directory.path().join(name), format!("{certificate}{}", key.serialize_pem())).unwrap();
        certificate
    };
    let ca_bundle = write_self_signed("trusted", 4000) + &write_self_signed("expired", 2000);
    write_self_signed("untrusted", 4000);
    std::fs::write(directory.path().join("ca"), [b"friendlyName: caf\xe9\n", ca_bundle.as_bytes()].concat())
        .unwrap();
    let arguments = format!(
        "--port 0 --tls-port {port} --tls-cert-file trusted --tls-key-file trusted --tls-ca-cert-file ca"
    );
    let mut server =
        ServerProcess::start_command(&mut build_command(directory.path(), &arguments), directory);
    for (identity_file, ca_file, host, expected) in [
        ("trusted", "ca", "localhost", true),
        ("expired", "ca", "localhost", false),
        ("untrusted", "ca", "localhost", false),
        ("trusted", "untrusted", "localhost", false),
        ("trusted", "ca", "other.invalid", false),
    ] {
        let file_settings =
            [("cluster-ca-file", ca_file), ("tls-cert-file", identity_file), ("tls-key-file", identity_file)];
        assert_eq!(
            ping_as_node(&server, port, host, &file_settings),
            expected,
            "{identity_file} {ca_file} {host}"
        );
    }
    server.wait_for_log("rejected a TLS client certificate");
}

/// The fixtures are committed because rcgen cannot generate P-521 keys with ring.
#[test]
fn p521_certificates_work_on_both_sides() {
    for (key_file, protocol) in [("p521-pkcs8.pem", "TLSv1.3"), ("p521-sec1.pem", "TLSv1.2")] {
        let directory = tempfile::tempdir().unwrap();
        let port = find_free_port();
        let fixture_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/program/fixtures");
        for (source_name, name) in [("p521-ca.pem", "ca"), ("p521-leaf.pem", "cert"), (key_file, "key")] {
            std::fs::copy(fixture_directory.join(source_name), directory.path().join(name)).unwrap();
        }
        let arguments = format!(
            "--port 0 --tls-port {port} --tls-cert-file cert --tls-key-file key --tls-ca-cert-file ca --tls-protocols {protocol}"
        );
        let server =
            ServerProcess::start_command(&mut build_command(directory.path(), &arguments), directory);
        let file_settings = [("cluster-ca-file", "ca"), ("tls-cert-file", "cert"), ("tls-key-file", "key")];
        assert!(ping_as_node(&server, port, "localhost", &file_settings), "{key_file} {protocol}");
    }
}
