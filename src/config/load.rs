//! Applies directives to a [`Config`]: from the file, the environment, the flags, and later CONFIG SET.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;

use clap::ArgMatches;

use super::announce::apply_announce_directives;
use super::file::{self, read_text_file};
use super::flags;
use super::format::{BooleanFormat, SettingFormat};
use super::kubernetes::is_service_variable;
use super::redis_compat::{FIXED_DIRECTIVES, SECRET_DIRECTIVES, UnsupportedDirective};
use super::settings::{Config, SETTING_ALIASES, SETTINGS, SettingSpec};
use super::types::ClientAuthMode;

/// A one-line error with the source location and the directive, but never the value, which may be a password.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

impl ConfigError {
    pub(super) fn new(source_location: impl Display, reason: impl Display) -> Self {
        Self(format!("{source_location}: {reason}"))
    }
}

/// A name and its arguments, from a line of the file, an environment variable or a flag.
pub struct ConfigDirective {
    /// The prefix of its error messages.
    pub(super) source_location: String,
    /// In lower case.
    pub(super) name: String,
    pub(super) arguments: Vec<String>,
}

impl ConfigDirective {
    pub(super) fn with_single_value(source_location: &str, name: &str, value: &str) -> Self {
        Self {
            source_location: source_location.into(),
            name: name.to_lowercase(),
            arguments: vec![value.into()],
        }
    }

    pub(super) fn create_error(&self, reason: impl Display) -> ConfigError {
        ConfigError::new(&self.source_location, reason)
    }

    fn is_known(&self) -> bool {
        SettingSpec::find_by_name(&self.name).is_some()
            || UnsupportedDirective::from_name(&self.name).is_some()
    }

    fn apply_to_config(&self, config: &mut Config) -> Result<DirectiveOutcome, String> {
        if self.arguments.len() != 1
            && SettingSpec::find_by_name(&self.name)
                .is_some_and(|setting| !setting.is_list || self.arguments.is_empty())
        {
            return Err(
                "takes one value; quote a value that has spaces, and put a comment on its own line".into()
            );
        }
        // Rules are joined with spaces and split again, which would truncate such a password.
        let is_spaced_password =
            |argument: &String| argument.starts_with('>') && argument.contains(char::is_whitespace);
        if self.name == "user" && self.arguments.iter().any(is_spaced_password) {
            return Err("specify a password that has spaces as `#` and its SHA-256 hash".into());
        }
        let outcome = config.set_unresolved_value(&self.name, &self.arguments.join(" "))?;
        if let ("requirepass-file", Some(path)) = (self.name.as_str(), &config.requirepass_file) {
            let text = read_text_file(path).map_err(|error| format!("{}: {error}", path.display()))?;
            match text.trim_end_matches(['\r', '\n']) {
                "" => return Err(format!("{} is empty", path.display())),
                lines if lines.contains('\n') => return Err(format!("{} has several lines", path.display())),
                password => config.requirepass = Some(password.into()),
            }
        }
        Ok(outcome)
    }
}

/// The result of a directive whose value was not rejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DirectiveOutcome {
    Applied,
    Ignored,
    Unknown,
}

#[derive(Debug)]
pub struct LoadedConfig {
    pub config: Config,
    /// The ignored directives and unknown environment variables, which are logged in one warning.
    pub ignored_directives: Vec<String>,
}

impl LoadedConfig {
    /// Applies `directives` to the defaults. A later directive overrides an earlier one of the same name.
    pub fn from_directives(directives: &[ConfigDirective]) -> Result<Self, ConfigError> {
        let mut config = Config::default();
        let mut ignored_directives = Vec::new();
        // Rejections are deferred, because a later directive such as `--save ""` can override the rejected one.
        let mut rejections: Vec<(&str, ConfigError)> = Vec::new();
        for directive in directives {
            let name = directive.name.as_str();
            match directive.apply_to_config(&mut config) {
                Ok(DirectiveOutcome::Applied) => {
                    rejections.retain(|&(rejected_name, _)| rejected_name != name)
                }
                Ok(DirectiveOutcome::Ignored) => ignored_directives.push(name.to_owned()),
                Ok(DirectiveOutcome::Unknown) => {
                    return Err(directive
                        .create_error("no such setting; write `name value`, with a name from --help"));
                }
                Err(reason) if SettingSpec::find_by_name(name).is_some() => {
                    return Err(directive.create_error(reason));
                }
                Err(_) if rejections.iter().any(|&(rejected_name, _)| rejected_name == name) => {}
                Err(reason) => rejections.push((name, directive.create_error(reason))),
            }
        }
        if let Some((_, rejection)) = rejections.into_iter().next() {
            return Err(rejection);
        }
        let applied_names = apply_announce_directives(&mut config, directives)?;
        ignored_directives.retain(|name| !applied_names.contains(&name.as_str()));
        config.resolve_input_paths();
        check_tls_replication(&config, directives)?;
        config.validate_settings().map_err(|reason| ConfigError(reason.into()))?;
        ignored_directives.sort();
        ignored_directives.dedup();
        Ok(Self { config, ignored_directives })
    }
}

