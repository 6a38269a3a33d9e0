//! The project file, in which a repository says how runs are to treat it. The ledger stores it as JSON.

mod check;
mod fields;
mod install;

use serde::{Deserialize, Deserializer, Serialize};
use toml::Spanned;
use toml_writer::ToTomlValue;

pub use self::check::Check;
pub use self::fields::PathPatterns;
pub use self::install::{Install, paths_named_in};

pub const PATH: &str = ".zeroshot/project.toml";
pub const MAX_BYTES: u64 = 64 << 10;
const MAX_CHECKS: usize = 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProjectFile {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub install: Option<Install>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<Check>,
    pub delivery: DeliverySettings,
    #[serde(skip_serializing_if = "ReviewSettings::is_empty")]
    pub review: ReviewSettings,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ReviewSettings {
    /// The [`PathPatterns`] of the files whose change gets the most careful reviews.
    #[serde(deserialize_with = "critical_patterns")]
    pub critical: Vec<String>,
}

impl ReviewSettings {
    fn is_empty(&self) -> bool {
        self.critical.is_empty()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DeliverySettings {
    /// Whether a person must approve each tree before it is pushed.
    pub approval: Option<bool>,
}

/// The file as it is written, with the place of each check.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Document {
    #[serde(deserialize_with = "install_table")]
    install: Option<Install>,
    #[serde(deserialize_with = "check::list")]
    checks: Vec<Spanned<Check>>,
    #[serde(deserialize_with = "delivery_table")]
    delivery: DeliverySettings,
    #[serde(deserialize_with = "review_table")]
    review: ReviewSettings,
}

fn install_table<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Install>, D::Error> {
    fields::table(deserializer, "install").map(Some)
}

fn delivery_table<'de, D: Deserializer<'de>>(deserializer: D) -> Result<DeliverySettings, D::Error> {
    fields::table(deserializer, "delivery")
}

fn review_table<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ReviewSettings, D::Error> {
    fields::table(deserializer, "review")
}

fn critical_patterns<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    fields::patterns(deserializer, r#"`critical` is a list of patterns, such as ["auth/**"]"#)
}

impl ProjectFile {
    /// The error begins with `file_name`, and has the line.
    pub fn parse(file_name: &str, text: &str) -> Result<Self, String> {
        if text.contains('\0') {
            return Err(format!("{file_name} must be saved as UTF-8"));
        }
        let text = text.trim_start_matches('\u{feff}');
        let problem_at = |offset: usize, problem: &str| {
            let line = 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
            format!("{file_name}, line {line}: {problem}")
        };
        let document: Document = toml::from_str(text)
            .map_err(|error| problem_at(error.span().map_or(0, |span| span.start), error.message()))?;
        let mut checks = Vec::<Check>::new();
        for check in document.checks {
            let offset = check.span().start;
            let check = check.into_inner();
            if checks.iter().any(|earlier| earlier.name == check.name) {
                return Err(problem_at(offset, &format!("there is a check named {} already", check.name)));
            }
            if checks.len() == MAX_CHECKS {
                return Err(problem_at(offset, &format!("there may be at most {MAX_CHECKS} checks")));
            }
            checks.push(check);
        }
        Ok(Self { install: document.install, checks, delivery: document.delivery, review: document.review })
    }

    /// The checks add up, and otherwise the admin's settings win. The critical paths are left out: in one list, an
    /// exception from one file would hold for the other's patterns too.
    pub fn combine(from_admin: &Self, from_repository: &Self) -> Self {
        let mut checks = from_admin.checks.clone();
        for check in from_repository.checks.iter().filter(|check| !from_admin.checks.contains(check)) {
            let mut check = check.clone();
            while checks.iter().any(|other| other.name == check.name) {
                check.name += ".repository";
            }
            checks.push(check);
        }
        let approval = from_admin.delivery.approval.or(from_repository.delivery.approval);
        let install = from_admin.install.clone().or(from_repository.install.clone());
        Self { install, checks, delivery: DeliverySettings { approval }, review: ReviewSettings::default() }
    }
}

/// A project file whose install is `script`.
pub fn text_with_install(script: &str) -> String {
    let script = script.trim_start_matches('\u{feff}').trim().replace("\r\n", "\n");
    format!("[install]\nrun = {}\n", script.to_toml_value())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const CHECK: &str = "[[checks]]\nname = \"tests\"\nrun = \"make test\"\n";

    fn parse(text: &str) -> ProjectFile {
        ProjectFile::parse(PATH, text).unwrap()
    }

    #[test]
    fn a_file_is_read_however_it_was_saved() {
        for (text, approval) in [
            ("", None),
            ("# Nothing yet\n[delivery]\n", None),
            ("[delivery]\napproval = true", Some(true)),
            ("\u{feff}[delivery]\r\napproval = true  # always\r\n", Some(true)),
            ("delivery.approval = false\n", Some(false)),
        ] {
            assert_eq!(parse(text).delivery.approval, approval, "{text:?}");
        }
        let script = "[[checks]]\r\nname = \"unit tests\"\r\nrun = \"\"\"\r\nmake\r\nmake test\r\n\"\"\"\r\ntimeout = \"1h 30m\"\r\n";
        let check = parse(script).checks.remove(0);
        assert_eq!((check.run.as_str(), check.timeout), ("make\nmake test", Duration::from_mins(90)));
    }

    #[test]
    fn any_script_can_be_written_as_an_install() {
        for script in ["npm ci", "echo \"a\" 'b' \\\n  c", "''' \"\"\"\n[x]"] {
            assert_eq!(parse(&text_with_install(script)).install.unwrap().run, script);
        }
    }

    #[test]
    fn a_file_is_stored_whole() {
        let file = parse(&format!(
            "install.run = \"make\"\nreview.critical = \"auth/\"\n{CHECK}timeout = \"90s\"\ntests = [\"tests/**\"]\n"
        ));
        assert_eq!(serde_json::from_value::<ProjectFile>(serde_json::json!(file)).unwrap(), file);
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (text, expected) in [
            ("\n[delivery]\r\naproval = true\n", "line 3: unknown field `aproval`, expected `approval`"),
            ("\u{feff}# é\n[deliver]\n", "line 2: unknown field `deliver`"),
            ("approval = true\n", "line 1: unknown field `approval`, expected one of `install`, `checks`, `delivery`"),
            ("install = \"npm ci\"\n", "line 1: invalid type: string \"npm ci\", expected a table [install]"),
            ("[[install]]\nrun = \"make\"\n", "line 1: invalid type: sequence, expected a table [install], in single"),
            ("[[delivery]]\napproval = true\n", "line 1: invalid type: sequence, expected a table [delivery]"),
            ("[install]\ninputs = []\n", "line 1: missing field `run`"),
            ("[install]\nrun = \"make\"\ninputs = 1\n", "line 3: `inputs` is a list of patterns"),
            ("[delivery]\napproval = \"true\"\n", "line 2: invalid type: string \"true\", expected a boolean"),
            ("[delivery]\napproval = true\napproval = false\n", "line 3: duplicate key"),
            ("[review]\ncritical = true\n", "line 2: `critical` is a list of patterns"),
            ("[review]\ncritcal = []\n", "line 2: unknown field `critcal`, expected `critical`"),
            ("[delivery\n", "line 1: "),
            ("[\0d\0", "must be saved as UTF-8"),
            (
                "\n[checks]\nname = \"tests\"\n",
                "line 2: invalid type: map, expected tables that each begin with [[checks]]",
            ),
            ("\n[[checks]]\nname = \"tests\"\n", "line 2: missing field `run`"),
            ("[[checks]]\nname = \"tests\"\nrun = \" \"\n", "line 3: a check needs a command"),
            ("[[checks]]\nname = \"a\\nb\"\nrun = \"true\"\n", "line 2: a check's name"),
            (&format!("{CHECK}command = \"x\"\n"), "line 4: unknown field `command`"),
            (&format!("{CHECK}timeout = 600\n"), "line 4: a timeout is text with a unit"),
            (&format!("{CHECK}timeout = \"0s\"\n"), "line 4: a timeout is text with a unit"),
            (&format!("{CHECK}timeout = \"5M\"\n"), "line 4: a timeout is text with a unit"),
            (&format!("{CHECK}tests = [\"tests/{{a\"]\n"), "line 4: error parsing glob"),
            (&format!("{CHECK}{CHECK}"), "line 4: there is a check named tests already"),
        ] {
            let problem = ProjectFile::parse(PATH, text).unwrap_err();
            assert!(problem.starts_with(PATH) && problem.contains(expected), "{problem}");
        }
    }

    #[test]
    fn a_repository_adds_to_an_admins_checks_and_cannot_replace_one() {
        let from_admin = parse(&format!("delivery.approval = false\n{CHECK}"));
        let from_repository = parse(&format!("delivery.approval = true\n{}", CHECK.replace("make test", "true")));

        let both = ProjectFile::combine(&from_admin, &from_repository);

        let checks = Vec::from_iter(both.checks.iter().map(|check| (check.name.as_str(), check.run.as_str())));
        assert_eq!(checks, [("tests", "make test"), ("tests.repository", "true")]);
        assert_eq!(both.delivery.approval, Some(false));
        assert_eq!(ProjectFile::combine(&parse(CHECK), &parse(CHECK)), parse(CHECK));
        assert_eq!(ProjectFile::combine(&parse(CHECK), &from_repository).delivery.approval, Some(true));
    }

    #[test]
    fn patterns_match_as_in_a_gitignore_file() {
        for (pattern, matching, other) in [
            ("tests/**", "tests/unit/a.py", "src/tests.py"),
            ("./tests/", "tests/a.py", "src/a.py"),
            ("tests", "app/tests/a.py", "contests/a.py"),
            ("*_test.go", "pkg/a_test.go", "pkg/a.go"),
            ("src/**/*.test.{ts,tsx}", "src/ui/a.test.tsx", "a.test.ts"),
        ] {
            let patterns = PathPatterns::new([pattern]).unwrap();
            assert!(patterns.has(matching) && !patterns.has(other), "{pattern}");
        }
    }
}
