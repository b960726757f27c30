//! A real process serves under every value of every enumerated setting. The values come from the settings table.

use std::collections::BTreeSet;

use larder::Config;
use larder::internal::SettingSpec;
use rustix::process::Signal;

use crate::process::{ServerProcess, UNIX_SOCKET_FLAGS, build_command, find_free_port};
use crate::tls::CertificateAuthority;

/// Returns the values listed in the help text or the parser's error, or none if `setting` is not enumerated.
fn list_values(setting: &SettingSpec) -> BTreeSet<String> {
    let error = Config::default().set_value(&setting.name, "invalid value").err().unwrap_or_default();
    let parser_values = error.split_once("one of the following: ").map(|(_, list)| list.split(", "));
    if setting.placeholder == "yes|no" {
        return ["yes", "no"].map(String::from).into();
    }
    if parser_values.is_none() && setting.placeholder != "VALUE" {
        return BTreeSet::new();
    }
    // The help text also quotes other settings, commands and patterns such as `allkeys-*`.
    let quoted_values = setting.help.split('`').skip(1).step_by(2);
    let documented_values = quoted_values.filter(|text| {
        !text.contains(['*', ' '])
            && text.contains(char::is_lowercase)
            && SettingSpec::find_by_name(text).is_none()
    });
    documented_values
        .chain(parser_values.into_iter().flatten())
        .chain([setting.default_value])
        .map(String::from)
        .collect()
}

/// Returns the flags without which `setting` is rejected or has no effect.
fn format_prerequisites(setting: &SettingSpec) -> String {
    let format_tls_flags = || {
        format!(
            "--tls-port {} --tls-cert-file cert --tls-key-file key --tls-ca-cert-file ca",
            find_free_port()
        )
    };
    match setting.name.split('-').next() {
        Some("tls") => format_tls_flags(),
        Some("http") => format!("--http-port {} {}", find_free_port(), format_tls_flags()),
        Some("disk") => "--disk-path disk --disk-size 16mb".into(),
        Some("cluster") => format!("--port {}", find_free_port()),
        _ => String::new(),
    }
}

#[test]
fn server_runs_with_every_value_of_every_enumerated_setting() {
    let authority = CertificateAuthority::new("ca");
    let mut tested_flags = BTreeSet::new();
    for setting in Config::iter_setting_names().filter_map(SettingSpec::find_by_name) {
        for value in list_values(setting) {
            let flag = format!("--{}={value}", setting.name);
            if !tested_flags.insert(flag.clone()) {
                continue;
            }
            println!("{flag}");
            let directory = tempfile::tempdir().unwrap();
            authority.write_files(directory.path());
            let arguments =
                format!("{UNIX_SOCKET_FLAGS} --maxmemory 128mb {}", format_prerequisites(setting));
            let mut server = ServerProcess::spawn_process(
                build_command(directory.path(), &arguments).arg(&flag),
                directory,
            );
            server.wait_for_socket();
            // Separate connections show that the listener outlives the server's startup tasks.
            let payload = "compressible".repeat(100);
            assert_eq!(server.connect().run_command(&format!("SET key {payload}")), "+OK");
            assert_eq!(server.connect().run_command("GET key"), payload);
            server.stop_with_signal(Signal::TERM);
        }
    }
    for expected_flag in
        ["--loglevel=warning", "--loglevel=nothing", "--compression=gzip", "--disk-eager=yes"]
    {
        assert!(tested_flags.contains(expected_flag), "{expected_flag} is not among {tested_flags:?}");
    }
}
