//! Parses the optional shebang line of a script, such as `#!lua flags=no-writes,allow-oom`.

use super::truncate_for_message;
use crate::resp::split_arguments;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct ScriptFlags: u8 {
        const NO_WRITES = 1;
        const ALLOW_OOM = 1 << 1;
        const ALLOW_STALE = 1 << 2;
        const NO_CLUSTER = 1 << 3;
        const ALLOW_CROSS_SLOT_KEYS = 1 << 4;
    }
}

const FLAG_NAMES: [(ScriptFlags, &str); 5] = [
    (ScriptFlags::NO_WRITES, "no-writes"),
    (ScriptFlags::ALLOW_OOM, "allow-oom"),
    (ScriptFlags::ALLOW_STALE, "allow-stale"),
    (ScriptFlags::NO_CLUSTER, "no-cluster"),
    (ScriptFlags::ALLOW_CROSS_SLOT_KEYS, "allow-cross-slot-keys"),
];

impl ScriptFlags {
    pub(super) fn find_flag(matches_name: impl Fn(&[u8]) -> bool) -> Option<Self> {
        FLAG_NAMES.into_iter().find(|(_, name)| matches_name(name.as_bytes())).map(|(flag, _)| flag)
    }

    pub fn iter_flag_names(self) -> impl Iterator<Item = &'static str> {
        FLAG_NAMES.into_iter().filter(move |&(flag, _)| self.contains(flag)).map(|(_, name)| name)
    }
}

/// Splits `source` into its flags and its code. The code keeps the line break, which preserves line numbers.
pub(super) fn split_shebang(source: &[u8]) -> Result<(Option<ScriptFlags>, &[u8]), String> {
    if !source.starts_with(b"#!") {
        return Ok((None, source));
    }
    let (shebang_line, code) =
        source.split_at(memchr::memchr(b'\n', source).ok_or("ERR Invalid script shebang")?);
    let tokens = split_arguments(shebang_line).ok_or("ERR Invalid engine in script shebang")?;
    let tokens = tokens.as_args();
    if tokens.get_argument(0) != b"#!lua" {
        return Err(format!(
            "ERR Unexpected engine in script shebang: {}",
            truncate_for_message(tokens.get_argument(0))
        ));
    }
    let mut flags = ScriptFlags::empty();
    for option in tokens.skip(1).iter() {
        let Some(flag_names) = option.strip_prefix(b"flags=") else {
            return Err(format!("ERR Unknown lua shebang option: {}", truncate_for_message(option)));
        };
        for name in flag_names.split(|&byte| byte == b',').filter(|_| !flag_names.is_empty()) {
            flags |= ScriptFlags::find_flag(|flag_name| flag_name == name).ok_or_else(|| {
                format!("ERR Unexpected flag in script shebang: {}", truncate_for_message(name))
            })?;
        }
    }
    Ok((Some(flags), code))
}
