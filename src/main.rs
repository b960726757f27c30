use std::panic;
use std::process::{self, ExitCode};

use larder::Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

fn main() -> ExitCode {
    // A panic must not leave a server that lacks a thread. Lua's errors rule out `panic = "abort"`.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort();
    }));
    larder::run_cli()
}
