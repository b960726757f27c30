//! The package's build script. It compiles Lua 5.1 with the settings in `config.h`.
#![allow(unsafe_code)]

use std::env;

const CONFIG_HEADER: &str = "src/script/lua/config.h";

fn main() {
    println!("cargo::rerun-if-changed={CONFIG_HEADER}");
    // Errors unwind through Lua's frames, and its range checks rely on signed integers that wrap. Hidden
    // functions can be inlined.
    let lua_flags =
        format!("-fexceptions -fwrapv -fvisibility=hidden -iquote . -DLUA_USER_H=\"{CONFIG_HEADER}\"");
    let user_flags = env::var("CFLAGS").unwrap_or_default();
    // SAFETY: this process has one thread. The variable is the only way to pass flags through `lua_src`.
    unsafe { env::set_var("CFLAGS", format!("{user_flags} {lua_flags}")) };
    // A debug build has Lua's assertions on the use of its API.
    let has_assertions = env::var_os("CARGO_CFG_DEBUG_ASSERTIONS").is_some();
    lua_src::Build::new().debug(has_assertions).build(lua_src::Lua51).print_cargo_metadata();
}
