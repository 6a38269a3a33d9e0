//! End-to-end tests: the real binary, driven from outside. `docs/testing.md` is the guide.

mod agents;
mod calls;
mod command;
mod environment;
mod graphs;
mod image;
mod isolation;
mod lanes;
mod logs;
mod main_job;
mod network;
mod processes;
mod queue;
mod restart;
mod secrets;
mod source;
mod submission;
mod support;