/// Rejects `tls-replication yes` if ignoring it would replicate without TLS.
fn check_tls_replication(config: &Config, directives: &[ConfigDirective]) -> Result<(), ConfigError> {
    let is_without_tls = !config.cluster_etcd.is_empty() && !config.tls_cluster;
    match directives.iter().rfind(|directive| directive.name == "tls-replication") {
        Some(directive)
            if is_without_tls && BooleanFormat::parse_value(&directive.arguments.concat()) == Ok(true) =>
        {
            Err(directive.create_error("replication uses TLS only with `tls-cluster yes`"))
        }
        _ => Ok(()),
    }
}

/// Loads the configuration from `matches` (of [`flags::build_flags`]) and the environment `variables`.
pub fn load_config(
    matches: &ArgMatches,
    variables: impl IntoIterator<Item = (OsString, OsString)>,
) -> Result<LoadedConfig, ConfigError> {
    let mut config_path = matches.get_one::<PathBuf>(flags::FILE_ARGUMENT_ID).cloned();
    let mut variable_directives = Vec::new();
    let mut unknown_variables = Vec::new();
    let mut directives = Vec::new();
    for (variable, value) in variables {
        let variable = variable.to_string_lossy();
        let Some(name) = variable.strip_prefix("LARDER_").filter(|_| !value.is_empty()) else { continue };
        let value = value.to_str().ok_or_else(|| ConfigError::new(&variable, "the value is not UTF-8"))?;
        let directive = ConfigDirective::with_single_value(&variable, &name.replace('_', "-"), value);
        match name {
            "CONFIG" => config_path = config_path.or(Some(value.into())),
            // The image sets this. `LARDER_BIND` there would override a narrower `bind` in the operator's file.
            "DEFAULT_BIND" => directives.push(ConfigDirective::with_single_value(&variable, "bind", value)),
            _ if is_service_variable(&variable, value) => {}
            _ if directive.is_known() => variable_directives.push(directive),
            _ => unknown_variables.push(variable.into_owned()),
        }
    }
    variable_directives.sort_by(|left, right| left.name.cmp(&right.name));

    directives.extend(
        config_path.map(|config_path| file::read_directives(&config_path)).transpose()?.unwrap_or_default(),
    );
    directives.extend(variable_directives);
    directives.extend(flags::collect_directives(matches));
    let mut loaded_config = LoadedConfig::from_directives(&file::expand_includes(directives)?)?;
    loaded_config.ignored_directives.extend(unknown_variables);
    Ok(loaded_config)
}

impl Config {
    /// Returns the defaults with `settings` applied, for a program that embeds the server.
    pub fn with_settings(settings: &[(&str, &str)]) -> Result<Self, ConfigError> {
        let directives: Vec<_> = settings
            .iter()
            .map(|(name, value)| ConfigDirective::with_single_value(name, name, value))
            .collect();
        Ok(LoadedConfig::from_directives(&directives)?.config)
    }

    /// Returns true if the HTTP port uses TLS. By default it does whenever `tls-port` is set, to prevent a bypass.
    pub fn is_http_tls_enabled(&self) -> bool {
        self.http_tls && self.tls_port != 0
    }

    /// Sets the directive `name`, which must be lowercase, or returns the reason that `value` is rejected.
    pub fn set_value(&mut self, name: &str, value: &str) -> Result<DirectiveOutcome, String> {
        self.set_unresolved_value(name, value).inspect(|_| self.resolve_input_paths())
    }

    /// Resolves the paths of the files that Redis opens after it has changed into `dir`.
    fn resolve_input_paths(&mut self) {
        let paths = [
            &mut self.aclfile,
            &mut self.tls_cert_file,
            &mut self.tls_key_file,
            &mut self.tls_client_cert_file,
            &mut self.tls_client_key_file,
            &mut self.tls_ca_cert_file,
        ];
        let Some(directory) = &self.dir else { return };
        for path in paths.into_iter().flatten() {
            if file::is_missing(path) && directory.join(&path).exists() {
                *path = directory.join(&path);
            }
        }
    }

