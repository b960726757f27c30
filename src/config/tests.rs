//! Tests configuration loading, and that docs/configuration.md matches the settings table.

use std::ffi::OsString;

use super::settings::SETTINGS;
use super::*;
use crate::memory::MIB;

/// Loads a configuration from `variables`, `arguments` and a file with `file_text`, unless that is empty.
fn load_test_config(
    file_text: &str,
    variables: &[(&str, &str)],
    arguments: &[&str],
) -> Result<LoadedConfig, String> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("redis.conf");
    std::fs::write(&path, file_text).unwrap();
    let command_line = ["larder"]
        .into_iter()
        .chain(path.to_str().filter(|_| !file_text.is_empty()))
        .chain(arguments.iter().copied());
    let command = clap::Command::new("larder").args(build_flags());
    let matches =
        command.try_get_matches_from(normalize_arguments(command_line.map(OsString::from))?).unwrap();
    load_config(&matches, variables.iter().map(|&(name, value)| (name.into(), value.into())))
        .map_err(|error| error.to_string().replace(path.to_str().unwrap(), "redis.conf"))
}

fn get_setting(config: &Config, name: &str) -> String {
    config.format_setting(name).unwrap()
}

#[test]
fn variables_override_the_file_and_flags_override_both() {
    let variables = [("LARDER_TIMEOUT", "2"), ("LARDER_MAXCLIENTS", "2")];
    let config = load_test_config("port 1\ntimeout 1\nmaxclients 1", &variables, &["--maxclients", "3"])
        .unwrap()
        .config;
    assert_eq!((config.port, config.timeout, config.maxclients), (1, 2, 3));
}

#[test]
fn formatted_values_round_trip() {
    let mut config = Config::default();
    for name in Config::iter_setting_names() {
        let value = Config::default().format_setting(name).unwrap();
        assert_eq!(config.set_value(name, &value), Ok(DirectiveOutcome::Applied), "{name}");
        assert_eq!(get_setting(&config, name), value);
    }
}

#[test]
fn compose_file_flag_syntax_is_accepted() {
    for arguments in [
        &["redis-server", "--save", "", "--appendonly", "no", "--maxmemory", "100mb"][..],
        &["--save", "--maxmemory=100mb"],
        &["--save ''", "--maxmemory 100mb"],
        &["--save", "\"\"", "--MAXMEMORY", "100MB"],
    ] {
        let loaded_config = load_test_config("", &[], arguments).unwrap();
        assert_eq!(
            (loaded_config.config.maxmemory, loaded_config.ignored_directives.len()),
            (100 * MIB, 0),
            "{arguments:?}"
        );
    }
    let arguments = ["--bind", "*", "-::*", "--requirepass", "-a b", "--slowlog-log-slower-than", "-1"];
    let config = load_test_config("", &[], &arguments).unwrap().config;
    assert_eq!(get_setting(&config, "bind"), "0.0.0.0 -::");
    assert_eq!(config.requirepass, Some("-a b".into()));
    assert_eq!(config.slowlog_log_slower_than, -1);
}

#[test]
fn byte_order_mark_and_crlf_are_accepted() {
    let config =
        load_test_config("\u{feff}PORT\t7000 \r\n\r\n  # it's a note\r\nrequirepass \"a b\"\r\n", &[], &[])
            .unwrap()
            .config;
    assert_eq!((config.port, config.requirepass), (7000, Some("a b".into())));
}

#[test]
fn ignored_directives_are_listed_once() {
    let file_text = "hz 10\nclient-output-buffer-limit normal 0 0 0\nhz 20\ndatabases 16\nappendonly no";
    let loaded_config =
        load_test_config(file_text, &[("LARDER_MAXMEM", "1gb")], &["--list-max-ziplist-size", "-2"]).unwrap();
    assert_eq!(
        loaded_config.ignored_directives,
        ["client-output-buffer-limit", "hz", "list-max-ziplist-size", "LARDER_MAXMEM"]
    );
}

#[test]
fn durability_directives_are_rejected_unless_overridden() {
    let error = load_test_config("port 7000\nsave 60 1", &[], &[]).unwrap_err();
    assert!(error.starts_with("redis.conf, line 2: save: ") && error.contains("use `save \"\"`"), "{error}");
    assert!(
        load_test_config("", &[("LARDER_APPENDONLY", "yes")], &[]).unwrap_err().contains("appendonly no")
    );
    assert!(load_test_config("rename-command FLUSHALL \"\"", &[], &[]).unwrap_err().contains("ACL rule"));
    assert!(
        load_test_config("save 60 1\nsave 1 9\nappendonly yes", &[], &["--save", "", "--appendonly", "no"])
            .is_ok()
    );
}

