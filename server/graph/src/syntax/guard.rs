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

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Control {
    #[serde(rename = "name")]
    pub node: Name,
    pub source: Source,
    pub field: Option<Name>,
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
            Kind::KOfMap => Guard::KOfMap {
                count: self.count.take()?.0,
                control: self.value.take()?,
                labels: self.labels.take()?,
            },
            Kind::All => Guard::All(self.guards.take()?.0),
            Kind::Any => Guard::Any(self.guards.take()?.0),
            Kind::Not => Guard::Not(self.guard.take()?),
        })
    }
}
