//! The install script, as the project file defines it.

use serde::{Deserialize, Deserializer, Serialize};

use super::fields;

/// The manifests, lock files and version files of the common package managers.
const USUAL_INPUTS: [&str; 27] = [
    "{package,package-lock,npm-shrinkwrap,deno}.json",
    "{yarn,bun,deno}.lock",
    "bun.lockb",
    "pnpm-{lock,workspace}.yaml",
    ".{npmrc,yarnrc,yarnrc.yml,nvmrc,node-version}",
    "/patches/",
    "{pyproject,uv,pixi,pylock*}.toml",
    "setup.{py,cfg}",
    "*{requirements,constraints}*.{txt,in}",
    "requirements/",
    "{uv,poetry,pdm,pixi}.lock",
    "{Pipfile,Pipfile.lock}",
    "environment.{yml,yaml}",
    ".{python,ruby,go}-version",
    "Cargo.{toml,lock}",
    "rust-toolchain*",
    "go.{mod,sum,work,work.sum}",
    "pom.xml",
    "*.{gradle,gradle.kts,versions.toml}",
    "{gradle.lockfile,gradle.properties,gradle-wrapper.properties}",
    "{Gemfile,Gemfile.lock,*.gemspec}",
    "composer.{json,lock}",
    "mix.{exs,lock}",
    "{*.csproj,*.fsproj,packages.lock.json,Directory.Packages.props}",
    "{Package.swift,Package.resolved,pubspec.yaml,pubspec.lock}",
    "{.tool-versions,mise.toml,.mise.toml}",
    "/{Makefile,justfile,Justfile,Taskfile.yml}",
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Install {
    /// A script for Bash.
    #[serde(deserialize_with = "script")]
    pub run: String,
    /// The [`PathPatterns`](super::PathPatterns) of the files on which its result depends.
    #[serde(default, deserialize_with = "inputs", skip_serializing_if = "Option::is_none")]
    pub inputs: Option<Vec<String>>,
}

impl Install {
    pub fn input_patterns(&self) -> Vec<&str> {
        match &self.inputs {
            Some(patterns) => patterns.iter().map(String::as_str).collect(),
            None => USUAL_INPUTS.into(),
        }
    }

    /// Whether a command such as `pip install .` copies the project's own code, so that every file is an input.
    pub fn installs_the_project(&self) -> bool {
        self.run.split(['\n', ';', '&', '|']).any(|command| {
            let words = Vec::from_iter(command.split_whitespace().map(|word| word.trim_matches(['"', '\''])));
            let is_package_manager = words.iter().skip(1).any(|word| *word == "install");
            let is_project = |word: &str| [".", "./", "./..."].contains(&word) || word.starts_with(".[");
            let is_copied = |pair: &[&str]| is_project(pair[1]) && !["-e", "--editable"].contains(&pair[0]);
            is_package_manager && words.windows(2).any(is_copied)
        })
    }
}

/// The words of a script or of a list of requirements, as the ends of paths that they may name.
pub fn paths_named_in(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| c.is_whitespace() || "\"'`;&|<>()=".contains(c));
    words.map(|word| {
        // Up to its last variable or relative step, a path could lead anywhere.
        let is_unknown = |name: &&str| name.contains('$') || ["", ".", ".."].contains(name);
        let known_bytes: usize = word.rsplit('/').take_while(|name| !is_unknown(name)).map(|name| name.len() + 1).sum();
        &word[word.len() - known_bytes.saturating_sub(1)..]
    })
}

fn script<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    fields::script(deserializer, "the install")
}

fn inputs<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<String>>, D::Error> {
    fields::patterns(deserializer, r#"`inputs` is a list of patterns, such as ["requirements.txt"]"#).map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::project::PathPatterns;

    #[test]
    fn a_script_names_the_known_ends_of_paths() {
        let script = r#"cd é && bash "$PWD/tools/deps.sh" ../a.txt --file=./b/c.in;$X"#;
        let named = Vec::from_iter(paths_named_in(script).filter(|path| !path.is_empty()));
        assert_eq!(named, ["cd", "é", "bash", "tools/deps.sh", "a.txt", "--file", "b/c.in"]);
    }

    #[test]
    fn a_copy_of_the_project_is_told_from_a_link_to_it() {
        let installs_the_project = |run: &str| Install { run: run.to_owned(), inputs: None }.installs_the_project();
        for run in ["uv venv && uv pip install .", "pip install '.[dev]'", "cargo install --path .", "go install ./..."]
        {
            assert!(installs_the_project(run), "{run}");
        }
        for run in ["pip install -e .", "pip install --editable '.[dev]'", "npm install; . .venv/bin/activate"] {
            assert!(!installs_the_project(run), "{run}");
        }
    }

    #[test]
    fn the_usual_inputs_are_manifests_and_lock_files_at_any_depth() {
        let usual = PathPatterns::new(USUAL_INPUTS).unwrap();
        for file in ["uv.lock", "web/package-lock.json", "requirements/dev.txt", "dev-requirements.txt", "a/Cargo.toml"]
        {
            assert!(usual.has(file), "{file}");
        }
        for file in ["src/main.rs", "README.txt", "docs/Makefile", "src/patches/a.py", "tsconfig.json"] {
            assert!(!usual.has(file), "{file}");
        }
    }
}