#[test]
fn errors_include_line_number_but_no_password() {
    for file_text in
        ["requirepas hunter2", "requirepass=hunter2", "requirepass hunter2 # ours", "requirepass \"hunter2"]
    {
        let error = load_test_config(file_text, &[], &[]).unwrap_err();
        assert!(error.starts_with("redis.conf, line 1: ") && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn unquoted_password_is_not_parsed_as_file_argument() {
    let error = load_test_config("", &[], &["--requirepass", "my", "hunter2"]).unwrap_err();
    assert!(error.starts_with("--requirepass takes one value") && !error.contains("hunter2"), "{error}");
}

#[test]
fn passwords_are_redacted() {
    let mut config = load_test_config("requirepass hunter2\nuser ann on >hunter2", &[], &[]).unwrap().config;
    let values: Vec<_> = Config::iter_setting_names().map(|name| config.format_setting(name)).collect();
    assert!(!format!("{config:?} {values:?}").contains("hunter2"));
    assert!(config.set_value("requirepass", &get_setting(&config, "requirepass")).is_err());
}

#[test]
fn a_password_file_overrides_an_earlier_password() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let variables = [("LARDER_REQUIREPASS_FILE", file.path().to_str().unwrap())];
    assert!(load_test_config("", &variables, &[]).unwrap_err().ends_with("is empty"));
    std::fs::write(&file, "\u{feff}new one\r\n").unwrap();
    assert_eq!(
        load_test_config("requirepass old", &variables, &[]).unwrap().config.requirepass,
        Some("new one".into())
    );
}

#[test]
fn includes_expand_in_order_and_cycles_are_rejected() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let include_line = format!("include {}", file.path().display());
    std::fs::write(&file, "port 2\ntimeout 2").unwrap();
    let config = load_test_config(&format!("port 1\n{include_line}\ntimeout 3"), &[], &[]).unwrap().config;
    assert_eq!((config.port, config.timeout), (2, 3));
    std::fs::write(&file, &include_line).unwrap();
    assert!(load_test_config(&include_line, &[], &[]).unwrap_err().contains("include each other"));
}

#[test]
fn the_service_variables_of_kubernetes_are_not_settings() {
    let variables =
        [("LARDER_PORT", "tcp://10.0.0.1:7000"), ("LARDER_SERVICE_PORT", "7000"), ("LARDER_BIND", "")];
    let loaded_config = load_test_config("", &variables, &[]).unwrap();
    assert_eq!(
        (loaded_config.config.port, loaded_config.config.bind.len(), loaded_config.ignored_directives.len()),
        (6379, 1, 0)
    );
}

#[test]
fn conflicting_settings_are_rejected() {
    assert!(load_test_config("port 0", &[], &[]).unwrap_err().starts_with("nothing to listen on"));
    assert!(load_test_config("tls-port 1", &[], &[]).unwrap_err().contains("tls-cert-file"));
    let file_without_ca = "tls-port 1\ntls-cert-file c\ntls-key-file k\ntls-auth-clients yes";
    assert!(load_test_config(file_without_ca, &[], &[]).unwrap_err().contains("tls-ca-cert-file"));
}

/// Set `UPDATE_DOCS=1` to regenerate the tables.
#[test]
fn the_docs_list_every_setting() {
    let format_code = |value: &str| if value.is_empty() { String::new() } else { format!("`{value}`") };
    let setting_rows = SETTINGS.iter().map(|setting| {
        let mutable_cell = if setting.is_mutable { "yes" } else { "" };
        format!(
            "| `{}` | {} | {mutable_cell} | {} |\n",
            setting.name,
            format_code(setting.default_value),
            setting.help
        )
    });
    let fixed_directives = redis_compat::FIXED_DIRECTIVES.iter().map(|fixed_directive| {
        let value = if fixed_directive.value.is_empty() { "\"\"" } else { fixed_directive.value };
        format!("| `{}` | `{value}` | {} |\n", fixed_directive.name, fixed_directive.hint)
    });
    let tables = [
        format!(
            "| Setting | Default | Mutable | Description |\n|---|---|---|---|\n{}",
            String::from_iter(setting_rows)
        ),
        format!(
            "| Directive | Accepted value | Error for other values |\n|---|---|---|\n{}",
            String::from_iter(fixed_directives)
        ),
    ];

    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/configuration.md");
    let page_text = std::fs::read_to_string(path).unwrap();
    let mut expected = String::new();
    let mut remaining_text = page_text.as_str();
    for table in tables {
        let (text_before_table, text_after_marker) = remaining_text.split_once(". -->\n").unwrap();
        let end_marker = "<!-- End of the generated part. -->\n";
        expected += &format!("{text_before_table}. -->\n{table}{end_marker}");
        remaining_text = text_after_marker.split_once(end_marker).unwrap().1;
    }
    expected += remaining_text;
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, &expected).unwrap();
    } else {
        assert!(
            page_text == expected,
            "docs/configuration.md is stale: run `UPDATE_DOCS=1 cargo test --lib config`"
        );
    }
}

