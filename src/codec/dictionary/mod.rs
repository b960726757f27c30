//! Trains Zstandard dictionaries on the values being compressed.
//!
//! Similar values form a *value class*, identified by an n-gram `profile`. *Unclassified* values belong to the
//! default class. Workers collect `samples` of each class. The `trainer` clusters unclassified samples to discover
//! new classes. When a class's `schedule` is due, it builds a candidate from the `common_strings` of its samples.
//! A candidate that passes the holdout `evaluation` is published to workers through the `registry`.
//!
//! All intervals are measured in bytes of traffic, so an idle cache does no training.

mod common_strings;
mod evaluation;
mod limits;
mod prepared;
mod profile;
mod ref_count;
mod registry;
mod samples;
mod schedule;
mod trainer;
mod value_class;

pub use prepared::{DecoderDictionary, EncoderDictionary};
pub use registry::DictionaryRegistry;
pub use trainer::DictionaryTrainer;
