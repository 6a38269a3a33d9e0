//! The graph language: its types, admission and the interpreter.
//!
//! A [`Graph`] and a [`RuntimePlan`] are read with serde. [`admit`] checks them with an input and gives a
//! [`Program`], which an [`Interpreter`] runs: outcomes in, [`Action`]s out. Nothing here knows of threads,
//! clocks, files or databases.

mod admission;
mod data;
mod diagram;
mod interpreter;
mod lookahead;
mod name;
mod outline;
mod plan;
mod program;
mod string_enum;
mod syntax;
mod tagged;
mod task;
mod types;

pub use admission::delivery::GitWorker;
pub use admission::requests::{RequestWorker, Rule};
pub use admission::{GraphErrors, admit, check, check_served};
pub use diagram::{Diagram, Role};
pub use interpreter::{Action, Boundary, CancelReason, Ending, Execution, Interpreter, NodeError, Outcome};
pub use name::{Invalid, Labels, Name};
pub use plan::{
    AgentBinding, Binding, Connections, Effort, HarnessConfig, Lane, Provider, PullRequestFeedback, RuntimePlan,
    SessionScope, Size, Tuning, VariableName,
};
pub use program::Program;
pub use syntax::{Edition, Graph};
pub use task::{Contract, Task};
pub use types::{Field, Type, ValueMismatch};

/// The most that a node's input or answer, or the run's output, may take as JSON.
pub const MAX_VALUE_BYTES: usize = 4 << 20;
/// JSON readers stop at 128 levels, and a value travels inside messages.
const MAX_VALUE_DEPTH: usize = 120;
const MAX_CONCURRENCY: u64 = 1024;
/// The most visits of nodes in one run. The same limit applies to its loop iterations.
const MAX_VISITS: u64 = 65_536;
