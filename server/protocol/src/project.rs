//! The project file, in which a repository says how runs are to treat it. The ledger stores it as JSON.

use serde::{Deserialize, Serialize};

pub const PATH: &str = ".zeroshot/project.toml";
pub const MAX_BYTES: u64 = 64 << 10;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProjectFile {
    pub delivery: DeliverySettings,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table, such as [delivery]")]
pub struct DeliverySettings {
    /// Whether a person must approve each tree before it is pushed.
    pub approval: bool,
}

impl ProjectFile {
    /// The error names the file and the line.
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.contains('\0') {
            return Err(format!("{PATH} must be saved as UTF-8"));
        }
        let text = text.trim_start_matches('\u{feff}');
        toml::from_str(text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let line = 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
            format!("{PATH}, line {line}: {}", error.message())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_however_it_was_saved() {
        for (text, approval) in [
            ("", false),
            ("# Nothing yet\n[delivery]\n", false),
            ("[delivery]\napproval = true", true),
            ("\u{feff}[delivery]\r\napproval = true  # always\r\n", true),
            ("delivery.approval = true\n", true),
        ] {
            assert_eq!(ProjectFile::parse(text).unwrap().delivery.approval, approval, "{text:?}");
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (text, expected) in [
            ("\n[delivery]\r\naproval = true\n", "line 3: unknown field `aproval`, expected `approval`"),
            ("\u{feff}# é\n[deliver]\n", "line 2: unknown field `deliver`"),
            ("approval = true\n", "line 1: unknown field `approval`, expected `delivery`"),
            ("[delivery]\napproval = \"true\"\n", "line 2: invalid type: string \"true\", expected a boolean"),
            ("[delivery]\napproval = true\napproval = false\n", "line 3: duplicate key"),
            ("[delivery\n", "line 1: "),
            ("[\0d\0", "must be saved as UTF-8"),
        ] {
            let problem = ProjectFile::parse(text).unwrap_err();
            assert!(problem.starts_with(PATH) && problem.contains(expected), "{problem}");
        }
    }
}
