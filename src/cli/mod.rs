//! The `larder` executable: command-line parsing, logging, subcommands and the server's lifecycle.

mod arguments;
mod client;
mod cluster;
mod logging;
mod ping;
mod serve;

use std::env;
use std::error::Error;
use std::io::{Write, stdout};
use std::process::ExitCode;

use clap::ArgMatches;
use clap_complete::Shell;

use crate::config::{self, Config, ConfigError, LogFormat};
use crate::sys::code_pages::minimize_resident_code;

pub fn run_cli() -> ExitCode {
    let mut log_format = LogFormat::Text;
    match dispatch_subcommand(&mut log_format) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            logging::log_fatal_error(log_format, &error);
            ExitCode::FAILURE
        }
    }
}

/// Runs the selected subcommand or the server. Sets `log_format` after loading the server's configuration.
fn dispatch_subcommand(log_format: &mut LogFormat) -> Result<(), Box<dyn Error>> {
    minimize_resident_code();
    let matches = arguments::parse_arguments(env::args_os())?;
    match matches.subcommand() {
        Some(("ping", flags)) => {
            ping::ping_server(&load_server_config(flags)?)?;
            Ok(writeln!(stdout(), "PONG")?)
        }
        Some(("cluster", flags)) => {
            let (subcommand_name, flags) = flags.subcommand().expect("a required subcommand");
            let config = load_server_config(flags)?;
            if subcommand_name == "leave" {
                cluster::leave_cluster(&config)
            } else {
                cluster::print_cluster_status(&config)
            }
        }
        Some(("completions", flags)) => {
            let shell = *flags.get_one::<Shell>("shell").expect("a required argument");
            let mut completion_script = Vec::new();
            clap_complete::generate(shell, &mut arguments::build_cli(), "larder", &mut completion_script);
            Ok(stdout().write_all(&completion_script)?)
        }
        _ => {
            let loaded_config = config::load_config(&matches, env::vars_os())?;
            *log_format = loaded_config.config.log_format;
            serve::run_server_process(loaded_config)
        }
    }
}

/// Loads the configuration of the server that a subcommand connects to.
fn load_server_config(flags: &ArgMatches) -> Result<Config, ConfigError> {
    let container_flags = if flags.args_present() { None } else { arguments::read_container_arguments() };
    Ok(config::load_config(container_flags.as_ref().unwrap_or(flags), env::vars_os())?.config)
}