    /// Like [`Self::set_value`], but keeps a relative path as it is, since a later directive may change `dir`.
    fn set_unresolved_value(&mut self, name: &str, value: &str) -> Result<DirectiveOutcome, String> {
        if let Some(setting) = SettingSpec::find_by_name(name) {
            return (setting.set_value)(self, value).map(|()| DirectiveOutcome::Applied);
        }
        Ok(match UnsupportedDirective::from_name(name) {
            Some(UnsupportedDirective::FixedValue(fixed_directive))
                if fixed_directive.check_value(value)? =>
            {
                DirectiveOutcome::Applied
            }
            Some(_) => DirectiveOutcome::Ignored,
            None => DirectiveOutcome::Unknown,
        })
    }

    /// Returns true if the value of the directive `name` may be a password, even if only Redis supports it.
    pub fn is_secret(name: &[u8]) -> bool {
        let name = str::from_utf8(name).unwrap_or_default();
        SettingSpec::find_by_name(name).is_some_and(|setting| setting.is_secret)
            || SECRET_DIRECTIVES.iter().any(|secret_name| secret_name.eq_ignore_ascii_case(name))
    }

    pub fn get_password(&self) -> Option<&[u8]> {
        self.requirepass.as_ref().map(|password| password.expose_secret().as_bytes())
    }

    /// Returns the names that CONFIG GET matches against.
    pub fn iter_setting_names() -> impl Iterator<Item = &'static str> {
        let setting_names = SETTINGS.iter().map(|setting| &*setting.name);
        setting_names
            .chain(SETTING_ALIASES.map(|(alias, _)| alias))
            .chain(FIXED_DIRECTIVES.iter().map(|fixed_directive| fixed_directive.name))
    }

    /// Returns the value of `name` as CONFIG GET reports it, or `None` if `name` is unknown.
    pub fn format_setting(&self, name: &str) -> Option<String> {
        match SettingSpec::find_by_name(name) {
            Some(_) if name == "cluster-enabled" => Some(BooleanFormat::format_value(&self.is_cluster())),
            Some(setting) => Some((setting.format_value)(self)),
            None => FIXED_DIRECTIVES
                .iter()
                .find(|fixed_directive| fixed_directive.name == name)
                .map(|fixed_directive| fixed_directive.value.into()),
        }
    }

    /// Rejects invalid combinations of individually valid settings.
    pub fn validate_settings(&self) -> Result<(), &'static str> {
        let has_tls_port = self.tls_port != 0;
        let requests_client_certificates =
            matches!(self.tls_auth_clients, ClientAuthMode::Required | ClientAuthMode::Optional);
        if self.unixsocket.is_none()
            && (self.bind.is_empty() || (self.port == 0 && self.http_port == 0 && !has_tls_port))
        {
            Err("nothing to listen on: set a port with a bind address, a tls-port or a unixsocket")
        } else if has_tls_port && self.tls_port == self.port {
            Err("port and tls-port are the same; use `port 0` to serve TLS alone")
        } else if self.http_port != 0 && [self.port, self.tls_port].contains(&self.http_port) {
            Err("http-port must differ from port and tls-port")
        } else if self.origin.is_some() && self.http_port == 0 {
            Err("origin needs http-port, on which its pages are served")
        } else if has_tls_port && (self.tls_cert_file.is_none() || self.tls_key_file.is_none()) {
            Err("tls-port needs tls-cert-file and tls-key-file")
        } else if self.tls_client_cert_file.is_some() != self.tls_client_key_file.is_some() {
            Err("tls-client-cert-file and tls-client-key-file must be set together")
        } else if has_tls_port && requests_client_certificates && self.tls_ca_cert_file.is_none() {
            Err("tls-auth-clients needs tls-ca-cert-file, to check clients' certificates against")
        } else if self.disk_path.is_some() != (self.disk_size > 0) {
            Err("the disk tier needs both disk-path and disk-size")
        } else if self.disk_eager && self.disk_path.is_none() {
            Err("disk-eager needs disk-path")
        } else if self.aclfile.is_some() && !self.user.is_empty() {
            Err("users come from aclfile or from user directives, not both; move them into the aclfile")
        } else {
            self.validate_cluster_settings()
        }
    }
}
