//! The value types of settings other than numbers and paths.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs};
use std::str::FromStr;

use super::format::parse_choice;

/// A string that must not appear in a log or a reply.
#[derive(Clone, PartialEq, Eq)]
pub struct SecretString(String);

impl SecretString {
    pub const REDACTED: &str = "(redacted)";

    pub fn expose_secret(&self) -> &str {
        &self.0
    }
}

impl From<&str> for SecretString {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl fmt::Debug for SecretString {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(Self::REDACTED)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BindAddress {
    pub ip: IpAddr,
    /// If true, the server starts even if the address is unavailable.
    pub is_optional: bool,
}

impl FromStr for BindAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, is_optional) = text.strip_prefix('-').map_or((text, false), |host| (host, true));
        let ip = match host {
            "*" => Ipv4Addr::UNSPECIFIED.into(),
            "::*" => Ipv6Addr::UNSPECIFIED.into(),
            // Like Redis, prefer a host name's IPv4 address, which sorts first.
            _ => ((host, 0)
                .to_socket_addrs()
                .ok()
                .and_then(|addresses| addresses.map(|address| address.ip()).min()))
            .ok_or_else(|| format!("{host:?} is neither an IP address nor a known host name"))?,
        };
        Ok(Self { ip, is_optional })
    }
}

impl fmt::Display for BindAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}{}", if self.is_optional { "-" } else { "" }, self.ip)
    }
}

/// Defines an enum with `FromStr` and `Display` for the given names. A variant is displayed as its first name.
macro_rules! define_choice_enum {
    ($(#[$doc:meta])* $type:ident { $($variant:ident = $name:literal $(| $alias:literal)*,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $type {
            $($variant,)+
        }

        impl FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                parse_choice(text, &[$(($name, Self::$variant), $(($alias, Self::$variant),)*)+])
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$variant => $name,)+
                })
            }
        }
    };
}

define_choice_enum!(LogLevel {
    Debug = "debug",
    Verbose = "verbose",
    Notice = "notice" | "info",
    Warning = "warning" | "warn",
    Nothing = "nothing",
});

define_choice_enum!(LogFormat {
    Text = "text" | "legacy",
    Json = "json",
});

define_choice_enum!(
    /// Whether TLS clients must present a certificate.
    ClientAuthMode {
        Auto = "auto",
        Required = "yes",
        Optional = "optional",
        Ignored = "no",
    }
);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsVersions {
    Both,
    Only12,
    Only13,
}

impl FromStr for TlsVersions {
    type Err = String;

    /// As in Redis, an empty list selects the default. TLS 1.0 and 1.1 may be listed, but are never offered.
    fn from_str(text: &str) -> Result<Self, String> {
        const MINOR_VERSIONS: [(&str, u8); 4] =
            [("TLSv1", 0), ("TLSv1.1", 1), ("TLSv1.2", 2), ("TLSv1.3", 3)];
        let parse_version = |name| parse_choice(name, &MINOR_VERSIONS);
        let versions = text.split_whitespace().map(parse_version).collect::<Result<Vec<_>, _>>();
        match versions.map(|versions| (versions.is_empty(), versions.contains(&2), versions.contains(&3))) {
            Ok((true, ..) | (_, true, true)) => Ok(Self::Both),
            Ok((_, true, false)) => Ok(Self::Only12),
            Ok((_, false, true)) => Ok(Self::Only13),
            _ => Err("argument(s) must be one of the following: TLSv1.2 TLSv1.3, TLSv1.2, TLSv1.3".into()),
        }
    }
}

impl fmt::Display for TlsVersions {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Both => "TLSv1.2 TLSv1.3",
            Self::Only12 => "TLSv1.2",
            Self::Only13 => "TLSv1.3",
        })
    }
}

/// A scheme, a host and an optional path prefix, without a trailing slash.
#[derive(Clone, Debug)]
pub struct OriginUrl(String);

impl OriginUrl {
    pub fn is_https(&self) -> bool {
        self.0.starts_with("https:")
    }
}

impl FromStr for OriginUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let url =
            hyper::Uri::from_str(text).ok().filter(|_| !text.contains(['@', '?', '#'])).unwrap_or_default();
        match (url.scheme_str(), url.authority()) {
            (Some(scheme @ ("http" | "https")), Some(host))
                if !host.host().is_empty() && (host.port().is_some() || host.host() == host) =>
            {
                Ok(Self(format!("{scheme}://{host}{}", url.path().trim_end_matches('/'))))
            }
            _ => Err("expected a URL such as http://app:8000, with no user or query".into()),
        }
    }
}

impl fmt::Display for OriginUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
