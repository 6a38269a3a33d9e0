//! What a model's tokens cost: by the operator's table, or else by the bundled one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use zeroshot_graph::Provider;

use crate::spending::{Cost, Tokens};

/// A first line with its date and source, and then a model and its [`Price`] on each. Only the line that is needed is
/// parsed. `deploy/update-prices.py` writes it.
const BUNDLED: &str = include_str!("prices/bundled.tsv");

/// No model is this cheap for a million tokens, or this dear for one.
const LOWEST_OUTPUT_PRICE: f64 = 0.001;

/// In dollars for a million tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "an object with input and output")]
pub struct Price {
    input: f64,
    /// Like `cache_write`, it is the price of input if it is left out.
    cache_read: Option<f64>,
    cache_write: Option<f64>,
    /// For a cache that is kept for an hour.
    cache_write_hour: Option<f64>,
    output: f64,
    long: Option<Box<LongContext>>,
}

/// The price of a whole request that has more input than `above`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct LongContext {
    above: u64,
    price: Price,
}

impl Price {
    /// `hour_writes` is the part of the cache writes that is kept for an hour.
    pub fn of_request(&self, tokens: Tokens, hour_writes: u64) -> Cost {
        match &self.long {
            Some(long) if tokens.all_input() > long.above => long.price.of_request(tokens, hour_writes),
            _ => self.of_tokens(tokens, hour_writes),
        }
    }

    /// For a sum over requests, whose size says nothing of any one of them.
    pub fn of_tokens(&self, tokens: Tokens, hour_writes: u64) -> Cost {
        let cache_write = self.cache_write.unwrap_or(self.input);
        let hour_writes = hour_writes.min(tokens.cache_write);
        let parts = [
            (tokens.input, self.input),
            (tokens.cache_read, self.cache_read.unwrap_or(self.input)),
            (tokens.cache_write - hour_writes, cache_write),
            (hour_writes, self.cache_write_hour.unwrap_or(cache_write)),
            (tokens.output, self.output),
        ];
        Cost::of_dollars(parts.into_iter().map(|(count, rate)| count as f64 * rate / 1e6).sum())
    }

    fn check(&self) -> Result<(), &'static str> {
        let rates = [Some(self.input), self.cache_read, self.cache_write, self.cache_write_hour, Some(self.output)];
        if rates.into_iter().flatten().any(|rate| rate < 0.0) {
            return Err("has a price below zero");
        }
        if self.output > 0.0 && self.output < LOWEST_OUTPUT_PRICE {
            return Err("seems to have prices for one token; give them for a million");
        }
        self.long.as_ref().map_or(Ok(()), |long| long.price.check())
    }
}

/// Holds the operator's table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Prices(BTreeMap<String, Price>);

impl Prices {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut json = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
        let table: BTreeMap<String, Price> =
            serde_path_to_error::deserialize(&mut json).map_err(|error| error.to_string())?;
        json.end().map_err(|error| error.to_string())?;
        for (model, price) in &table {
            price.check().map_err(|problem| format!("{model} {problem}"))?;
        }
        Ok(Self(table))
    }

    /// The date and the source of the bundled table.
    pub fn bundled_edition() -> &'static str {
        BUNDLED.lines().next().unwrap_or_default().trim_start_matches("# ")
    }

    pub fn of(&self, provider: Provider, model: &str) -> Option<Price> {
        // Claude Code's way to ask for a long context.
        let model = model.trim_end_matches("[1m]");
        // Routers and gateways put the maker before the model, as in `anthropic/claude-opus-5`.
        let without_maker = model.split_once('/').map(|(_, rest)| rest);
        let operators = |name: &str| self.0.get(name).or_else(|| self.0.get(without_date(name)?));
        if let Some(price) = [model].into_iter().chain(without_maker).find_map(operators) {
            return Some(price.clone());
        }
        let mut names = Vec::from_iter(prefixes(provider).iter().map(|prefix| format!("{prefix}/{model}")));
        for name in [model].into_iter().chain(without_maker) {
            names.push(name.to_owned());
            names.extend(MAKERS.map(|maker| format!("{maker}/{name}")));
        }
        // Routers also write versions with a dot where the maker has a dash.
        names.iter().find_map(|name| bundled(name).or_else(|| bundled(&name.replace('.', "-"))))
    }
}

/// The bundled table has these makers' models only under the maker's name.
const MAKERS: [&str; 6] = ["gemini", "deepseek", "mistral", "moonshot", "xai", "zai"];

