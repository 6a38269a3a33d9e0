//! Reads a patch that `git diff-index --binary --patch` wrote. All changes are counted, but only those within
//! the [`Limits`] are kept.

use std::io::{self, BufRead, Read};

const MAX_LINE_BYTES: u64 = 10_000;
/// A line counts toward the limits once more for each this many bytes.
const BYTES_PER_LINE: usize = 200;

#[derive(Clone, Copy)]
pub struct Limits {
    pub files: usize,
    pub lines: usize,
    pub lines_per_file: usize,
}

#[derive(Default)]
pub struct Patch {
    pub files: Vec<File>,
    /// This count, `added` and `removed` include the files that were not kept.
    pub file_count: usize,
    pub added: u64,
    pub removed: u64,
}

#[derive(Default)]
pub struct File {
    pub path: String,
    /// Such as `new` or `binary`.
    pub notes: Vec<String>,
    pub added: u64,
    pub removed: u64,
    pub rows: Vec<Row>,
    /// Whether its rows exceeded the limits, and were dropped.
    pub is_too_long: bool,
    counted_lines: usize,
}

#[derive(Debug, PartialEq)]
pub struct Row {
    /// `+`, `-` or a space; `@` for a hunk's heading, and `\` for a remark.
    pub sign: char,
    pub old: Option<u64>,
    pub new: Option<u64>,
    /// The text in three parts. The middle part is what differs between a removed row and its replacement.
    pub text: [String; 3],
}

impl Row {
    pub fn kind(&self) -> &'static str {
        match self.sign {
            '+' => "added",
            '-' => "removed",
            ' ' => "same",
            _ => "hunk",
        }
    }
}

impl Patch {
    /// If `only` is given, all other files are skipped.
    pub fn read(mut reader: impl BufRead, only: Option<&str>, mut limits: Limits) -> io::Result<Self> {
        let mut patch = Self::default();
        let mut file = None::<File>;
        // The next line's numbers, once the file's header is over.
        let mut numbers = None;
        while let Some(line) = next_line(&mut reader)? {
            if let Some(paths) = line.strip_prefix("diff --git ") {
                patch.add(file.take(), &mut limits);
                let path = parse_path(paths);
                file = only.is_none_or(|only| only == path).then(|| File { path, ..File::default() });
                numbers = None;
            } else if let Some(file) = &mut file {
                numbers = parse_hunk_start(&line).or(numbers);
                match &mut numbers {
                    Some(numbers) => file.add_row(&line, numbers, limits.lines.min(limits.lines_per_file)),
                    None => file.notes.extend(parse_note(&line)),
                }
            }
        }
        patch.add(file, &mut limits);
        Ok(patch)
    }

    fn add(&mut self, file: Option<File>, limits: &mut Limits) {
        let Some(mut file) = file else { return };
        self.file_count += 1;
        self.added += file.added;
        self.removed += file.removed;
        if self.files.len() < limits.files {
            if !file.is_too_long {
                limits.lines -= file.counted_lines;
            }
            mark_differences(&mut file.rows);
            self.files.push(file);
        }
    }
}

impl File {
    fn add_row(&mut self, line: &str, (old, new): &mut (u64, u64), max_lines: usize) {
        let mut characters = line.chars();
        let sign = characters.next().unwrap_or(' ');
        self.added += u64::from(sign == '+');
        self.removed += u64::from(sign == '-');
        self.counted_lines += 1 + line.len() / BYTES_PER_LINE;
        self.is_too_long = self.counted_lines > max_lines;
        if self.is_too_long {
            self.rows = Vec::new();
            return;
        }
        let next = |number: &mut u64| std::mem::replace(number, number.saturating_add(1));
        let old = matches!(sign, ' ' | '-').then(|| next(old));
        let new = matches!(sign, ' ' | '+').then(|| next(new));
        let text = escape_invisible(if sign == '@' { line } else { characters.as_str() });
        self.rows.push(Row { sign, old, new, text: [text, String::new(), String::new()] });
    }
}

fn next_line(reader: &mut impl BufRead) -> io::Result<Option<String>> {
    let mut bytes = Vec::new();
    if reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes)? == 0 {
        return Ok(None);
    }
    let is_cut = bytes.pop_if(|last| *last == b'\n').is_none() && reader.skip_until(b'\n')? > 1;
    let mut line = String::from_utf8_lossy(&bytes).into_owned();
    if is_cut {
        line.push_str(" … (the patch has the rest)");
    }
    Ok(Some(line))
}

