//! The keyspace notification classes, and their letters in `notify-keyspace-events`.

use std::fmt::{self, Write};
use std::str::FromStr;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct EventClasses: u16 {
        const KEYSPACE = 1 << 0;
        const KEYEVENT = 1 << 1;
        const GENERIC = 1 << 2;
        const STRING = 1 << 3;
        const LIST = 1 << 4;
        const SET = 1 << 5;
        const HASH = 1 << 6;
        const ZSET = 1 << 7;
        const EXPIRED = 1 << 8;
        const EVICTED = 1 << 9;
        const STREAM = 1 << 10;
        const MODULE = 1 << 11;
        const NEW = 1 << 12;
        const KEY_MISS = 1 << 13;
        const OVERWRITTEN = 1 << 14;
        const TYPE_CHANGED = 1 << 15;
        /// The classes that `A` selects: `GENERIC` to `MODULE`.
        const ALL = (1 << 12) - (1 << 2);
    }
}

/// In the order that Redis prints them.
const CLASS_LETTERS: [(char, EventClasses); 17] = [
    ('A', EventClasses::ALL),
    ('g', EventClasses::GENERIC),
    ('$', EventClasses::STRING),
    ('l', EventClasses::LIST),
    ('s', EventClasses::SET),
    ('h', EventClasses::HASH),
    ('z', EventClasses::ZSET),
    ('x', EventClasses::EXPIRED),
    ('e', EventClasses::EVICTED),
    ('t', EventClasses::STREAM),
    ('d', EventClasses::MODULE),
    ('n', EventClasses::NEW),
    ('o', EventClasses::OVERWRITTEN),
    ('c', EventClasses::TYPE_CHANGED),
    ('K', EventClasses::KEYSPACE),
    ('E', EventClasses::KEYEVENT),
    ('m', EventClasses::KEY_MISS),
];

/// The classes of value types that only newer versions of Redis and Valkey have. No key here has such a type.
const ABSENT_TYPE_LETTERS: [char; 4] = ['a', 'b', 'p', 'r'];

impl FromStr for EventClasses {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let find_class = |input_letter| {
            CLASS_LETTERS.iter().find(|(letter, _)| *letter == input_letter).map(|&(_, class)| class)
        };
        let classes: Option<Self> =
            text.chars().filter(|letter| !ABSENT_TYPE_LETTERS.contains(letter)).map(find_class).collect();
        classes.ok_or("Invalid event class character. Use 'Ag$lshzxeKEtmdnoc'.")
    }
}

impl fmt::Display for EventClasses {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut remaining_classes = *self;
        for (letter, class) in CLASS_LETTERS {
            if remaining_classes.contains(class) {
                remaining_classes -= class;
                formatter.write_char(letter)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn letters_are_formatted_in_canonical_order() {
        for (input, expected) in
            [("", ""), ("KEA", "AKE"), ("Egx", "gxE"), ("KEAcoa", "AocKE"), ("mKdtexzhsl$g", "AKm")]
        {
            assert_eq!(input.parse::<EventClasses>().unwrap().to_string(), expected);
        }
        assert!("Kq".parse::<EventClasses>().is_err());
    }
}
