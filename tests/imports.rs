//! Checks the direction of imports between the top-level modules of a crate, by reading its sources.
//!
//! Control's modules have levels. The worker's and the protocol's only must not form a cycle. Modules named `tests` may
//! import anything.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::fs;
use std::path::Path;

/// From the top down. A module may import only those on lower levels.
const CONTROL_LEVELS: &[&[&str]] = &[
    &["commands"],
    &["router"],
    &["api", "ui"],
    &["web"],
    &["intake"],
    &["runs"],
    &["workspaces", "metrics", "webhook", "profiles"],
    &["team"],
    &["placement"],
    &["link", "store"],
    &["storage"],
    &["config"],
    &["body_writer", "error", "locks", "network", "readable"],
];

#[test]
fn controls_modules_import_only_lower_levels() {
    assert_no_problems(Crate::read("server/control").level_problems(CONTROL_LEVELS));
}

#[test]
fn the_workers_modules_form_no_cycle() {
    assert_no_problems(Crate::read("server/worker/src").cycle_problems());
}

#[test]
fn the_protocols_modules_form_no_cycle() {
    assert_no_problems(Crate::read("server/protocol/src").cycle_problems());
}

#[track_caller]
fn assert_no_problems(problems: Vec<String>) {
    assert!(problems.is_empty(), "\n{}\n", problems.join("\n"));
}

/// A path in the top-level module `from` that leads into another, `to`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Import {
    file: String,
    from: String,
    to: String,
}

impl fmt::Display for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} -> {}", self.file, self.from, self.to)
    }
}

#[derive(Default)]
struct Crate {
    modules: BTreeSet<String>,
    imports: BTreeSet<Import>,
}

impl Crate {
    fn read(folder: &str) -> Self {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
        let mut sources = Self::default();
        let mut pending = vec![root.clone()];
        while let Some(path) = pending.pop() {
            if path.is_dir() {
                pending.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                let file = path.strip_prefix(&root).unwrap().to_str().unwrap();
                sources.add_file(file, &fs::read_to_string(&path).unwrap());
            }
        }
        assert!(!sources.imports.is_empty(), "found no imports in {folder}");
        sources
    }

    /// `file` is relative to the folder of the crate's root.
    fn add_file(&mut self, file: &str, source: &str) {
        let module = Vec::from_iter(file.trim_end_matches(".rs").split('/').filter(|name| *name != "mod"));
        if module == ["lib"] || module == ["main"] || module.contains(&"tests") {
            return;
        }
        let from = module[0];
        self.modules.insert(from.to_owned());
        for to in imported_names(&module, &tokenize(source)) {
            if to != from {
                self.imports.insert(Import { file: file.to_owned(), from: from.to_owned(), to });
            }
        }
    }

    fn level_problems(&self, levels: &[&[&str]]) -> Vec<String> {
        let level_of = |module: &str| levels.iter().position(|level| level.contains(&module));
        let mut problems = self.root_imports();
        for module in &self.modules {
            if level_of(module).is_none() {
                problems.push(format!("the module {module} has no level; give it one in {}", file!()));
            }
        }
        for import in &self.imports {
            if let (Some(from), Some(to)) = (level_of(&import.from), level_of(&import.to))
                && to <= from
            {
                problems.push(format!("{import}, which is not on a lower level"));
            }
        }
        problems
    }

    /// Names every import that is part of a cycle, with the shortest way back.
    fn cycle_problems(&self) -> Vec<String> {
        let mut problems = self.root_imports();
        for import in &self.imports {
            if let Some(way_back) = self.shortest_path(&import.to, &import.from) {
                problems.push(format!("{import}, which forms a cycle with {}", way_back.join(" -> ")));
            }
        }
        problems
    }

    /// The root imports every module, so to import one of its items or re-exports would hide a dependency.
    fn root_imports(&self) -> Vec<String> {
        let from_root = self.imports.iter().filter(|import| !self.modules.contains(&import.to));
        from_root.map(|import| format!("{import}, which is an item of the crate's root, not a module")).collect()
    }

