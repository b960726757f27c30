//! Expands the command templates of a case into requests for one data set.

use std::{io::Write, iter, ops::Range};

use fastrand::Rng;
use larder::internal::ScriptDigest;

use super::cases::{ElementSelection, SCRIPTS};
use crate::client::RequestBatch;

const MAX_RANGE_LENGTH: usize = 500;
const MAX_PIPELINE_DEPTH: usize = 256;
/// A prime, so that its multiples modulo a count visit every key or element once, without locality.
const STRIDE: usize = 611_953;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ElementFormat {
    /// 8 to 16 bytes.
    Short,
    Integer,
    /// 100 to 200 bytes.
    Long,
    /// 1 to 1.25 KiB.
    KiB,
}

#[derive(Clone, Copy)]
pub struct DataSet {
    pub key_count: usize,
    pub element_count: usize,
    pub format: ElementFormat,
}

/// The key and elements that one request accesses.
pub struct RequestTarget {
    key_index: usize,
    element_indexes: Vec<usize>,
    seed: u64,
}

impl DataSet {
    pub fn supports_selection(self, selection: ElementSelection) -> bool {
        match selection {
            // On a million elements, each such command takes the peers several seconds.
            ElementSelection::All => self.key_count > 1,
            ElementSelection::AllNumbers => self.format == ElementFormat::Integer,
            ElementSelection::AllPairs => self.element_count <= 10_000,
            _ => true,
        }
    }

    /// Returns targets that cover every element of every key, in index order if `is_ordered`.
    pub fn generate_fill_targets(self, is_ordered: bool) -> impl Iterator<Item = RequestTarget> {
        let stride = if is_ordered { 1 } else { STRIDE };
        (0..self.key_count).flat_map(move |key_index| {
            (0..self.element_count).step_by(100).map(move |first_fill_index| {
                let fill_indexes = first_fill_index..self.element_count.min(first_fill_index + 100);
                let element_indexes =
                    fill_indexes.map(|fill_index| fill_index * stride % self.element_count).collect();
                RequestTarget {
                    key_index,
                    element_indexes,
                    seed: (key_index * self.element_count + first_fill_index) as u64,
                }
            })
        })
    }

    /// Returns the targets of one pipeline. Targets that select several elements each use a different key.
    pub fn generate_random_targets(self, selection: ElementSelection, rng: &mut Rng) -> Vec<RequestTarget> {
        let range_length = (self.element_count / 3).min(MAX_RANGE_LENGTH);
        // The whole pipeline is written before any reply is read, so it must fit in the socket buffers.
        let max_pipeline_elements = if self.format == ElementFormat::KiB { 400 } else { 4000 };
        let pipeline_depth = match selection {
            ElementSelection::One => max_pipeline_elements,
            ElementSelection::Lowest => self.key_count * (self.element_count - 1),
            ElementSelection::Range | ElementSelection::LowestRange => {
                self.key_count.min(max_pipeline_elements / range_length)
            }
            _ => max_pipeline_elements / self.element_count,
        };
        let first_key_index = rng.usize(..self.key_count);
        let targets = (0..pipeline_depth.clamp(1, MAX_PIPELINE_DEPTH)).map(|request_index| {
            let (start_index, selected_count) = match selection {
                ElementSelection::Lowest => (request_index / self.key_count, 1),
                ElementSelection::LowestRange => (0, range_length),
                ElementSelection::Range => (rng.usize(..=self.element_count - range_length), range_length),
                _ => (rng.usize(..self.element_count), 1),
            };
            let key_index = (first_key_index + request_index * STRIDE) % self.key_count;
            RequestTarget {
                key_index,
                element_indexes: (start_index..start_index + selected_count).collect(),
                seed: rng.u64(..),
            }
        });
        targets.collect()
    }

