//! One libFuzzer program for all the targets. `FUZZ_TARGET` chooses among them, and a panic is a finding.

#![no_main]

mod json;
mod targets {
    pub mod answer;
    pub mod events;
    pub mod layers;
    pub mod redactor;
    pub mod submission;
}

// The worker keeps these modules private, so they are compiled here again, under the names that they use for each other.
#[allow(dead_code)]
#[path = "../../../server/worker/src/agent"]
mod agent {
    pub mod answer;
    pub mod events;
}
#[allow(dead_code)]
#[path = "../../../server/worker/src/output"]
mod output {
    pub mod lines;
    pub mod redactor;
    pub mod encodings;

    pub use redactor::Redactor;
}

use std::sync::LazyLock;

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};

struct Target {
    check: fn(&[u8]),
    /// Most of its input's lines are JSON.
    reads_json: bool,
}

static TARGET: LazyLock<Target> = LazyLock::new(|| match std::env::var("FUZZ_TARGET").unwrap_or_default().as_str() {
    "answer" => Target { check: targets::answer::check, reads_json: true },
    "events" => Target { check: targets::events::check, reads_json: true },
    "layers" => Target { check: targets::layers::check, reads_json: false },
    "redactor" => Target { check: targets::redactor::check, reads_json: false },
    "submission" => Target { check: targets::submission::check, reads_json: true },
    other => panic!("FUZZ_TARGET must name a target, and is {other:?}"),
});

fuzz_target!(|input: &[u8]| (TARGET.check)(input));

fuzz_mutator!(|buffer: &mut [u8], length: usize, most: usize, seed: u32| {
    let by_structure = TARGET.reads_json && !seed.is_multiple_of(4);
    match by_structure.then(|| json::mutate_a_line(&buffer[..length], seed)).flatten() {
        Some(mutant) if mutant.len() <= most => {
            buffer[..mutant.len()].copy_from_slice(&mutant);
            mutant.len()
        }
        _ => fuzzer_mutate(buffer, length, most),
    }
});
