//! Parses the redis.conf format: one directive per line, `#` comments, quoted arguments and `include`.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::load::{ConfigDirective, ConfigError};
use crate::memory::MIB;
use crate::resp;
use crate::util::glob;

pub(super) const INCLUDE: &str = "include";
const MAX_FILE_BYTES: usize = 4 * MIB;
/// These two limits bound the work caused by files that include each other.
const MAX_INCLUDE_DEPTH: usize = 64;
const MAX_INCLUDED_FILES: usize = 1024;
const WILDCARDS: [char; 3] = ['*', '?', '['];
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Reads the directives of the file at `path`, without expanding `include`.
pub(super) fn read_directives(path: &Path) -> Result<Vec<ConfigDirective>, ConfigError> {
    let bytes = read_bytes(path).map_err(|error| {
        ConfigError::new(format_args!("cannot read the configuration file {}", path.display()), error)
    })?;
    ConfigDirective::parse_lines(bytes, &path.display().to_string())
}

/// Replaces each `include` with the directives of the files that it names.
pub(super) fn expand_includes(directives: Vec<ConfigDirective>) -> Result<Vec<ConfigDirective>, ConfigError> {
    let mut expander = IncludeExpander::default();
    expander.append_directives(directives, 0)?;
    Ok(expander.output)
}

#[derive(Default)]
struct IncludeExpander {
    output: Vec<ConfigDirective>,
    file_count: usize,
}

impl IncludeExpander {
    fn append_directives(
        &mut self,
        directives: Vec<ConfigDirective>,
        depth: usize,
    ) -> Result<(), ConfigError> {
        for directive in directives {
            if directive.name != INCLUDE {
                self.output.push(directive);
                continue;
            }
            let [pattern] = &directive.arguments[..] else {
                return Err(directive.create_error("takes one path"));
            };
            for path in self.find_files(pattern).map_err(|error| directive.create_error(error))? {
                self.file_count += 1;
                if depth >= MAX_INCLUDE_DEPTH || self.file_count > MAX_INCLUDED_FILES {
                    return Err(directive.create_error("too many files; do they include each other?"));
                }
                self.append_directives(read_directives(&path)?, depth + 1)?;
            }
        }
        Ok(())
    }

    /// Searches the working directory, then the `dir` that precedes the `include`.
    fn find_files(&self, pattern: &str) -> io::Result<Vec<PathBuf>> {
        let dir_directive = self.output.iter().rfind(|directive| directive.name == "dir");
        let directory = dir_directive.map(|directive| directive.arguments.concat()).unwrap_or_default();
        for base_directory in ["", &directory] {
            let paths = expand_wildcards(base_directory.into(), pattern)?;
            if !paths.is_empty() {
                return Ok(paths);
            }
        }
        // As in Redis, a wildcard may match nothing, while a missing file is an error when it is read.
        Ok(Vec::from_iter((!pattern.contains(WILDCARDS)).then(|| pattern.into())))
    }
}

/// Returns the existing paths that `pattern` matches under `base_directory`, sorted. As in glob(3), a wildcard does not
/// match a leading dot. An unreadable directory is an error, as a file in it may set a password.
fn expand_wildcards(base_directory: PathBuf, pattern: &str) -> io::Result<Vec<PathBuf>> {
    let mut paths = vec![base_directory];
    for component in Path::new(pattern) {
        let component = component.to_string_lossy();
        if !component.contains(WILDCARDS) {
            for path in &mut paths {
                path.push(&*component);
            }
            continue;
        }
        let name_pattern = component.replace("[!", "[^");
        for parent in std::mem::take(&mut paths) {
            let directory = parent.join(".");
            if is_missing(&directory) {
                continue;
            }
            let add_path_context =
                |error: io::Error| io::Error::other(format!("{}: {error}", parent.display()));
            for entry in fs::read_dir(directory).map_err(add_path_context)? {
                let name = entry?.file_name();
                let is_hidden = name.as_bytes().starts_with(b".") && !component.starts_with('.');
                if !is_hidden && glob::matches_pattern(name_pattern.as_bytes(), name.as_bytes()) {
                    paths.push(parent.join(name));
                }
            }
        }
    }
    // A wildcard can also match a subdirectory, such as a backup in conf.d.
    paths.retain(|path| !is_missing(path) && !path.is_dir());
    paths.sort_by(|left, right| left.as_os_str().cmp(right.as_os_str()));
    Ok(paths)
}

/// Returns true if nothing exists at `path`. A permission error is left for the caller's read to report.
pub(super) fn is_missing(path: &Path) -> bool {
    (path.symlink_metadata())
        .is_err_and(|error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory))
}

/// Reads a text file of at most [`MAX_FILE_BYTES`] in any ASCII-compatible encoding, without its byte order mark.
pub fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_FILE_BYTES {
        return Err(io::Error::other("the file is larger than 4 MiB"));
    }
    if bytes.contains(&0) {
        return Err(create_encoding_error());
    }
    Ok(bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes).into())
}

/// Like [`read_bytes`], but requires UTF-8.
pub(super) fn read_text_file(path: &Path) -> io::Result<String> {
    String::from_utf8(read_bytes(path)?).map_err(|_| create_encoding_error())
}

fn create_encoding_error() -> io::Error {
    io::Error::other("the file is not UTF-8 text; save it as UTF-8")
}

impl ConfigDirective {
    /// Parses the directives in `text`, whose comments may be in any encoding. Errors refer to it as `source_name`.
    pub fn parse_lines(text: impl AsRef<[u8]>, source_name: &str) -> Result<Vec<Self>, ConfigError> {
        let mut directives = Vec::new();
        for (line_index, line_bytes) in split_lines(text.as_ref()).enumerate() {
            let line = String::from_utf8_lossy(line_bytes);
            let line = line.trim();
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let location = format!("{source_name}, line {}", line_index + 1);
            if str::from_utf8(line_bytes).is_err() {
                return Err(ConfigError::new(
                    &location,
                    "the line is not UTF-8 text; save the file as UTF-8",
                ));
            }
            let mut arguments =
                split_arguments(line).map_err(|reason| ConfigError::new(&location, reason))?;
            let name = arguments.remove(0).to_lowercase();
            // In a mistyped line, the text after `=` or `:` is a value, which may be a password.
            let display_name = name.split(['=', ':']).next().unwrap_or_default().escape_debug().to_string();
            directives.push(Self {
                source_location: format!("{location}: {display_name:.64}"),
                name,
                arguments,
            });
        }
        Ok(directives)
    }
}

/// Splits at LF, CRLF and CR.
pub fn split_lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|&byte| byte == b'\n')
        .flat_map(|line| line.strip_suffix(b"\r").unwrap_or(line).split(|&byte| byte == b'\r'))
}

pub(super) fn split_arguments(line: &str) -> Result<Vec<String>, &'static str> {
    let arguments = resp::split_arguments(line.as_bytes()).ok_or("unbalanced quotes")?;
    let decode_utf8 = |argument: &[u8]| {
        String::from_utf8(argument.into()).map_err(|_| "an escape sequence produces invalid UTF-8")
    };
    arguments.as_args().iter().map(decode_utf8).collect()
}