#[test]
fn kubelet_variables_of_any_service_are_skipped() {
    for service in
        ["", "_HTTP", "_TLS", "_CLUSTER", "_CLUSTER_ANNOUNCE_BUS", "_REPLICA", "_RDMA", "_HEADLESS"]
    {
        for (protocol, host) in [("tcp", "10.0.0.1"), ("udp", "10.0.0.1"), ("sctp", "[fd00::1]")] {
            let url = format!("{protocol}://{host}:7000");
            let port_prefix = format!("PORT_7000_{}", protocol.to_uppercase());
            let variables = [
                ("SERVICE_HOST".into(), host),
                ("SERVICE_PORT".into(), "7000"),
                ("SERVICE_PORT_TCP_REDIS".into(), "7000"),
                ("PORT".into(), &url),
                (format!("{port_prefix}_PROTO"), protocol),
                (format!("{port_prefix}_PORT"), "7000"),
                (format!("{port_prefix}_ADDR"), host),
                (port_prefix, &url),
            ]
            .map(|(suffix, value)| (format!("LARDER{service}_{suffix}"), value));
            let variables = variables.each_ref().map(|(name, value)| (name.as_str(), *value));
            let loaded_config = load_test_config("", &variables, &[]).unwrap();
            assert_eq!(format!("{:?}", loaded_config.config), format!("{:?}", Config::default()));
            assert!(loaded_config.ignored_directives.is_empty(), "{:?}", loaded_config.ignored_directives);
        }
    }
    assert_eq!(load_test_config("", &[("LARDER_HTTP_PORT", "80")], &[]).unwrap().config.http_port, 80);
    assert!(load_test_config("", &[("LARDER_HTTP_PORT", "http://host")], &[]).is_err());
}

#[test]
fn include_expands_wildcards_in_sorted_order() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(directory.path().join("conf.d/backup.conf")).unwrap();
    for (name, text) in
        [("b.conf", "port 2"), ("a.conf", "port 1\ntimeout 1"), (".c.conf", "invalid"), ("d.txt", "invalid")]
    {
        std::fs::write(directory.path().join("conf.d").join(name), text).unwrap();
    }
    let root_path = directory.path().display();
    for (file_text, expected) in [
        (format!("include {root_path}/conf.d/*.conf"), (2, 1)),
        (format!("include {root_path}/c*/[!b].con?"), (1, 1)),
        (format!("include {root_path}/conf.d/*.none\ninclude {root_path}/missing/*.conf"), (6379, 0)),
        (format!("dir {root_path}\ninclude conf.d/*.conf"), (2, 1)),
        (format!("dir {root_path}\ninclude conf.d/b.conf"), (2, 0)),
    ] {
        let config = load_test_config(&file_text, &[], &[]).unwrap().config;
        assert_eq!((config.port, config.timeout), expected, "{file_text}");
    }
    assert_eq!(
        load_test_config("port 9", &[], &["--include", &format!("{root_path}/conf.d/b.conf")])
            .unwrap()
            .config
            .port,
        2
    );
    assert!(
        load_test_config(&format!("include {root_path}/missing.conf"), &[], &[])
            .unwrap_err()
            .contains("missing.conf")
    );
}

#[test]
fn input_paths_resolve_against_the_working_directory_then_dir() {
    let directory = tempfile::tempdir().unwrap();
    // Tests run in the package root, which also has a Cargo.toml.
    for name in ["users.acl", "Cargo.toml", "key.pem"] {
        std::fs::write(directory.path().join(name), "").unwrap();
    }
    let file_text = "aclfile users.acl\ntls-cert-file Cargo.toml\nrestore users.acl\ndir /";
    let mut config =
        load_test_config(file_text, &[], &["--dir", directory.path().to_str().unwrap()]).unwrap().config;
    config.set_value("tls-key-file", "key.pem").unwrap();
    assert_eq!(config.aclfile, Some(directory.path().join("users.acl")));
    assert_eq!(config.tls_key_file, Some(directory.path().join("key.pem")));
    assert_eq!((config.tls_cert_file, config.restore), (Some("Cargo.toml".into()), Some("users.acl".into())));
}

