//! The session state that a connection publishes for CLIENT LIST and INFO.

/// A snapshot that the connection refreshes after each batch of requests.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClientStatus {
    /// The id of the latest command.
    pub last_command_id: Option<u16>,
    pub database: u8,
    pub flags: ClientFlags,
    pub channel_count: u32,
    pub pattern_count: u32,
    pub shard_channel_count: u32,
    /// The number of commands in the open transaction.
    pub queued_command_count: u32,
    pub watched_key_count: u32,
    /// The client that receives this client's invalidations, or 0 without redirection.
    pub redirect_client_id: u64,
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct ClientFlags: u8 {
        const MONITOR = 1 << 0;
        const SUBSCRIBED = 1 << 1;
        const IN_TRANSACTION = 1 << 2;
        const BLOCKED = 1 << 3;
        const TRACKING = 1 << 4;
        const BROADCAST = 1 << 5;
        const NO_EVICT = 1 << 6;
        const NO_TOUCH = 1 << 7;
    }
}

impl ClientFlags {
    /// Formats the flags as CLIENT LIST does, starting from the lowest bit.
    pub fn to_flag_letters(self) -> String {
        let letters = "OPxbtBeT".chars().enumerate();
        letters.filter(|(bit_index, _)| self.bits() >> bit_index & 1 == 1).map(|(_, letter)| letter).collect()
    }
}

/// The library name and version from CLIENT SETINFO.
#[derive(Clone, Debug, Default)]
pub struct ClientLibraryInfo {
    pub name: Box<str>,
    pub version: Box<str>,
}
