//! The settings of an agent CLI that only the server may choose.

use serde_json::{Map, Value};
use zeroshot_graph::HarnessConfig;

const IS_RESERVED: &str = "is the server's to set";

/// What chooses a CLI's model, session, credentials or output format. This guards against mistakes, not against a
/// plan's author, whose agent can run anything.
#[derive(Clone, Copy)]
pub struct Reserved {
    /// Refused in a run's environment.
    pub variables: &'static [&'static str],
    /// Refused in `harnessConfig.args`. Spaces separate them.
    pub flags: &'static str,
    /// Refused in `harnessConfig.options`. Spaces separate them, and dots lead into objects.
    pub options: &'static str,
}

impl Reserved {
    pub(crate) fn check(self, config: &HarnessConfig) -> Result<(), String> {
        if config.args.first().is_some_and(|first| !first.starts_with('-'))
            || config.args.iter().any(|argument| argument == "--")
        {
            return Err("harnessConfig.args: only flags and their values may be given".to_owned());
        }
        let is_given = |flag: &&str| config.args.iter().any(|argument| after_flag(argument, flag).is_some());
        if let Some(flag) = self.flags.split_whitespace().find(is_given) {
            return Err(format!("harnessConfig.args: {flag} {IS_RESERVED}"));
        }
        self.check_options("harnessConfig.options", &config.options)
    }

    pub(crate) fn check_options(self, field: &str, options: &Map<String, Value>) -> Result<(), String> {
        match self.options.split_whitespace().find(|path| sets(options, path)) {
            Some(path) => Err(format!("{field}: {path} {IS_RESERVED}")),
            None => Ok(()),
        }
    }
}

/// Whether `options` set what is at `path`, a part of it, or something that holds it. A key may be a path too.
fn sets(options: &Map<String, Value>, path: &str) -> bool {
    options.iter().any(|(key, value)| match (path.strip_prefix(key).and_then(|rest| rest.strip_prefix('.')), value) {
        (Some(rest), Value::Object(inner)) => sets(inner, rest),
        _ => key.split('.').zip(path.split('.')).all(|(given, reserved)| given == reserved),
    })
}

/// If `argument` is this flag, the value that is joined to it, which may be empty.
pub(crate) fn after_flag<'a>(argument: &'a str, flag: &str) -> Option<&'a str> {
    let rest = argument.strip_prefix(flag)?;
    rest.strip_prefix('=').or((rest.is_empty() || !flag.starts_with("--")).then_some(rest))
}
