//! The generations of the client. Each accepts one discovery document, and refuses any field that it does not know.

use std::collections::BTreeMap;
use std::str::FromStr;

use zeroshot_graph::{Edition, Size};

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Dialect {
    /// Client 10.19, and whatever does not say that it is the client.
    A10,
    /// The same replies, but graphs of the second edition, and perhaps a `resume` that needs a checkpoint.
    A,
    /// New version strings, and any name for a size.
    B,
    /// A run keeps its ID when it is resumed. Its attempts are its parts.
    C,
    /// New version strings.
    D,
}

impl Dialect {
    pub const ALL: [Self; 5] = [Self::A10, Self::A, Self::B, Self::C, Self::D];

    /// The dialect's name, its socket's version, and the `kind` of its discovery and of its hosted runs.
    fn labels(self) -> [&'static str; 4] {
        match self {
            Self::A10 => ["a10", "openengine.cluster/v1", "zeroshot.native-v2-target/v2", "zeroshot.hosted-runs/v1"],
            Self::A => ["a", "openengine.cluster/v1", "zeroshot.native-v2-target/v2", "zeroshot.hosted-runs/v1"],
            Self::B => ["b", "openengine.cluster/v2", "zeroshot.native-v2-target/v3", "zeroshot.hosted-runs/v2"],
            Self::C => ["c", "openengine.cluster/v3", "zeroshot.native-v2-target/v4", "zeroshot.hosted-runs/v3"],
            Self::D => ["d", "openengine.cluster/v4", "zeroshot.native-v2-target/v5", "zeroshot.hosted-runs/v4"],
        }
    }

    pub fn name(self) -> &'static str {
        self.labels()[0]
    }

    pub fn protocol_version(self) -> &'static str {
        self.labels()[1]
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|dialect| dialect.name() == name)
    }

    pub fn edition(self) -> Edition {
        if self == Self::A10 { Edition::First } else { Edition::Second }
    }

    pub fn has_parts(self) -> bool {
        self >= Self::C
    }

    /// Whether all of its clients accept the phase `suspended`, and a run's messages in a status.
    pub fn has_suspension(self) -> bool {
        self >= Self::B
    }

    /// A client refuses a whole list of runs if one of them has a size that the client does not know.
    pub fn size(self, size: &Size) -> &str {
        if self >= Self::B || Size::CLASSIC.contains(&size.as_str()) { size.as_str() } else { "medium" }
    }
}

/// Major, minor and patch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version([u32; 3]);

impl Version {
    pub fn of_user_agent(text: &str) -> Option<Self> {
        Self::at_start_of(text.trim().strip_prefix("zeroshot/")?)
    }

    /// What follows the numbers, as in `18.0.0-rc.1`, does not count.
    fn at_start_of(text: &str) -> Option<Self> {
        let numbers = text.split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
        let mut numbers = numbers.split('.').map_while(|number| number.parse().ok());
        Some(Self([numbers.next()?, numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)]))
    }
}

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.0.map(|number| number.to_string()).join("."))
    }
}

/// The dialect for the clients from one version on. A rule is written `17.2=c`, or `19=d:KIND:HOSTED_KIND`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    from: Version,
    pub dialect: Dialect,
    kinds: Vec<String>,
}

impl Rule {
    pub fn kind(&self) -> &str {
        self.kinds.first().map_or(self.dialect.labels()[2], String::as_str)
    }

    pub fn hosted_kind(&self) -> &str {
        self.kinds.get(1).map_or(self.dialect.labels()[3], String::as_str)
    }
}

impl FromStr for Rule {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "it must have the form 17.2=c or 19=d:KIND, with one of the dialects a10, a, b, c and d";
        let (version, rest) = text.split_once('=').ok_or(FORM)?;
        let mut words = rest.split(':').map(str::trim);
        let is_plain = version.trim().chars().all(|c| c.is_ascii_digit() || c == '.');
        Ok(Self {
            from: Version::at_start_of(version.trim()).filter(|_| is_plain).ok_or(FORM)?,
            dialect: Dialect::named(&words.next().unwrap_or_default().to_lowercase()).ok_or(FORM)?,
            kinds: words.filter(|kind| !kind.is_empty()).map(String::from).collect(),
        })
    }
}

static DEFAULT_RULE: Rule = Rule { from: Version([0; 3]), dialect: Dialect::A10, kinds: Vec::new() };

pub struct Dialects(BTreeMap<Version, Rule>);

impl Dialects {
    /// An operator's rule replaces the built-in rule for the same version. Every rule applies until the next starts.
    pub fn with(overrides: Vec<Rule>) -> Self {
        let built_in = [([10, 20, 0], Dialect::A), ([17, 0, 0], Dialect::B), ([18, 0, 0], Dialect::D)];
        let built_in = built_in.map(|(from, dialect)| Rule { from: Version(from), dialect, kinds: Vec::new() });
        Self(built_in.into_iter().chain(overrides).map(|rule| (rule.from, rule)).collect())
    }

    pub fn rule_for(&self, client: Option<Version>) -> &Rule {
        client.and_then(|version| self.0.range(..=version).next_back()).map_or(&DEFAULT_RULE, |(_, rule)| rule)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_gets_the_last_rule_at_or_below_its_version() {
        let dialects = Dialects::with(vec![" 17.2 = C\r".parse().unwrap(), "19=c:target/v5".parse().unwrap()]);
        let rule = |agent| dialects.rule_for(Version::of_user_agent(agent));
        let agents = ["curl/18.1", "zeroshot/", "zeroshot/10.19.1", "zeroshot/16.2.0 (linux)", "zeroshot/17.0.0-rc.1"];
        assert_eq!(agents.map(|agent| rule(agent).dialect.name()), ["a10", "a10", "a10", "a", "b"]);
        assert_eq!(rule("zeroshot/17.10.0").kind(), "zeroshot.native-v2-target/v4");
        assert_eq!(rule("zeroshot/18.3.3").kind(), "zeroshot.native-v2-target/v5");
        assert_eq!((rule("zeroshot/20.0.0").dialect, rule("zeroshot/20.0.0").kind()), (Dialect::C, "target/v5"));
        for wrong in ["17", "17=e", "v17=c", "17.x=c", "=c"] {
            assert!(wrong.parse::<Rule>().is_err(), "{wrong}");
        }
    }
}