/// What the bundled table puts before the models of a provider that has prices of its own.
fn prefixes(provider: Provider) -> &'static [&'static str] {
    match provider {
        Provider::OpenRouter => &["openrouter"],
        Provider::Bedrock => &["bedrock_mantle", "bedrock"],
        Provider::Foundry => &["azure", "azure_ai"],
        Provider::OpenAi | Provider::Anthropic | Provider::Google | Provider::Gateway | Provider::GitHub => &[],
    }
}

/// For a name that ends like `-20250929` or `-2025-09-29`.
fn without_date(model: &str) -> Option<&str> {
    let (name, date) = model.split_at(model.find("-20")?);
    let is_date = date.chars().all(|it| it == '-' || it.is_ascii_digit()) && date.replace('-', "").len() == 8;
    is_date.then_some(name)
}

fn bundled(model: &str) -> Option<Price> {
    let (_, rest) = BUNDLED.split_once(&format!("\n{model}\t"))?;
    serde_json::from_str(rest.lines().next()?).ok()
}

/// Why a budget refuses `model`.
pub fn no_price(model: &str) -> String {
    format!("the model {model} has no price, so a budget cannot be kept. The operator can give it one with --prices")
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKENS: Tokens = Tokens { input: 1000, cache_read: 2000, cache_write: 400, output: 100 };

    #[test]
    fn every_bundled_price_can_be_read_and_none_is_zero() {
        assert!(BUNDLED.lines().count() > 500);
        for line in BUNDLED.lines().skip(1) {
            let price: Price = serde_json::from_str(line.split_once('\t').unwrap().1).unwrap();
            assert!(price.input > 0.0 && price.output > 0.0, "{line}");
        }
    }

    #[test]
    fn a_model_is_found_under_the_names_that_lanes_use() {
        let prices = Prices::default();
        let sonnet = prices.of(Provider::Anthropic, "claude-sonnet-4-6").unwrap();
        assert_eq!(prices.of(Provider::Anthropic, "claude-sonnet-4-6[1m]").as_ref(), Some(&sonnet));
        assert_eq!(prices.of(Provider::Gateway, "anthropic/claude-sonnet-4-6").as_ref(), Some(&sonnet));
        assert_eq!(prices.of(Provider::OpenRouter, "anthropic/claude-sonnet-4.6").as_ref(), Some(&sonnet));
        assert!(prices.of(Provider::Bedrock, "us.anthropic.claude-sonnet-4-6").is_some());
        assert!(prices.of(Provider::Google, "gemini-3.5-flash").is_some());
        for unknown in ["", "claude", "claude-sonnet-4", "my-deployment"] {
            assert_eq!(prices.of(Provider::Foundry, unknown), None, "{unknown}");
        }
    }

    #[test]
    fn the_operators_price_comes_first_and_each_kind_of_token_has_its_own() {
        let text = r#"{"claude-sonnet-4-6": {"input": 10, "cacheRead": 1, "cacheWrite": 20, "cacheWriteHour": 30,
            "output": 100, "long": {"above": 5000, "price": {"input": 1, "output": 2}}}}"#;
        let prices = Prices::parse(&format!("\u{feff}{text}\r\n")).unwrap();
        let price = prices.of(Provider::Anthropic, "claude-sonnet-4-6").unwrap();

        assert_eq!(prices.of(Provider::Anthropic, "claude-sonnet-4-6-20260101").as_ref(), Some(&price));
        assert_eq!(price.of_request(TOKENS, 0), Cost::of_dollars(0.030));
        assert_eq!(price.of_request(TOKENS, 100), Cost::of_dollars(0.031));
        assert_eq!(price.of_request(Tokens { input: 3000, ..TOKENS }, 0), Cost::of_dollars(0.0056));
    }

    #[test]
    fn a_mistake_in_the_operators_table_is_named() {
        for (text, expected) in [
            (r#"{"m": {"input": 1}}"#, "m: missing field `output`"),
            (r#"{"m": {"input": 1, "output": 1, "cache_read": 1}}"#, "unknown field `cache_read`"),
            (r#"{"m": {"input": "1", "output": 1}}"#, "m.input: invalid type"),
            (r#"{"m": {"input": 3e-6, "output": 1.5e-5}}"#, "give them for a million"),
            (r#"{"m": {"input": -1, "output": 1}}"#, "m has a price below zero"),
            (r#"{"m": {"input": 1, "output": 1},}"#, "trailing comma"),
        ] {
            let problem = Prices::parse(text).unwrap_err();
            assert!(problem.contains(expected), "{problem}");
        }
    }
}
