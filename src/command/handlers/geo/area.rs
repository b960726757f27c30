//! Distances on a spherical Earth, and the grid cells that cover the area of a search.

use std::f64::consts::PI;
use std::ops::Range;

use arrayvec::ArrayVec;

use super::geohash::{GridCell, MAX_PRECISION_BITS, Position};

const EARTH_RADIUS_METERS: f64 = 6_372_797.560_856;
/// Half the width of the Web Mercator projection.
const MAX_MERCATOR_METERS: f64 = 20_037_726.37;
const RADIANS_PER_DEGREE: f64 = PI / 180.0;
/// The steps east and north to each cell of a search. This is the order of the results of an unsorted search.
const NEIGHBOR_STEPS: [(i64, i64); 9] =
    [(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, 1), (1, -1), (-1, -1)];

/// Returns the great-circle distance in meters, by the haversine formula.
pub fn compute_distance(start: Position, end: Position) -> f64 {
    DistanceOrigin::new(start).compute_distance(end)
}

/// A position with the cosine of its latitude, which every distance from it needs.
#[derive(Clone, Copy)]
struct DistanceOrigin {
    position: Position,
    latitude_cosine: f64,
}

impl DistanceOrigin {
    fn new(position: Position) -> Self {
        Self { position, latitude_cosine: (position.latitude * RADIANS_PER_DEGREE).cos() }
    }

    fn compute_distance(self, end: Position) -> f64 {
        let longitude_sine = (compute_angle(self.position.longitude, end.longitude) / 2.0).sin();
        if longitude_sine == 0.0 {
            return self.compute_latitude_distance(end);
        }
        let latitude_sine = (compute_angle(self.position.latitude, end.latitude) / 2.0).sin();
        let haversine = latitude_sine * latitude_sine
            + self.latitude_cosine * Self::new(end).latitude_cosine * longitude_sine * longitude_sine;
        // Rounding can give more than 1 for antipodes, whose arcsine is NaN.
        2.0 * EARTH_RADIUS_METERS * haversine.min(1.0).sqrt().asin()
    }

    #[inline]
    fn compute_latitude_distance(self, end: Position) -> f64 {
        EARTH_RADIUS_METERS * compute_angle(self.position.latitude, end.latitude).abs()
    }
}

/// Returns the signed difference in radians.
#[inline]
fn compute_angle(start_degrees: f64, end_degrees: f64) -> f64 {
    end_degrees * RADIANS_PER_DEGREE - start_degrees * RADIANS_PER_DEGREE
}

#[derive(Clone, Copy)]
pub enum Shape {
    Circle { radius_meters: f64 },
    Box { half_width_meters: f64, half_height_meters: f64 },
}

#[derive(Clone, Copy)]
pub struct SearchArea {
    center: DistanceOrigin,
    shape: Shape,
}

impl SearchArea {
    pub fn new(center: Position, shape: Shape) -> Self {
        Self { center: DistanceOrigin::new(center), shape }
    }

    /// Returns the distance of `position` from the center in meters, or `None` if it is outside the area.
    #[inline]
    pub fn find_distance(&self, position: Position) -> Option<f64> {
        /// Keeps rounding errors from rejecting a position whose haversine distance equals the radius.
        const RADIUS_TOLERANCE: f64 = 1.000_001;
        let latitude_meters = self.center.compute_latitude_distance(position);
        match self.shape {
            Shape::Circle { radius_meters } => (latitude_meters <= radius_meters * RADIUS_TOLERANCE)
                .then(|| self.center.compute_distance(position))
                .filter(|distance_meters| *distance_meters <= radius_meters),
            Shape::Box { half_width_meters, half_height_meters } => {
                let on_center_meridian = Position { longitude: self.center.position.longitude, ..position };
                let is_inside = latitude_meters <= half_height_meters
                    && compute_distance(position, on_center_meridian) <= half_width_meters;
                is_inside.then(|| self.center.compute_distance(position))
            }
        }
    }

    /// Returns the center's cell and those of its neighbors that the area may reach.
    pub fn find_covering_cells(&self) -> ArrayVec<GridCell, 9> {
        let (longitudes, latitudes) = self.compute_bounding_box();
        let mut precision_bits = self.estimate_precision_bits();
        let estimated_cell = GridCell::from_position(self.center.position, precision_bits);
        let north_east = estimated_cell.get_neighbor(1, 1);
        let south_west = estimated_cell.get_neighbor(-1, -1);
        let is_too_small = north_east.get_latitudes().end < latitudes.end
            || north_east.get_longitudes().end < longitudes.end
            || south_west.get_latitudes().start > latitudes.start
            || south_west.get_longitudes().start > longitudes.start;
        if is_too_small && precision_bits > 1 {
            precision_bits -= 1;
        }
        let center_cell = GridCell::from_position(self.center.position, precision_bits);
        let is_beyond_area = |step_count: i64, cell_degrees: Range<f64>, area_degrees: &Range<f64>| {
            step_count < 0 && cell_degrees.start < area_degrees.start
                || step_count > 0 && cell_degrees.end > area_degrees.end
        };
        let mut cells = ArrayVec::new();
        for (east_steps, north_steps) in NEIGHBOR_STEPS {
            // With one bit, the area can be so large that its bounding box is meaningless.
            let is_excluded = precision_bits > 1
                && (is_beyond_area(east_steps, center_cell.get_longitudes(), &longitudes)
                    || is_beyond_area(north_steps, center_cell.get_latitudes(), &latitudes));
            let cell = center_cell.get_neighbor(east_steps, north_steps);
            if !is_excluded && !cells.contains(&cell) {
                cells.push(cell);
            }
        }
        cells
    }

    /// Returns the area's ranges of longitude and latitude.
    fn compute_bounding_box(&self) -> (Range<f64>, Range<f64>) {
        let Position { longitude, latitude } = self.center.position;
        let (half_width_meters, half_height_meters) = match self.shape {
            Shape::Circle { radius_meters } => (radius_meters, radius_meters),
            Shape::Box { half_width_meters, half_height_meters } => (half_width_meters, half_height_meters),
        };
        let height_degrees = half_height_meters / EARTH_RADIUS_METERS / RADIANS_PER_DEGREE;
        // The area spans the most longitude at its edge nearest to the pole.
        let edge_cosine = ((latitude.abs() + height_degrees) * RADIANS_PER_DEGREE).cos();
        let width_degrees = half_width_meters / EARTH_RADIUS_METERS / edge_cosine / RADIANS_PER_DEGREE;
        (
            longitude - width_degrees..longitude + width_degrees,
            latitude - height_degrees..latitude + height_degrees,
        )
    }

    /// Returns a precision whose cells are usually larger than the area's radius.
    fn estimate_precision_bits(&self) -> u32 {
        let radius_meters = match self.shape {
            Shape::Circle { radius_meters } => radius_meters,
            Shape::Box { half_width_meters, half_height_meters } => {
                half_width_meters.hypot(half_height_meters)
            }
        };
        let doubling_count = (0..32)
            .take_while(|exponent| radius_meters * f64::from(1u32 << exponent) < MAX_MERCATOR_METERS)
            .count() as u32;
        // Cells are narrower near the poles.
        let latitude = self.center.position.latitude.abs();
        let margin_bits = 1 + u32::from(latitude > 66.0) + u32::from(latitude > 80.0);
        doubling_count.saturating_sub(margin_bits).clamp(1, MAX_PRECISION_BITS)
    }
}
