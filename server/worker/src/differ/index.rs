//! Git's listings of an index and of differences, and its input for changing an index.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub const GITLINK: &str = "160000";

#[derive(Clone, PartialEq)]
pub struct Entry {
    pub mode: String,
    pub id: String,
}

impl Entry {
    pub fn is_gitlink(&self) -> bool {
        self.mode == GITLINK
    }

    pub fn is_regular_file(&self) -> bool {
        self.mode.starts_with("100")
    }
}

/// How an index treats an entry, beside its content.
#[derive(Clone, Copy, PartialEq)]
pub enum Mark {
    None,
    AssumeUnchanged,
    SkipWorktree,
    Unmerged,
}

pub type Index = BTreeMap<PathBuf, (Entry, Mark)>;
/// New entries for an index. `None` removes the path.
pub type Updates = BTreeMap<PathBuf, Option<Entry>>;

pub const LIST: [&str; 4] = ["ls-files", "-z", "-v", "--stage"];

/// Reads what [`LIST`] printed.
pub fn parse(listing: &[u8]) -> Index {
    fields(listing).filter_map(parse_entry).collect()
}

fn parse_entry(line: &[u8]) -> Option<(PathBuf, (Entry, Mark))> {
    let tab = line.iter().position(|byte| *byte == b'\t')?;
    let mut words = str::from_utf8(&line[..tab]).ok()?.split(' ');
    let tag = words.next()?;
    let mode = words.next()?;
    let id = words.next()?;
    let stage = words.next()?;
    let mark = match tag {
        _ if stage != "0" => Mark::Unmerged,
        "S" | "s" => Mark::SkipWorktree,
        "h" => Mark::AssumeUnchanged,
        _ => Mark::None,
    };
    Some((as_path(&line[tab + 1..]).to_owned(), (Entry { mode: mode.to_owned(), id: id.to_owned() }, mark)))
}

pub struct Difference {
    pub path: PathBuf,
    pub old: Option<Entry>,
    pub new: Option<Entry>,
}

/// Reads a raw diff that was printed with `-z`.
pub fn parse_differences(listing: &[u8]) -> Vec<Difference> {
    let entry = |mode: &str, id: &str| (mode != "000000").then(|| Entry { mode: mode.to_owned(), id: id.to_owned() });
    let mut differences = Vec::new();
    for pair in Vec::from_iter(fields(listing)).chunks_exact(2) {
        let header = String::from_utf8_lossy(pair[0]);
        if let [old_mode, new_mode, old_id, new_id, _] = Vec::from_iter(header.trim_start_matches(':').split(' '))[..] {
            let path = as_path(pair[1]).to_owned();
            differences.push(Difference { path, old: entry(old_mode, old_id), new: entry(new_mode, new_id) });
        }
    }
    differences
}

/// The input of `update-index -z --index-info`. A new entry has no mark and no file times, so Git reads its file again.
pub fn index_info(updates: &Updates, id_length: usize) -> Vec<u8> {
    let mut input = Vec::new();
    for (path, entry) in updates {
        let header = match entry {
            Some(Entry { mode, id }) => format!("{mode} {id}\t"),
            None => format!("0 {}\t", "0".repeat(id_length)),
        };
        input.extend(header.as_bytes());
        input.extend(path_list([path]));
    }
    input
}

/// The input of a command with `-z --stdin`.
pub fn path_list(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Vec<u8> {
    let mut input = Vec::new();
    for path in paths {
        input.extend(path.as_ref().as_os_str().as_bytes());
        input.push(0);
    }
    input
}

/// The parts of what a command printed with `-z`.
pub fn fields(listing: &[u8]) -> impl Iterator<Item = &[u8]> {
    listing.split_inclusive(|byte| *byte == 0).map(|field| field.strip_suffix(b"\0").unwrap_or(field))
}

pub fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub fn is_named(path: &Path, name: &str) -> bool {
    path.file_name().is_some_and(|own| own == name)
}