/// Parses `a/PATH b/PATH`. Without renames both paths are the same, so the middle is known even if they have spaces.
fn parse_path(paths: &str) -> String {
    let second = paths.get(paths.len() / 2 + 1..).unwrap_or(paths);
    let Some(quoted) = second.strip_prefix("\"b/").and_then(|rest| rest.strip_suffix('"')) else {
        return escape_invisible(second.strip_prefix("b/").unwrap_or(second));
    };
    // Git quotes an unusual path, with the escapes of C.
    let mut bytes = Vec::new();
    let mut rest = quoted.as_bytes();
    loop {
        let (byte, length) = match rest {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', ..] => ((a & 7) << 6 | (b & 7) << 3 | c & 7, 4),
            [b'\\', letter, ..] => {
                (b"abtnvfr".iter().position(|known| known == letter).map_or(*letter, |at| 7 + at as u8), 2)
            }
            [byte, ..] => (*byte, 1),
            [] => return escape_invisible(&String::from_utf8_lossy(&bytes)),
        };
        bytes.push(byte);
        rest = &rest[length..];
    }
}

fn parse_note(header: &str) -> Option<String> {
    let kind = |mode| match mode {
        "100755" => ", executable",
        "120000" => ", symbolic link",
        "160000" => ", submodule",
        _ => "",
    };
    Some(match header.rsplit_once(' ')? {
        ("new file mode", mode) => format!("new{}", kind(mode)),
        ("deleted file mode", _) => "deleted".to_owned(),
        ("new mode", "100755") => "made executable".to_owned(),
        ("new mode", _) => "made not executable".to_owned(),
        ("GIT binary", "patch") => "binary".to_owned(),
        _ => return None,
    })
}

/// Parses `@@ -OLD,COUNT +NEW,COUNT @@`.
fn parse_hunk_start(line: &str) -> Option<(u64, u64)> {
    let (old, new) = line.strip_prefix("@@ -")?.split_once(" +")?;
    let first = |range: &str| range.split([',', ' ']).next()?.parse().ok();
    Some((first(old)?, first(new)?))
}

/// A reviewer must see what the compiler will, so no character may be invisible or reorder the text around it.
fn escape_invisible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\t' => shown.push(character),
            '\0'..' ' => shown.extend(char::from_u32(0x2400 + u32::from(character))),
            _ if is_invisible(character) => shown += &format!("⟨U+{:04X}⟩", u32::from(character)),
            _ => shown.push(character),
        }
    }
    shown
}

/// Controls, format characters, fillers and tags.
fn is_invisible(character: char) -> bool {
    matches!(u32::from(character),
        0x7f..=0x9f | 0xad | 0x34f | 0x61c | 0x115f | 0x1160 | 0x180e | 0x200b..=0x200f | 0x2028..=0x202e
        | 0x2060..=0x206f | 0x3164 | 0xfeff | 0xffa0 | 0xfff9..=0xfffb | 0xe0000..=0xe01ef)
}

/// Where rows are replaced by the same number of rows, marks the text between each pair's common prefix and suffix.
fn mark_differences(rows: &mut [Row]) {
    for change in rows.chunk_by_mut(|a, b| matches!((a.sign, b.sign), ('-', '-' | '+') | ('+', '+'))) {
        let (removed, added) = change.split_at_mut(change.partition_point(|row| row.sign == '-'));
        if removed.len() != added.len() {
            continue;
        }
        for (old, new) in removed.iter_mut().zip(added) {
            let (a, b) = (&old.text[0], &new.text[0]);
            let start = common_prefix_bytes(a.chars(), b.chars());
            let end = common_prefix_bytes(a[start..].chars().rev(), b[start..].chars().rev());
            if start + end > a.len().min(b.len()) / 3 {
                for text in [&mut old.text, &mut new.text] {
                    text[2] = text[0].split_off(text[0].len() - end);
                    text[1] = text[0].split_off(start);
                }
            }
        }
    }
}

fn common_prefix_bytes(a: impl Iterator<Item = char>, b: impl Iterator<Item = char>) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).map(|(character, _)| character.len_utf8()).sum()
}