    fn shortest_path<'a>(&'a self, start: &'a str, goal: &str) -> Option<Vec<&'a str>> {
        let mut paths = BTreeMap::from([(start, vec![start])]);
        let mut pending = VecDeque::from([start]);
        while let Some(module) = pending.pop_front() {
            for import in self.imports.iter().filter(|import| import.from == module) {
                let next = import.to.as_str();
                if !paths.contains_key(next) {
                    paths.insert(next, [&paths[module][..], &[next]].concat());
                    pending.push_back(next);
                }
            }
        }
        paths.remove(goal)
    }
}

/// The names in the crate's root that the `crate::` and `super::` paths of a file lead to.
fn imported_names(file_module: &[&str], mut tokens: &[&str]) -> Vec<String> {
    let mut names = Vec::new();
    // One entry for each open brace, with the name if it opens an inline module.
    let mut braces: Vec<Option<&str>> = Vec::new();
    loop {
        match tokens {
            [] => return names,
            ["crate" | "super", "::", ..] => {
                let module = Vec::from_iter(file_module.iter().chain(braces.iter().flatten()).copied());
                let mut found = Vec::new();
                tokens = read_path(tokens, module.len(), &mut found);
                if !module.contains(&"tests") {
                    names.extend(found);
                }
            }
            ["mod", name, "{", rest @ ..] => {
                braces.push(Some(name));
                tokens = rest;
            }
            [token, rest @ ..] => {
                if *token == "{" {
                    braces.push(None);
                } else if *token == "}" {
                    braces.pop();
                }
                tokens = rest;
            }
        }
    }
}

/// Reads a path or a `use` tree that starts in a module `depth` levels below the root. Returns the tokens after it.
fn read_path<'a, 'b>(tokens: &'a [&'b str], depth: usize, names: &mut Vec<String>) -> &'a [&'b str] {
    match tokens {
        ["crate", "::", rest @ ..] => read_path(rest, 0, names),
        ["super", "::", rest @ ..] => read_path(rest, depth.saturating_sub(1), names),
        ["self", "::", rest @ ..] => read_path(rest, depth, names),
        ["{", inside @ ..] => {
            let mut rest = inside;
            loop {
                rest = match rest {
                    [] => return rest,
                    ["}", after @ ..] => return after,
                    [",", after @ ..] | ["as", _, after @ ..] => after,
                    _ => read_path(rest, depth, names),
                };
            }
        }
        [name, rest @ ..] => {
            if depth == 0 {
                names.push((*name).to_owned());
            }
            match rest {
                ["::", rest @ ..] => read_path(rest, depth + 1, names),
                _ => rest,
            }
        }
        [] => tokens,
    }
}

/// Splits Rust source into words, `::` and single characters. Comments and the contents of literals are left out.
fn tokenize(source: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    let mut rest = source.trim_start();
    while let Some(first) = rest.chars().next() {
        if let Some(length) = comment_length(rest).or_else(|| literal_length(rest)) {
            rest = rest[length..].trim_start();
            continue;
        }
        let is_in_word = |character: char| character.is_alphanumeric() || character == '_';
        let length = if is_in_word(first) {
            rest.find(|character| !is_in_word(character)).unwrap_or(rest.len())
        } else if rest.starts_with("::") {
            2
        } else {
            first.len_utf8()
        };
        tokens.push(&rest[..length]);
        rest = rest[length..].trim_start();
    }
    tokens
}

fn comment_length(text: &str) -> Option<usize> {
    if text.starts_with("//") {
        Some(text.find('\n').unwrap_or(text.len()))
    } else if text.starts_with("/*") {
        Some(text.find("*/")? + 2)
    } else {
        None
    }
}

