//! `zeroshot-target`: a self-hosted server on which the `zeroshot` CLI runs graphs of coding agents.

use std::process::ExitCode;

fn main() -> ExitCode {
    match zeroshot_target::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("zeroshot-target: {error:#}");
            ExitCode::FAILURE
        }
    }
}
