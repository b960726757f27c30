//! Tests of the `larder` binary as a child process: startup, shutdown, logging and listeners.

mod layers;
mod limits;
mod process;
mod restart;
mod sandbox;
mod scripts;
mod settings;
mod sizing;
mod startup;
mod system_calls;
mod tls;
