//! What models' requests have used and cost, counted alike for every agent CLI.
//!
//! These types are part of the ledger's stored format.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The run's variable that sets its own budget.
pub const BUDGET_VARIABLE: &str = "ZEROSHOT_BUDGET_USD";
const NANO: f64 = 1e9;
const MAX_BUDGET_DOLLARS: f64 = 1e6;

/// In billionths of a dollar, so that sums are exact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Cost(pub u64);

impl Cost {
    pub fn of_dollars(dollars: f64) -> Self {
        Self((dollars * NANO).round() as u64)
    }

    pub fn budget(dollars: f64) -> Result<Self, String> {
        if dollars > MAX_BUDGET_DOLLARS || Self::of_dollars(dollars) == Self(0) {
            return Err(format!("a budget must be more than 0 and at most {MAX_BUDGET_DOLLARS} dollars"));
        }
        Ok(Self::of_dollars(dollars))
    }

    pub fn dollars(self) -> f64 {
        self.0 as f64 / NANO
    }

    pub fn plus(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }

    pub fn minus(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

/// Reads a budget as people type it.
impl FromStr for Cost {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim().trim_start_matches('$').trim_end_matches(['$', ' ']).trim();
        // A comma could mark decimals or thousands.
        Self::budget(number.parse().map_err(|_| "a budget must be dollars such as 5 or 2.50, with no comma")?)
    }
}

/// In cents, but with two significant digits at least.
impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let decimals = self.0.checked_ilog10().map_or(2, |digits| 10_usize.saturating_sub(digits as usize).clamp(2, 9));
        let text = format!("{:.decimals$}", self.dollars());
        let cents_end = text.len() - (decimals - 2);
        write!(f, "${}{}", &text[..cents_end], text[cents_end..].trim_end_matches('0'))
    }
}

/// No token is in two of the counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tokens {
    /// Input that was neither read from a cache nor written to one.
    pub input: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    /// Reasoning included.
    pub output: u64,
}

impl Tokens {
    pub fn plus(self, other: Self) -> Self {
        Self {
            input: self.input.saturating_add(other.input),
            cache_read: self.cache_read.saturating_add(other.cache_read),
            cache_write: self.cache_write.saturating_add(other.cache_write),
            output: self.output.saturating_add(other.output),
        }
    }

    pub fn all_input(self) -> u64 {
        self.input.saturating_add(self.cache_read).saturating_add(self.cache_write)
    }
}

/// One request through the proxy, or one turn of a CLI that goes to its provider directly.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Charge {
    pub execution: u64,
    pub model: String,
    pub tokens: Tokens,
    /// `None` if the model has no price.
    pub cost: Option<Cost>,
    /// The provider gave no counts for some of it, as when a stream breaks.
    pub is_estimate: bool,
}

/// A sum of charges.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spending {
    pub requests: u64,
    pub tokens: Tokens,
    /// Of the requests that had a price.
    pub priced: Cost,
    pub unpriced_requests: u64,
}

impl Spending {
    pub fn of(charge: &Charge) -> Self {
        Self {
            requests: 1,
            tokens: charge.tokens,
            priced: charge.cost.unwrap_or_default(),
            unpriced_requests: charge.cost.is_none().into(),
        }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            requests: self.requests.saturating_add(other.requests),
            tokens: self.tokens.plus(other.tokens),
            priced: self.priced.plus(other.priced),
            unpriced_requests: self.unpriced_requests.saturating_add(other.unpriced_requests),
        }
    }

    /// `None` if any model had no price.
    pub fn cost(&self) -> Option<Cost> {
        (self.unpriced_requests == 0).then_some(self.priced)
    }

    pub fn is_empty(&self) -> bool {
        self.requests == 0
    }

    /// `None` if nothing is known of the cost.
    pub fn cost_in_words(&self) -> Option<String> {
        match self.cost() {
            _ if self.requests == self.unpriced_requests => None,
            Some(cost) => Some(cost.to_string()),
            None => Some(format!("over {}", self.priced)),
        }
    }
}

/// What a run may spend together with the attempts before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Budget {
    pub limit: Option<Cost>,
    pub earlier: Spending,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_is_read_as_people_type_it() {
        for text in ["2.5", "2.50", " $2.50\r\n", "2.50 $", "$ 2.5"] {
            assert_eq!(text.parse(), Ok(Cost(2_500_000_000)), "{text}");
        }
        for text in ["", "0", "-1", "2,50", "1,000", "NaN", "inf", "1e99", "five"] {
            assert!(text.parse::<Cost>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_small_cost_is_never_shown_as_zero() {
        for (dollars, shown) in
            [(0.0, "$0.00"), (0.000_423, "$0.00042"), (0.05, "$0.05"), (0.056_7, "$0.057"), (12.3, "$12.30")]
        {
            assert_eq!(Cost::of_dollars(dollars).to_string(), shown);
        }
    }
}
