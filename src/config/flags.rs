//! The settings as command-line flags, in redis-server's syntax.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, ArgMatches, ValueHint, value_parser};

use super::file::{INCLUDE, split_arguments};
use super::load::ConfigDirective;
use super::redis_compat::UnsupportedDirective;
use super::settings::{SETTINGS, SettingSpec};

pub(super) const FILE_ARGUMENT_ID: &str = "file";
/// Carries, as `NAME VALUE`, the flags that `--help` does not list.
const HIDDEN_DIRECTIVE_FLAG: &str = "directive";

/// Builds the positional file argument, and a flag for each setting.
pub fn build_flags() -> Vec<Arg> {
    let file_argument = Arg::new(FILE_ARGUMENT_ID)
        .value_name("FILE")
        .value_parser(value_parser!(PathBuf))
        .value_hint(ValueHint::FilePath)
        .help("A configuration file in the format of redis.conf [env: LARDER_CONFIG]");
    let hidden_flag =
        Arg::new(HIDDEN_DIRECTIVE_FLAG).long(HIDDEN_DIRECTIVE_FLAG).action(ArgAction::Append).hide(true);
    [file_argument, hidden_flag].into_iter().chain(SETTINGS.iter().map(build_flag)).collect()
}

fn build_flag(setting: &'static SettingSpec) -> Arg {
    let default_suffix = match setting.default_value {
        "" => String::new(),
        value => format!(" [default: {value}]"),
    };
    Arg::new(&*setting.name)
        .long(&*setting.name)
        .value_name(setting.placeholder)
        .value_hint(if setting.placeholder == "PATH" { ValueHint::AnyPath } else { ValueHint::Other })
        .action(ArgAction::Append)
        .allow_negative_numbers(true)
        .help_heading("Settings")
        .help(format!("{}{default_suffix} [env: {}]", setting.help, setting.format_env_variable_name()))
}

/// Rewrites redis-server's flag syntax as the `--name=value` that clap accepts. That covers multiple values, a
/// value with a leading `-`, a flag and its value in one argument, and directives that only Redis has.
pub fn normalize_arguments(arguments: impl IntoIterator<Item = OsString>) -> Result<Vec<OsString>, String> {
    let mut arguments = arguments.into_iter().peekable();
    let mut normalized_arguments = Vec::from_iter(arguments.next());
    // A compose file's `command` starts with the program name, which the image's entry point passes on.
    arguments.next_if(|first_argument| first_argument == "redis-server" || first_argument == "valkey-server");
    while let Some(argument) = arguments.next() {
        let flag = argument.to_str().and_then(|text| text.strip_prefix("--")).unwrap_or_default();
        let (name, attached_value) = flag.split_at(flag.find(['=', ' ']).unwrap_or(flag.len()));
        let name = name.to_lowercase();
        let setting = SettingSpec::find_by_name(&name);
        if setting.is_none() && name != INCLUDE && UnsupportedDirective::from_name(&name).is_none() {
            normalized_arguments.push(argument);
            continue;
        }
        let mut values = match attached_value.split_at_checked(1) {
            Some((" ", value)) => split_arguments(value).unwrap_or_else(|_| vec![value.into()]),
            Some((_, value)) => vec![value.into()],
            None => Vec::new(),
        };
        let is_value =
            |next_argument: &OsString| next_argument.to_str().is_some_and(|text| !text.starts_with("--"));
        while values.is_empty() || setting.is_none_or(|setting| setting.is_list) {
            let Some(next_value) = arguments.next_if(is_value) else { break };
            values.push(next_value.to_string_lossy().into());
        }
        // If the rest of an unquoted password were parsed as the file argument, the error would reveal it.
        if arguments.peek().is_some_and(|next_argument| {
            is_value(next_argument) && next_argument != "-h" && !Path::new(next_argument).is_file()
        }) {
            return Err(format!(
                "--{name} takes one value; quote one that has spaces, and put a subcommand first"
            ));
        }
        normalized_arguments.push(match setting {
            Some(setting) if values.is_empty() && setting.name == "cluster" => "--cluster=yes".into(),
            Some(setting) if values.is_empty() => format!("--{}", setting.name).into(),
            Some(setting) => format!("--{}={}", setting.name, values.join(" ")).into(),
            None => format!("--{HIDDEN_DIRECTIVE_FLAG}={name} {}", values.join(" ")).into(),
        });
    }
    Ok(normalized_arguments)
}

/// Returns the flags in `matches` as directives, in command-line order.
pub(super) fn collect_directives(matches: &ArgMatches) -> Vec<ConfigDirective> {
    let mut directives = Vec::new();
    for argument_id in SETTINGS.iter().map(|setting| &*setting.name).chain([HIDDEN_DIRECTIVE_FLAG]) {
        let values = matches.get_many::<String>(argument_id).into_iter().flatten();
        for (argument_index, value) in matches.indices_of(argument_id).into_iter().flatten().zip(values) {
            let (name, value) = match argument_id {
                HIDDEN_DIRECTIVE_FLAG => value.split_once(' ').unwrap_or((value, "")),
                name => (name, value.as_str()),
            };
            directives.push((
                argument_index,
                ConfigDirective::with_single_value(&format!("--{name}"), name, value),
            ));
        }
    }
    directives.sort_by_key(|&(argument_index, _)| argument_index);
    directives.into_iter().map(|(_, directive)| directive).collect()
}
