//! The few settings of an agent's repository that say what a file's content is in Git. All others are ignored.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use super::repository::read_small;
use crate::search_path::locate;

const WANTED: &str =
    r"^(filter\..*\.(clean|smudge|process)|core\.(autocrlf|eol|attributesfile|excludesfile|sparsecheckout))$";
/// A file with none of these has none of those settings, and names no other file.
const TELLING_WORDS: [&str; 8] =
    ["filter", "autocrlf", "eol", "attributesfile", "excludesfile", "sparsecheckout", "include", "worktreeconfig"];

/// A filter expects the agent's repository, where git-crypt and its like keep their keys, and the run's tools.
const FILTER_PREAMBLE: &str = r#"export GIT_DIR="$ZEROSHOT_GIT_DIR" GIT_WORK_TREE="$ZEROSHOT_WORK_TREE"
unset GIT_INDEX_FILE GIT_OBJECT_DIRECTORY GIT_CONFIG_COUNT
PATH="$ZEROSHOT_TOOLS/bin:$PATH"
cd "$GIT_WORK_TREE"
"#;

/// Which filters a command runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Filters {
    None,
    /// From a file to a blob.
    Clean,
    /// From a blob to a file.
    Smudge,
}

#[derive(Default)]
pub struct Settings {
    core: BTreeMap<String, String>,
    /// Commands by filter and kind. LFS is not among them, since we run that ourselves.
    filters: BTreeMap<String, BTreeMap<String, String>>,
}

impl Settings {
    /// A configuration that Git cannot read has no settings.
    pub fn read(git_folder: &Path) -> anyhow::Result<Self> {
        // Most repositories have none, and looking for their words saves starting Git.
        let text = read_small(&git_folder.join("config")).map(|text| text.to_lowercase());
        if text.is_some_and(|text| !TELLING_WORDS.iter().any(|word| text.contains(word))) {
            return Ok(Self::default());
        }
        let mut config = Command::new("git");
        config.env("GIT_DIR", git_folder).args(["config", "--includes", "--null", "--get-regexp", WANTED]);
        let listing = config.output()?.stdout;
        let mut settings = Self::default();
        for setting in String::from_utf8_lossy(&listing).split_terminator('\0') {
            let (key, value) = setting.split_once('\n').unwrap_or((setting, "true"));
            match key.strip_prefix("filter.").and_then(|rest| rest.rsplit_once('.')) {
                Some(("lfs", _)) => {}
                Some(_) if value.is_empty() => {}
                Some((name, kind)) => {
                    settings.filters.entry(name.to_owned()).or_default().insert(kind.to_owned(), value.to_owned());
                }
                None => {
                    settings.core.insert(key.to_owned(), value.to_owned());
                }
            }
        }
        Ok(settings)
    }

    /// Makes each of these filters that has no command fail, where Git would pass its files through unchanged.
    pub fn require(&mut self, names: &BTreeSet<String>) {
        for name in names {
            self.filters.entry(name.clone()).or_insert_with(|| [("clean".to_owned(), "false".to_owned())].into());
        }
    }

    pub fn has_filter(&self, name: &str) -> bool {
        self.filters.contains_key(name)
    }

    pub fn has_filters(&self) -> bool {
        !self.filters.is_empty()
    }

    /// Whether a file may be converted though the repository has no `.gitattributes`.
    pub fn converts(&self) -> bool {
        ["core.autocrlf", "core.attributesfile"].iter().any(|key| self.core.contains_key(*key))
    }

    pub fn is_sparse(&self) -> bool {
        self.core.get("core.sparsecheckout").is_some_and(|value| value == "true")
    }

    /// Our repository's configuration. Every filter is required: to skip one that encrypts is to publish a secret.
    pub fn for_git(&self, filters: Filters) -> Vec<(String, String)> {
        let mut config = Vec::from_iter(self.core.clone().into_iter().filter(|(key, _)| key != "core.sparsecheckout"));
        let direction = match filters {
            Filters::None => return config,
            Filters::Clean => "clean",
            Filters::Smudge => "smudge",
        };
        for (name, commands) in &self.filters {
            if let Some((kind, command)) = commands.get_key_value("process").or(commands.get_key_value(direction)) {
                config.push((format!("filter.{name}.{kind}"), format!("{FILTER_PREAMBLE}{command}")));
                config.push((format!("filter.{name}.required"), "true".to_owned()));
            }
        }
        if locate("git-lfs", &std::env::var("PATH").unwrap_or_default()).is_some() {
            config.push(("filter.lfs.process".to_owned(), "git-lfs filter-process".to_owned()));
            config.push(("filter.lfs.required".to_owned(), "true".to_owned()));
        }
        config
    }
}
