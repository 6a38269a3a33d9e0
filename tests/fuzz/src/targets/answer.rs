//! The input's first line is a node's output type, and the rest is an agent's answer, in which `@` stands for a secret.

use std::sync::LazyLock;

use serde_json::Value;
use zeroshot_graph::Contract;
use zeroshot_agents::SchemaDialect;

use crate::agent::answer::Expected;
use crate::output::Redactor;

/// Only the secret has this in it. The secret is long and needs escaping, so that a message may cut or alter it.
const TELLTALE: &str = "§¤§¤";
static SECRET: LazyLock<String> = LazyLock::new(|| format!("{TELLTALE}'\"").repeat(40));
static REDACTOR: LazyLock<Redactor> = LazyLock::new(|| Redactor::new([SECRET.as_str()]).unwrap());

pub fn check(input: &[u8]) {
    let input = String::from_utf8_lossy(input).replace('§', "");
    let Some((Ok(output), text)) = input.split_once('\n').map(|(ty, text)| (serde_json::from_str(ty), text)) else {
        return;
    };
    let contract = Contract::Step { output };
    let text = text.replace('@', &SECRET.replace('"', "\\\""));
    for dialect in [SchemaDialect::Plain, SchemaDialect::Strict] {
        let stored = match Expected::new(&contract, dialect).read(&text, &REDACTOR) {
            Ok(answer) => {
                contract.response_type().check(&answer).unwrap();
                let stored = answer.to_string();
                assert_eq!(serde_json::from_str::<Value>(&stored).unwrap(), answer);
                stored
            }
            Err(problem) => REDACTOR.mask(&problem),
        };
        assert!(!stored.contains(TELLTALE), "{stored}");
    }
}
