//! The patterns by which a branch requires checks: `*`, `?`, `[a-z]`, `[!a]`, `{a,b}`, and `\` before a plain character.

use std::collections::BTreeSet;

/// Takes time in proportion to the pattern's length times the text's, whatever the pattern is.
pub fn matches(pattern: &str, text: &str) -> bool {
    let text = Vec::from_iter(text.chars());
    // Each place in the text up to which the pattern so far can match.
    let mut places = BTreeSet::from([0]);
    // For each open brace: the places before it, and those after its finished alternatives.
    let mut braces: Vec<(BTreeSet<usize>, BTreeSet<usize>)> = Vec::new();
    let mut pattern = pattern.chars();
    while let Some(symbol) = pattern.next() {
        let step = |accepts: &dyn Fn(char) -> bool| -> BTreeSet<usize> {
            places.iter().filter(|at| text.get(**at).is_some_and(|c| accepts(*c))).map(|at| at + 1).collect()
        };
        places = match (symbol, braces.last_mut()) {
            ('*', _) => places.first().map(|first| (*first..=text.len()).collect()).unwrap_or_default(),
            ('?', _) => step(&|_| true),
            ('[', _) => {
                let class = Vec::from_iter(pattern.by_ref().take_while(|c| *c != ']'));
                step(&|c| is_in_class(&class, c))
            }
            ('{', _) => {
                braces.push((places.clone(), BTreeSet::new()));
                places
            }
            (',', Some((before, after))) => {
                after.append(&mut places);
                before.clone()
            }
            ('}', Some((_, after))) => {
                places.append(after);
                braces.pop();
                places
            }
            ('\\', _) => {
                let plain = pattern.next();
                step(&|c| Some(c) == plain)
            }
            _ => step(&|c| c == symbol),
        };
    }
    places.contains(&text.len())
}

fn is_in_class(class: &[char], c: char) -> bool {
    let (mut rest, is_negated) = match class {
        ['!', rest @ ..] => (rest, true),
        _ => (class, false),
    };
    loop {
        let (range, others) = match rest {
            [low, '-', high, others @ ..] => (*low..=*high, others),
            [only, others @ ..] => (*only..=*only, others),
            [] => return is_negated,
        };
        if range.contains(&c) {
            return !is_negated;
        }
        rest = others;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_whole_names() {
        for (pattern, matching, other) in [
            ("test", "test", "Test"),
            ("CI / * (pull_request)", "CI / a/b (pull_request)", "CI / a (push)"),
            ("a?c", "aéc", "ac"),
            ("v[0-9x][!0-9]", "v1a", "v11"),
            ("{lint,test{,s}}-*", "tests-1", "lints-1"),
            ("a,b\\*", "a,b*", "a,bc"),
        ] {
            assert!(matches(pattern, matching) && !matches(pattern, other), "{pattern}");
        }
    }
}
