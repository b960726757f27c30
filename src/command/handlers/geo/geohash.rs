//! Geohashes. A member's score interleaves the bits of its column and row in a grid of 2^26 by 2^26 cells.
//!
//! The order of the floating-point operations determines the last digits of a reply, which must equal Redis's.

use std::ops::Range;

pub const MAX_PRECISION_BITS: u32 = 26;
const LONGITUDE_AXIS: Axis = Axis { max_degrees: 180.0 };
/// The limit of the Web Mercator projection.
const LATITUDE_AXIS: Axis = Axis { max_degrees: 85.051_128_78 };
/// The axis of a standard geohash string.
const FULL_LATITUDE_AXIS: Axis = Axis { max_degrees: 90.0 };
const BASE32_ALPHABET: &[u8; 32] = b"0123456789bcdefghjkmnpqrstuvwxyz";
/// The masks of alternating groups of 1, 2, 4, 8, 16 and 32 bits.
const BIT_GROUP_MASKS: [u64; 6] =
    [u64::MAX / 3, u64::MAX / 5, u64::MAX / 17, u64::MAX / 257, u64::MAX / 65_537, u32::MAX as u64];

/// An axis from `-max_degrees` to `max_degrees`, which is divided into 2^`precision_bits` intervals.
#[derive(Clone, Copy)]
struct Axis {
    max_degrees: f64,
}

impl Axis {
    #[inline]
    fn to_index(self, degrees: f64, precision_bits: u32) -> u64 {
        ((degrees + self.max_degrees) / (2.0 * self.max_degrees) * f64::from(1u32 << precision_bits)) as u64
    }

    #[inline]
    fn get_interval(self, index: u64, precision_bits: u32) -> Range<f64> {
        let to_degrees = |index: u64| {
            index as f64 / f64::from(1u32 << precision_bits) * (2.0 * self.max_degrees) - self.max_degrees
        };
        to_degrees(index)..to_degrees(index + 1)
    }

    #[inline]
    fn get_midpoint(self, index: u64) -> f64 {
        let interval = self.get_interval(index, MAX_PRECISION_BITS);
        ((interval.start + interval.end) / 2.0).clamp(-self.max_degrees, self.max_degrees)
    }
}

/// A position in degrees.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position {
    pub longitude: f64,
    pub latitude: f64,
}

impl Position {
    pub fn is_valid(self) -> bool {
        self.longitude.abs() <= LONGITUDE_AXIS.max_degrees && self.latitude.abs() <= LATITUDE_AXIS.max_degrees
    }

    /// Returns the center of the cell that `score` encodes. Any score gives a valid position.
    #[inline]
    pub fn from_score(score: f64) -> Self {
        let bits = score as u64;
        Self {
            longitude: LONGITUDE_AXIS.get_midpoint(gather_even_bits(bits >> 1)),
            latitude: LATITUDE_AXIS.get_midpoint(gather_even_bits(bits)),
        }
    }

    #[inline]
    pub fn to_score(self) -> f64 {
        GridCell::from_position(self, MAX_PRECISION_BITS).to_bits() as f64
    }

    /// Returns the standard geohash string. Its last character is always `0`, because a score has only 52 bits.
    pub fn to_geohash(self) -> [u8; 11] {
        let row = FULL_LATITUDE_AXIS.to_index(self.latitude, MAX_PRECISION_BITS);
        let bits = GridCell { row, ..GridCell::from_position(self, MAX_PRECISION_BITS) }.to_bits();
        std::array::from_fn(|index| match index {
            0..10 => BASE32_ALPHABET[(bits >> (47 - 5 * index)) as usize % 32],
            _ => b'0',
        })
    }
}

/// A cell in a grid with 2^`precision_bits` columns and rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GridCell {
    column: u64,
    row: u64,
    precision_bits: u32,
}

impl GridCell {
    #[inline]
    pub fn from_position(position: Position, precision_bits: u32) -> Self {
        Self {
            column: LONGITUDE_AXIS.to_index(position.longitude, precision_bits),
            row: LATITUDE_AXIS.to_index(position.latitude, precision_bits),
            precision_bits,
        }
    }

    /// Returns the cell that is `east_steps` columns and `north_steps` rows away. The grid wraps around.
    pub fn get_neighbor(self, east_steps: i64, north_steps: i64) -> Self {
        let move_index = |index: u64, step_count| match step_count {
            // The maximum coordinate has an index just outside the grid, which must be kept.
            0 => index,
            _ => index.wrapping_add_signed(step_count) % (1 << self.precision_bits),
        };
        Self { column: move_index(self.column, east_steps), row: move_index(self.row, north_steps), ..self }
    }

    pub fn get_longitudes(self) -> Range<f64> {
        LONGITUDE_AXIS.get_interval(self.column, self.precision_bits)
    }

    pub fn get_latitudes(self) -> Range<f64> {
        LATITUDE_AXIS.get_interval(self.row, self.precision_bits)
    }

    /// Returns the scores of all positions in the cell.
    pub fn get_scores(self) -> Range<f64> {
        let shift_bits = 2 * (MAX_PRECISION_BITS - self.precision_bits);
        (self.to_bits() << shift_bits) as f64..((self.to_bits() + 1) << shift_bits) as f64
    }

    #[inline]
    fn to_bits(self) -> u64 {
        spread_to_even_bits(self.column) << 1 | spread_to_even_bits(self.row)
    }
}

#[inline]
fn spread_to_even_bits(bits: u64) -> u64 {
    (0..5).rfold(bits, |bits, level| (bits | bits << (1 << level)) & BIT_GROUP_MASKS[level])
}

#[inline]
fn gather_even_bits(bits: u64) -> u64 {
    (0..5).fold(bits & BIT_GROUP_MASKS[0], |bits, level| {
        (bits | bits >> (1 << level)) & BIT_GROUP_MASKS[level + 1]
    })
}
