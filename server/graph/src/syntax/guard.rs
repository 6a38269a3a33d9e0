//! Guards: conditions on the controls that nodes have set.

use serde::Deserialize;

use crate::name::{Count, Invalid, Labels, List, Name};
use crate::tagged::tagged;

#[derive(Debug, PartialEq)]
pub(crate) enum Guard {
    In { control: Control, labels: Labels },
    KOfN { count: u64, controls: Vec<Control>, labels: Labels },
    KOfMap { count: u64, control: Control, labels: Labels },
    All(Vec<Guard>),
    Any(Vec<Guard>),
    Not(Box<Guard>),
}

impl Guard {
    pub fn operands(&self) -> &[Self] {
        match self {
            Self::All(guards) | Self::Any(guards) => guards,
            Self::Not(guard) => std::slice::from_ref(guard),
            _ => &[],
        }
    }

    /// The controls that this guard reads itself, not through an operand.
    pub fn controls(&self) -> &[Control] {
        match self {
            Self::In { control, .. } | Self::KOfMap { control, .. } => std::slice::from_ref(control),
            Self::KOfN { controls, .. } => controls,
            _ => &[],
        }
    }

    /// This guard and every guard inside it.
    pub fn parts(&self) -> impl Iterator<Item = &Self> {
        let mut pending = vec![self];
        std::iter::from_fn(move || pending.pop().inspect(|guard| pending.extend(guard.operands().iter().rev())))
    }
}

impl std::fmt::Display for Guard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let among = |labels: &Labels| Vec::from_iter(labels.iter().map(Name::as_str)).join(" or ");
        let joined = |guards: &[Self], word: &str| {
            let operand = |guard: &Self| match guard.operands() {
                [] => guard.to_string(),
                _ => format!("({guard})"),
            };
            Vec::from_iter(guards.iter().map(operand)).join(word)
        };
        match self {
            Self::In { control, labels } => write!(f, "{}: {}", control.node, among(labels)),
            Self::KOfN { count, controls, labels } => write!(f, "{count} of {}: {}", controls.len(), among(labels)),
            Self::KOfMap { count, control, labels } => write!(f, "{count} of {}: {}", control.node, among(labels)),
            Self::All(guards) => f.write_str(&joined(guards, " and ")),
            Self::Any(guards) => f.write_str(&joined(guards, ", or ")),
            Self::Not(_) => write!(f, "not {}", joined(self.operands(), "")),
        }
    }
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Control {
    #[serde(rename = "name")]
    pub node: Name,
    pub source: Source,
    pub field: Option<Name>,
}

impl std::fmt::Display for Control {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let source = match self.source {
            Source::Error => "error",
            Source::Signal => "signal",
            Source::Group => "group control",
        };
        match &self.field {
            Some(field) => write!(f, "the {source} {field} of {}", self.node),
            None => write!(f, "the {source} of {}", self.node),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Source {
    Error,
    Signal,
    Group,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    In,
    KOfN,
    KOfMap,
    All,
    Any,
    Not,
}

tagged! {
    struct GuardSlots {
        "kind" => kind: Kind,
        "value" => value: Control,
        "values" => values: List<Control>,
        "labels" => labels: Labels,
        "count" => count: Count,
        "guards" => guards: List<Guard>,
        "guard" => guard: Box<Guard>,
    }
    impl Guard = build;
}

impl GuardSlots {
    fn build(&mut self) -> Result<Guard, Invalid> {
        Ok(match self.kind.take()? {
            Kind::In => Guard::In { control: self.value.take()?, labels: self.labels.take()? },
            Kind::KOfN => Guard::KOfN {
                count: self.count.take()?.0,
                controls: self.values.take()?.0,
                labels: self.labels.take()?,
            },
            Kind::KOfMap => {
                Guard::KOfMap { count: self.count.take()?.0, control: self.value.take()?, labels: self.labels.take()? }
            }
            Kind::All => Guard::All(self.guards.take()?.0),
            Kind::Any => Guard::Any(self.guards.take()?.0),
            Kind::Not => Guard::Not(self.guard.take()?),
        })
    }
}