/// The length of the string or character literal at the start of `text`. A lifetime is neither.
fn literal_length(text: &str) -> Option<usize> {
    if let Some(raw) = ["r", "br", "cr"].iter().find_map(|prefix| text.strip_prefix(prefix)) {
        let quoted = raw.trim_start_matches('#');
        let end = format!("\"{}", "#".repeat(raw.len() - quoted.len()));
        let (_, after) = quoted.strip_prefix('"')?.split_once(&end)?;
        return Some(text.len() - after.len());
    }
    let mut characters = text.char_indices();
    let (_, quote) = characters.next()?;
    let is_character = quote == '\'' && (text[1..].starts_with('\\') || text.chars().nth(2) == Some('\''));
    if quote != '"' && !is_character {
        return None;
    }
    while let Some((index, character)) = characters.next() {
        if character == '\\' {
            characters.next();
        } else if character == quote {
            return Some(index + 1);
        }
    }
    None
}

mod checker {
    use super::*;

    fn crate_of(files: &[(&str, &str)]) -> Crate {
        let mut sources = Crate::default();
        for (file, source) in files {
            sources.add_file(file, source);
        }
        sources
    }

    #[test]
    fn finds_imports_in_every_form() {
        for (file, source, expected) in [
            ("a.rs", "use crate::b::B; fn f() { crate::c::f::<crate::d::D>() }", "b c d"),
            ("a.rs", "use crate::{b::{self, B}, c as other, {d::*}, a::A};", "b c d"),
            ("a/mod.rs", "use super::b; use {std::fs, super::c::C};", "b c"),
            ("a/inner.rs", "use super::b; use super::super::c; use super::{d, super::e};", "c e"),
            ("a.rs", "mod inner { use super::b; use super::super::c; } use super::d;", "c d"),
            ("a.rs", "mod tests { fn f() {} use crate::b; } pub(crate) use crate::c;", "c"),
            ("a/tests.rs", "use crate::b;", ""),
            ("a.rs", "// crate::b\n/* crate::c */ f(\"\\\" crate::d\", r#\"\" crate::e\"#, crate::f)", "f"),
            ("a.rs", r#"fn f<'a>(_: &'a crate::b::B) { g('"', '\'', '{', crate::c::C) }"#, "b c"),
        ] {
            let imports = crate_of(&[(file, source)]).imports;

            let names = Vec::from_iter(imports.iter().map(|import| import.to.as_str()));
            assert_eq!(names.join(" "), expected, "{file}: {source}");
        }
    }

    #[test]
    fn reports_imports_upward_or_sideways_and_modules_without_a_level() {
        let sources = crate_of(&[
            ("top.rs", "use crate::{left, right};"),
            ("left/inner.rs", "use crate::top::Top;"),
            ("right.rs", "use super::left;"),
            ("new.rs", ""),
        ]);

        assert_eq!(
            sources.level_problems(&[&["top"], &["left", "right"]]),
            [
                "the module new has no level; give it one in tests/imports.rs",
                "left/inner.rs: left -> top, which is not on a lower level",
                "right.rs: right -> left, which is not on a lower level",
            ]
        );
    }

    #[test]
    fn reports_each_import_of_a_cycle_and_no_other() {
        let acyclic = [("a.rs", "use crate::b;"), ("b.rs", "use crate::{c, d};"), ("c/mod.rs", ""), ("d.rs", "")];
        assert_no_problems(crate_of(&acyclic).cycle_problems());

        let cyclic = [&acyclic[..], &[("c/inner.rs", "use crate::a;")]].concat();

        assert_eq!(
            crate_of(&cyclic).cycle_problems(),
            [
                "a.rs: a -> b, which forms a cycle with b -> c -> a",
                "b.rs: b -> c, which forms a cycle with c -> a -> b",
                "c/inner.rs: c -> a, which forms a cycle with a -> b -> c",
            ]
        );
    }

    #[test]
    fn reports_an_import_through_the_root() {
        let sources = crate_of(&[("lib.rs", "pub use crate::b::B;"), ("a.rs", "use crate::B;"), ("b.rs", "")]);

        assert_eq!(sources.cycle_problems(), ["a.rs: a -> B, which is an item of the crate's root, not a module"]);
    }
}
