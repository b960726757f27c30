//! Defines and parses the command line: configuration flags and subcommands.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use clap::{Arg, ArgMatches, Command, value_parser};
use clap_complete::Shell;

use crate::config::{build_flags, normalize_arguments};
use crate::sys::process::read_init_command_line;

pub fn build_cli() -> Command {
    let ping_command = Command::new("ping")
        .about("Check that the server with these settings responds; exits with 0 if so")
        .args(build_flags());
    let cluster_command = Command::new("cluster")
        .about("Manage the cluster of the node with these settings")
        .subcommand_required(true)
        .subcommand(
            Command::new("status")
                .about("Show the nodes, with their slots, memory and lag")
                .args(build_flags()),
        )
        .subcommand(
            Command::new("leave")
                .about("Migrate the node's slots to other nodes, and stop it")
                .args(build_flags()),
        );
    let completions_command = Command::new("completions")
        .about("Print the completion script for a shell")
        .arg(Arg::new("shell").value_name("SHELL").required(true).value_parser(value_parser!(Shell)));
    Command::new("larder")
        .version(env!("CARGO_PKG_VERSION"))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .after_help("Flags override LARDER_* variables, which override the file.")
        .args(build_flags())
        .args_conflicts_with_subcommands(true)
        .disable_help_subcommand(true)
        .subcommands([ping_command, cluster_command, completions_command])
}

/// Parses `arguments`, and returns a one-line message on error. Prints and exits for `--help` and `--version`.
pub fn parse_arguments(arguments: impl IntoIterator<Item = OsString>) -> Result<ArgMatches, String> {
    build_cli().try_get_matches_from(normalize_arguments(arguments)?).map_err(|error| {
        if !error.use_stderr() {
            error.exit();
        }
        let error_text = error.to_string();
        let lines = error_text
            .lines()
            .map(str::trim)
            .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
        let message_lines: Vec<_> =
            lines.filter(|line| !line.is_empty() && !line.starts_with("tip: to pass")).collect();
        format!("{}; see --help", message_lines.join("; ").trim_start_matches("error: ").replace(":;", ":"))
    })
}

/// Returns the server's flags if it is process 1. A container's health check inherits the environment
/// variables, but not the flags.
pub fn read_container_arguments() -> Option<ArgMatches> {
    let command_line = read_init_command_line()?;
    let arguments = command_line
        .strip_suffix(b"\0")?
        .split(|&byte| byte == 0)
        .map(|argument| OsString::from_vec(argument.into()));
    // `docker run --init` prepends its own program and `--`.
    let mut arguments = arguments
        .skip_while(|argument| Path::new(argument).file_name() != Some("larder".as_ref()))
        .peekable();
    arguments.peek()?;
    build_cli()
        .try_get_matches_from(normalize_arguments(arguments).ok()?)
        .ok()
        .filter(|matches| matches.subcommand().is_none())
}
