//! Reads the data files, and replaces each `{use: NAME}` with the piece of that name.

use std::borrow::Cow;

use anyhow::Context;
use rust_embed::Embed;
use serde_json::{Map, Value};

use super::outline::Node;
use super::{Delivery, Workflow};

#[derive(Embed)]
#[folder = "server/control/intake/workflows/data"]
struct DataFiles;

type Pieces = Map<String, Value>;

pub(super) fn outline_of(workflow: Workflow, delivery: Delivery) -> anyhow::Result<Node> {
    let mut pieces = pieces_in("common")?;
    let of_delivery = pieces_in("delivery")?.remove(delivery.name()).context("delivery.yaml lacks the mode")?;
    pieces.extend(serde_json::from_value::<Pieces>(of_delivery)?);
    pieces.extend(pieces_in(workflow.name())?);
    Ok(serde_json::from_value(piece("root", &pieces)?)?)
}

/// The texts of those names, as one.
pub(super) fn prompt(names: &[String]) -> anyhow::Result<String> {
    let mut parts = Vec::new();
    for name in names {
        parts.push(text_of(&format!("prompts/{name}.md"))?.trim().to_owned());
    }
    Ok(parts.join("\n\n"))
}

fn text_of(path: &str) -> anyhow::Result<String> {
    let file = DataFiles::get(path).with_context(|| format!("there is no file {path}"))?;
    Ok(String::from_utf8(Cow::into_owned(file.data))?)
}

fn pieces_in(name: &str) -> anyhow::Result<Pieces> {
    serde_saphyr::from_str(&text_of(&format!("{name}.yaml"))?).with_context(|| format!("cannot read {name}.yaml"))
}

fn piece(name: &str, pieces: &Pieces) -> anyhow::Result<Value> {
    resolve(pieces.get(name).with_context(|| format!("there is no piece named {name}"))?, pieces)
}

/// In a list, a piece that is itself a list gives its items.
fn resolve(value: &Value, pieces: &Pieces) -> anyhow::Result<Value> {
    if let Some(name) = value["use"].as_str() {
        return piece(name, pieces);
    }
    match value {
        Value::Object(fields) => {
            fields.iter().map(|(name, field)| Ok((name.clone(), resolve(field, pieces)?))).collect()
        }
        Value::Array(items) => {
            let mut resolved = Vec::new();
            for item in items {
                match resolve(item, pieces)? {
                    Value::Array(inner) => resolved.extend(inner),
                    single => resolved.push(single),
                }
            }
            Ok(resolved.into())
        }
        scalar => Ok(scalar.clone()),
    }
}
