//! Changes JSON by its structure. Nearly every change of its bytes would get no further than `serde_json`.

use serde_json::{Value, json};

struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % limit
    }

    fn pick<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.below(choices.len())]
    }
}

pub fn mutate_a_line(input: &[u8], seed: u32) -> Option<Vec<u8>> {
    let mut dice = Dice(seed.into());
    let mut lines = Vec::from_iter(input.trim_ascii_end().split(|byte| *byte == b'\n'));
    let chosen = dice.below(lines.len());
    let mutant = mutate(serde_json::from_slice(lines[chosen]).ok()?, &mut dice)?.to_string();
    lines[chosen] = mutant.as_bytes();
    Some(lines.join(&b'\n'))
}

fn mutate(mut whole: Value, dice: &mut Dice) -> Option<Value> {
    let mut places = Vec::new();
    list_places(&whole, String::new(), &mut places);
    let place = dice.pick(&places);
    let role = |place: &str| place.rsplit('/').find(|key| key.parse::<usize>().is_err()).map(String::from);
    let own_role = role(place);
    let alike = Vec::from_iter(places.iter().filter(|other| role(other) == own_role));
    let [any, similar] = [dice.pick(&places), *dice.pick(&alike)].map(|place| whole.pointer(place).cloned());
    let (any, similar) = (any?, similar?);
    match (dice.below(8), whole.pointer_mut(place)?) {
        (0, value) => *value = any,
        (1 | 2, value) => *value = similar,
        (3, Value::Array(items)) if !items.is_empty() => drop(items.remove(dice.below(items.len()))),
        (3, Value::Object(fields)) if !fields.is_empty() => {
            let key = fields.keys().nth(dice.below(fields.len()))?.clone();
            fields.remove(&key);
        }
        (4 | 5, Value::Array(items)) => {
            let item = items.last().cloned().unwrap_or(any);
            items.extend((0..1 << dice.below(6)).map(|copy| renamed(item.clone(), copy)));
        }
        (4, Value::Object(fields)) => fields.extend(any.as_object()?.clone()),
        (5, Value::Object(fields)) => drop(fields.insert(any.as_str()?.to_owned(), similar)),
        (6, value @ Value::Object(_)) => nest(value, dice)?,
        (_, Value::String(text)) => {
            let (mut bytes, length) = (text.clone().into_bytes(), text.len());
            bytes.resize(length + 16, 0);
            let length = libfuzzer_sys::fuzzer_mutate(&mut bytes, length, length + 16);
            *text = String::from_utf8_lossy(&bytes[..length]).into_owned();
        }
        (_, value) => {
            let edges =
                json!([null, true, 0, 1, 2, -1, 0.5, 1e15, 1e308, 1024, 65_536, u32::MAX, u64::MAX, "", [], {}]);
            *value = dice.pick(edges.as_array()?).clone();
        }
    }
    Some(whole)
}

fn list_places(value: &Value, place: String, places: &mut Vec<String>) {
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        list_places(item, format!("{place}/{index}"), places);
    }
    for (key, field) in value.as_object().into_iter().flatten() {
        list_places(field, format!("{place}/{}", key.replace('~', "~0").replace('/', "~1")), places);
    }
    places.push(place);
}

/// Puts a value into one of its own places, many times over.
fn nest(value: &mut Value, dice: &mut Dice) -> Option<()> {
    let (shell, mut places) = (value.clone(), Vec::new());
    list_places(&shell, String::new(), &mut places);
    places.retain(|place| shell.pointer(place).is_some_and(Value::is_object));
    let place = dice.pick(&places);
    for copy in 0..(1 << dice.below(7)).min(2000 / places.len()) {
        let inner = std::mem::replace(value, renamed(shell.clone(), copy));
        *value.pointer_mut(place)? = inner;
    }
    Some(())
}

/// Admission looks no further once two nodes have the same name.
fn renamed(mut node: Value, copy: usize) -> Value {
    if let Some(Value::String(name)) = node.get_mut("name") {
        name.push_str(&copy.to_string());
    }
    node
}
