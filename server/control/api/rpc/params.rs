//! Parses the parameters of a method.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use zeroshot_protocol::dialect::Dialect;

use super::message::Error;
use super::session::RunRef;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NoParams {}

/// Splits the parameters into the run that they name, and the method's own.
pub fn for_run<T: DeserializeOwned>(params: Value, dialect: Dialect) -> Result<(RunRef, T), Error> {
    let mut params = without_version(params, dialect)?;
    let mut take_string = |field: &str| match params.remove(field) {
        Some(Value::String(text)) => Ok(Some(text)),
        None | Some(Value::Null) => Ok(None),
        Some(_) => Err(Error::bad_params(format!("params.{field}: expected a string"))),
    };
    let run = take_string("runId")?.ok_or_else(|| Error::bad_params("params: missing field `runId`"))?;
    let part = if dialect.has_parts() { take_string("partId")? } else { None };
    Ok((RunRef { run, part }, parse(params)?))
}

/// Removes `protocolVersion`. Some clients of version 17 may send it to offer the use of parts. They fall back to their
/// own dialect only if they get exactly this error.
pub fn without_version(params: Value, dialect: Dialect) -> Result<Map<String, Value>, Error> {
    let mut params = object(params)?;
    if params.remove("protocolVersion").is_some() && !dialect.has_parts() {
        return Err(Error::new(-32602, None, "params: unknown field `protocolVersion`"));
    }
    Ok(params)
}

pub fn object(params: Value) -> Result<Map<String, Value>, Error> {
    let Value::Object(fields) = params else { return Err(Error::new(-32602, None, "params must be an object")) };
    Ok(fields)
}

pub fn parse<T: DeserializeOwned>(params: Map<String, Value>) -> Result<T, Error> {
    zeroshot_protocol::json::parse("params", &Value::from(params).to_string()).map_err(Error::bad_params)
}

/// Checks the parameter `limit` of a method that lists in pages.
pub fn page_size(limit: Option<usize>) -> Result<usize, Error> {
    match limit.unwrap_or(50) {
        limit @ 1..=100 => Ok(limit),
        _ => Err(Error::bad_params("params.limit: must be 1 to 100")),
    }
}
