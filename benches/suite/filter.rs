//! Selects the rows to run from the command line, and reports progress.

use std::{cell::Cell, io, time::Instant};

/// The rows that run without arguments, each as its whole `group/name` in lowercase.
const HEADLINE_ROWS: [&str; 18] = [
    "strings/get, pipeline 1",
    "strings/set, pipeline 1",
    "strings/get, pipeline 64",
    "strings/set, pipeline 64",
    "full-cache/skewed, 10% writes, pipeline 1",
    "full-cache/skewed, 10% writes, pipeline 16",
    "full-cache/skewed, 10% writes, pipeline 64",
    "full-cache/uniform writes, pipeline 16",
    "atomic/multi of 2, pipeline 16",
    "atomic/evalsha on 1, pipeline 64",
    "memory/hashes of 10 fields, 64mb overfilled",
    "memory/json records, 64mb overfilled",
    "memory/random 10-90 b, 64mb overfilled",
    "collections/hashes of 300 records",
    "collections/lists of 10000 records",
    "collections/sorted sets of 30 records",
    "collections/hget, pipeline 32",
    "collections/zscore, pipeline 32",
];

enum RowSelection {
    Headline,
    All,
    /// The rows whose `group/name` contains one of these lowercase strings.
    Substrings(Vec<String>),
}

pub struct RowFilter {
    selection: RowSelection,
    started_at: Instant,
    started_row_count: Cell<usize>,
}

impl RowFilter {
    pub fn from_arguments(arguments: impl Iterator<Item = String>) -> Self {
        // Cargo adds flags of its own, such as `--bench`.
        let (flags, substrings): (Vec<_>, Vec<_>) =
            arguments.map(|argument| argument.to_lowercase()).partition(|argument| argument.starts_with('-'));
        let selection = if flags.iter().any(|flag| flag == "--all") {
            RowSelection::All
        } else if substrings.is_empty() {
            eprintln!(
                "running the headline rows; `cargo bench -- FILTER` or `cargo bench -- --all` runs others"
            );
            RowSelection::Headline
        } else {
            RowSelection::Substrings(substrings)
        };
        Self { selection, started_at: Instant::now(), started_row_count: Cell::new(0) }
    }

    pub fn matches_row(&self, group_name: &str, row_name: &str) -> bool {
        let full_name = format!("{group_name}/{row_name}").to_lowercase();
        match &self.selection {
            RowSelection::Headline => HEADLINE_ROWS.contains(&full_name.as_str()),
            RowSelection::All => true,
            RowSelection::Substrings(substrings) => {
                substrings.iter().any(|substring| full_name.contains(substring))
            }
        }
    }

    /// Prints to standard error that a row is starting, so that the tables can be redirected without it.
    pub fn report_progress(&self, group_name: &str, row_name: &str) {
        self.started_row_count.update(|row_count| row_count + 1);
        let total_text = match self.selection {
            RowSelection::Headline => format!(" of {}", HEADLINE_ROWS.len()),
            _ => String::new(),
        };
        let (elapsed_seconds, row_number) =
            (self.started_at.elapsed().as_secs(), self.started_row_count.get());
        eprintln!("[{elapsed_seconds} s, step {row_number}{total_text}] {group_name}/{row_name}");
    }

    /// Fails if the filters selected no row, or if a headline row no longer exists.
    pub fn check_row_count(&self) -> io::Result<()> {
        match (&self.selection, self.started_row_count.get()) {
            (RowSelection::Headline, row_count) if row_count != HEADLINE_ROWS.len() => {
                Err(io::Error::other(format!("ran {row_count} of the {} HEADLINE_ROWS", HEADLINE_ROWS.len())))
            }
            (RowSelection::Substrings(substrings), 0) => {
                Err(io::Error::other(format!("no row's group/name contains any of {substrings:?}")))
            }
            _ => Ok(()),
        }
    }
}
