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
#[serde(deny_unknown_fields, expecting = "a table [install], with `run`")]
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

    /// The script's words, as paths from the repository's root. A file that one of them names is an input too.
    pub fn words(&self) -> impl Iterator<Item = &str> {
        let words = self.run.split(|c: char| c.is_whitespace() || "\"'`;&|<>()=".contains(c));
        words.map(|word| word.trim_start_matches("./"))
    }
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
