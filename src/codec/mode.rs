//! The `compression` setting.

use std::fmt;
use std::str::FromStr;

/// The codec for new frames. Frames written under any other mode remain readable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompressionMode {
    None,
    Snappy,
    Gzip,
    /// Zstandard without dictionaries.
    Zstd,
    /// Zstandard with dictionaries learned from the values.
    Auto,
}

impl CompressionMode {
    /// Every mode, in the order of their discriminants.
    pub const ALL: [Self; 5] = [Self::None, Self::Snappy, Self::Gzip, Self::Zstd, Self::Auto];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Snappy => "snappy",
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
            Self::Auto => "auto",
        }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected one of none, snappy, gzip, zstd and auto")]
pub struct ParseCompressionModeError;

impl FromStr for CompressionMode {
    type Err = ParseCompressionModeError;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::ALL
            .into_iter()
            .find(|mode| mode.as_str().eq_ignore_ascii_case(name))
            .ok_or(ParseCompressionModeError)
    }
}

impl fmt::Display for CompressionMode {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_in_any_case() {
        for mode in CompressionMode::ALL {
            assert_eq!(mode.to_string().parse(), Ok(mode));
            assert_eq!(mode.as_str().to_uppercase().parse(), Ok(mode));
            assert_eq!(CompressionMode::ALL[mode as usize], mode);
        }
        assert_eq!("lz4".parse::<CompressionMode>(), Err(ParseCompressionModeError));
    }
}