#[test]
fn only_comments_may_use_another_encoding() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let load_bytes = |bytes: &[u8]| {
        std::fs::write(&file, bytes).unwrap();
        load_test_config("", &[], &[file.path().to_str().unwrap()])
    };
    assert_eq!(load_bytes(b"# caf\xe9\r\n  # \x93\xfa\x96{\rport 7000").unwrap().config.port, 7000);
    let error = load_bytes(b"# caf\xe9\r\nrequirepass hunter\xe9").unwrap_err();
    assert!(error.contains("line 2: the line is not UTF-8") && !error.contains("hunter"), "{error}");
    assert!(load_bytes(b"\xff\xfe#\0\n\0p\0").unwrap_err().contains("save it as UTF-8"));
}

#[test]
fn directives_of_other_redis_versions_are_accepted() {
    let file_text = "backupdirname b\nhash-rdb-load-min-template-entries 0\noff-cpu-tracking yes\nvm-enabled no\n\
                lua-replicate-commands yes\nsearch-workers 4\nrdma-bind 127.0.0.1\n\
                rdma-port 0\ngopher-enabled no\ncluster-databases 1\nreplicaof host 6379\nreplicaof NO ONE";
    assert_eq!(load_test_config(file_text, &[], &[]).unwrap().ignored_directives.len(), 7);
    for line in
        ["rdma-port 6379", "preload-file rdb:/x", "tls-expected-peer-name node", "cluster-databases 2"]
    {
        assert!(!load_test_config(line, &[], &[]).unwrap_err().contains("no such setting"), "{line}");
    }
}

#[test]
fn tls_protocols_is_a_set_of_versions() {
    for (text, expected) in [
        ("", Some(TlsVersions::Both)),
        ("tlsv1.3  TLSv1.2", Some(TlsVersions::Both)),
        ("TLSv1 TLSv1.1 TLSv1.2", Some(TlsVersions::Only12)),
        ("TLSv1.3", Some(TlsVersions::Only13)),
        ("TLSv1.1", None),
        ("TLSv1.2 SSLv3", None),
    ] {
        assert_eq!(text.parse().ok(), expected, "{text}");
    }
}

#[test]
fn announce_directives_select_the_client_address() {
    let file_text = "cluster-announce-client-ipv4 192.0.2.1\ncluster-announce-ip 192.0.2.2\ncluster-announce-hostname node\n\
                cluster-announce-tls-port 2\ncluster-announce-client-port 1\ncluster-enabled yes\n";
    let get_address = |extra_lines: &str| {
        let config = load_test_config(&format!("{file_text}{extra_lines}"), &[], &[]).unwrap().config;
        format!("{}:{}", config.cluster_announce_ip.unwrap(), config.cluster_announce_port)
    };
    assert_eq!(get_address(""), "192.0.2.1:1");
    assert_eq!(get_address("cluster-preferred-endpoint-type hostname"), "node:1");
    assert_eq!(get_address("tls-cluster yes\ntls-port 3\ntls-cert-file c\ntls-key-file k"), "192.0.2.1:2");
    assert_eq!(
        load_test_config(file_text, &[], &[]).unwrap().ignored_directives,
        ["cluster-announce-hostname", "cluster-announce-tls-port"]
    );
}

#[test]
fn the_default_bind_of_the_image_does_not_override_the_file() {
    let get_bind = |file_text| {
        get_setting(
            &load_test_config(file_text, &[("LARDER_DEFAULT_BIND", "*")], &[]).unwrap().config,
            "bind",
        )
    };
    assert_eq!([get_bind("port 7000"), get_bind("bind 127.0.0.1")], ["0.0.0.0", "127.0.0.1"]);
}

#[test]
fn tls_replication_is_rejected_if_the_cluster_would_use_plaintext() {
    let arguments = ["--cluster-etcd", "http://127.0.0.1:1"];
    assert!(
        load_test_config("tls-replication yes", &[], &arguments)
            .unwrap_err()
            .contains("uses TLS only with `tls-cluster yes`")
    );
    assert!(load_test_config("tls-replication no", &[], &arguments).is_ok());
    assert!(load_test_config("tls-replication yes", &[], &[]).is_ok());
}
