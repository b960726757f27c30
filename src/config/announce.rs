//! Maps the directives with which Redis and Valkey announce a node's client address onto
//! `cluster-announce-ip` and `cluster-announce-port`.

use super::load::{ConfigDirective, ConfigError};
use super::settings::Config;

/// Applies the directives that are relevant to `config`, and returns their names. It runs after all other
/// directives, because their meaning depends on the final TLS and cluster settings.
pub(super) fn apply_announce_directives(
    config: &mut Config,
    directives: &[ConfigDirective],
) -> Result<Vec<&'static str>, ConfigError> {
    const ENDPOINT_TYPE_DIRECTIVE: &str = "cluster-preferred-endpoint-type";
    const HOST_DIRECTIVE: &str = "cluster-announce-ip";
    const PORT_DIRECTIVE: &str = "cluster-announce-port";
    let mut applied_names = Vec::new();
    if !config.is_cluster() {
        return Ok(applied_names);
    }
    let find_last_directive = |name: &str| directives.iter().rfind(|directive| directive.name == name);
    let prefers_hostname = find_last_directive(ENDPOINT_TYPE_DIRECTIVE)
        .is_some_and(|type_directive| type_directive.arguments.concat().eq_ignore_ascii_case("hostname"));
    let announces_tls = config.announces_tls();
    // In ascending precedence.
    for (name, setting_name, is_relevant) in [
        ("cluster-announce-client-ipv6", HOST_DIRECTIVE, true),
        ("cluster-announce-client-ipv4", HOST_DIRECTIVE, true),
        ("cluster-announce-hostname", HOST_DIRECTIVE, prefers_hostname),
        ("cluster-announce-tls-port", PORT_DIRECTIVE, announces_tls),
        ("cluster-announce-client-tls-port", PORT_DIRECTIVE, announces_tls),
        ("cluster-announce-client-port", PORT_DIRECTIVE, !announces_tls),
    ] {
        let Some(directive) = find_last_directive(name).filter(|_| is_relevant) else { continue };
        let value = directive.arguments.join(" ");
        if !matches!(value.as_str(), "" | "0") {
            config.set_value(setting_name, &value).map_err(|reason| directive.create_error(reason))?;
        }
        applied_names.push(name);
    }
    applied_names.extend(prefers_hostname.then_some(ENDPOINT_TYPE_DIRECTIVE));
    Ok(applied_names)
}