    pub fn encode_request(self, step: &str, target: &RequestTarget, batch: &mut RequestBatch) {
        let (fixed_arguments, repeated_arguments) = step.split_once("...").unwrap_or((step, ""));
        let [fixed_arguments, repeated_arguments] =
            [fixed_arguments, repeated_arguments].map(|part| part.split_whitespace().collect::<Vec<_>>());
        batch.begin_command(fixed_arguments.len() + repeated_arguments.len() * target.element_indexes.len());
        let mut rng = Rng::with_seed(target.seed);
        let mut output = Vec::new();
        let repeated_parts = target.element_indexes.iter().map(|index| (&repeated_arguments, index));
        for (arguments, &index) in
            iter::once((&fixed_arguments, &target.element_indexes[0])).chain(repeated_parts)
        {
            for argument in arguments {
                let (literal, variable) = argument.split_at(argument.find('$').unwrap_or(argument.len()));
                output.splice(.., literal.bytes());
                self.expand_variable(variable, target, index, &mut rng, &mut output);
                batch.push_argument(&output);
            }
        }
    }

    fn expand_variable(
        self,
        variable: &str,
        target: &RequestTarget,
        index: usize,
        rng: &mut Rng,
        output: &mut Vec<u8>,
    ) {
        let last_index = target.element_indexes[target.element_indexes.len() - 1];
        let get_id = |index| index + target.key_index % 2 * (self.element_count / 2);
        let get_score = |id| id as f64 * 1.5 + 1000.0;
        let _ = match variable {
            "" => Ok(()),
            "$key" => write!(output, "key:{}", target.key_index),
            "$other" => write!(output, "key:{}", (target.key_index + 1) % self.key_count),
            "$out" => write!(output, "out:{}", target.key_index),
            "$name" => return self.write_element_name(2 * get_id(index), output),
            "$Name" => return self.write_element_name(2 * get_id(last_index), output),
            "$new" | "$value" => return self.write_element_name(2 * rng.usize(..4_000_000) + 1, output),
            "$score" => write!(output, "{}", get_score(get_id(index))),
            "$Score" => write!(output, "{}", get_score(get_id(last_index))),
            "$any" => write!(output, "{}", get_score(rng.usize(..self.element_count))),
            "$longitude" => write!(output, "{:.6}", self.compute_degrees(2 * get_id(index))),
            "$latitude" => write!(output, "{:.6}", self.compute_degrees(2 * get_id(index) + 1)),
            "$index" => write!(output, "{index}"),
            "$Index" => write!(output, "{last_index}"),
            "$count" => write!(output, "{}", target.element_indexes.len()),
            "$byte" => write!(output, "{}", rng.u8(..)),
            _ => {
                let (_, source) = SCRIPTS
                    .iter()
                    .find(|(name, _)| *name == variable)
                    .unwrap_or_else(|| panic!("unknown template variable {variable}"));
                output.write_all(&ScriptDigest::from_source(source.as_bytes()))
            }
        };
    }

    /// Returns the coordinate with number `id`, in a square near the equator of 1 km² for each element.
    fn compute_degrees(self, id: usize) -> f64 {
        const KM_PER_DEGREE: f64 = 111.0;
        10.0 + Rng::with_seed(id as u64).f64() * (self.element_count as f64).sqrt() / KM_PER_DEGREE
    }

    /// Appends the name of element `id` to `output`. Names sort in the same order as their ids.
    fn write_element_name(self, id: usize, output: &mut Vec<u8>) {
        let (_, suffix_lengths): (_, Range<usize>) = match self.format {
            ElementFormat::Short => (write!(output, "u{id:06x}:"), 0..9),
            ElementFormat::Integer => (write!(output, "{}", 1_000_000_000 + 97 * id), 0..1),
            ElementFormat::Long => (write!(output, "u{id:06x}:"), 92..193),
            ElementFormat::KiB => (write!(output, "u{id:06x}:"), 1016..1273),
        };
        let mut rng = Rng::with_seed(id as u64);
        let suffix_len = rng.usize(suffix_lengths);
        let suffix_offset = output.len();
        output.resize(suffix_offset + suffix_len, 0);
        rng.fill(&mut output[suffix_offset..]);
        for byte in &mut output[suffix_offset..] {
            *byte = b'0' + *byte % 64;
        }
    }
}
