//! The built-in delivery workers: what a node must declare to use one, and where in the graph it may be.

use std::collections::BTreeMap;

use serde_json::Value;
use url::Url;

use super::GraphErrors;
use crate::name::{Labels, Name, Path};
use crate::outline::{NodeId, Outline};
use crate::plan::{Binding, PullRequestFeedback, RuntimePlan};
use crate::syntax::{Executable, Flow, Graph, Origin};
use crate::task::Contract;
use crate::types::{Field, Type};

pub(crate) const COMMENT_WORKER: &str = "builtin.comment-delivery.post@1";

const REVIEW_SCOPE: [&str; 6] =
    ["baseRepository", "baseBranch", "baseRevision", "headRepository", "headBranch", "headRevision"];

/// A worker `builtin.git-delivery.MODE@N`.
#[derive(Clone, Copy)]
pub struct GitWorker {
    /// `push`, `pr` or `merge`.
    pub mode: &'static str,
    pub version: &'static str,
    /// The receipt's string fields, beside those that every receipt has.
    pub fields: &'static [&'static str],
    /// Success comes first. A node may declare `repair_required` as well.
    outcomes: &'static [&'static str],
    pub reads_feedback: bool,
}

impl GitWorker {
    pub fn success(&self) -> &'static str {
        self.outcomes[0]
    }

    pub fn named(worker: &str) -> Option<Self> {
        const OPENED: &[&str] = &["pullRequestId"];
        const MERGED: &[&str] = &["pullRequestId", "mergeRevision"];
        const READY_OR_NOT: &[&str] = &["ready", "conflict", "ci_failed"];
        const MERGED_OR_NOT: &[&str] = &["merged", "conflict", "ci_failed"];
        let (mode, version, fields, outcomes, reads_feedback) = match worker.strip_prefix("builtin.git-delivery.")? {
            "push@1" => ("push", "v1", &["headBranch"][..], &["pushed"][..], false),
            "pr@1" => ("pr", "v1", OPENED, &["opened"][..], false),
            "pr@2" => ("pr", "v2", OPENED, READY_OR_NOT, true),
            "merge@1" => ("merge", "v1", OPENED, MERGED_OR_NOT, false),
            "merge@2" => ("merge", "v2", MERGED, MERGED_OR_NOT, false),
            "merge@3" => ("merge", "v3", MERGED, MERGED_OR_NOT, true),
            _ => return None,
        };
        Some(Self { mode, version, fields, outcomes, reads_feedback })
    }

    /// The types of a node that takes `repair_required` too.
    pub fn contract_with_repairs(&self) -> Contract {
        self.contract(&["repair_required"])
    }

    fn contract(&self, more_outcomes: &[&'static str]) -> Contract {
        let outcomes = [self.outcomes, more_outcomes].concat();
        let label = |name, labels: &[_]| (Name::known(name), Type::Enum { values: Labels::known(labels) });
        let labels = [label("version", &[self.version]), label("mode", &[self.mode]), label("outcome", &outcomes)];
        let common = strings(&["repository", "targetBranch", "headRevision"]);
        contract(Type::record(common.chain(strings(self.fields)).chain(labels)), &outcomes)
    }
}

fn strings(names: &[&'static str]) -> impl Iterator<Item = (Name, Type)> {
    names.iter().map(|name| (Name::known(name), Type::String))
}

fn record(required: &[&'static str], optional: impl Iterator<Item = (Name, Type)>) -> Type {
    let required = strings(required).map(|(name, ty)| (name, Field { ty, required: true }));
    let optional = optional.map(|(name, ty)| (name, Field { ty, required: false }));
    Type::Record { fields: required.chain(optional).collect() }
}

fn contract(output: Type, outcomes: &[&'static str]) -> Contract {
    let signals = BTreeMap::from([(Name::known("delivery"), Labels::known(outcomes))]);
    Contract::Verifier { output, signals, diagnostic: Type::record(strings(&["message"])) }
}

fn comment_input() -> Type {
    let scope = (Name::known("reviewScope"), record(&[], strings(&REVIEW_SCOPE)));
    record(&["url", "body"], [scope].into_iter())
}

fn comment_contract() -> Contract {
    let origin = ["version", "mode", "outcome", "destinationUrl", "repository"];
    let comment = ["discussionKind", "discussionId", "commentId", "url", "bodyHash"];
    let receipt = record(&[origin, comment].concat(), strings(&["sourceRevision"]));
    contract(Type::record([(Name::known("receipt"), receipt)]), &["posted"])
}

pub(super) fn check(
    graph: &Graph,
    outline: &Outline,
    input: Option<&Value>,
    plan: &RuntimePlan,
    problems: &mut GraphErrors,
) {
    let mut first_delivery = None;
    for (id, node) in outline.executables() {
        let name = outline[id].name();
        let Some(binding) = plan.nodes.get(name) else { continue };
        let mut verdict = check_worker(node, binding);
        if binding.is_delivery() {
            verdict = match first_delivery {
                Some(first) => Err(format!("a graph has at most one delivery node, and {first} is another")),
                None => verdict.and_then(|()| check_runs_alone(outline, id)),
            };
            first_delivery.get_or_insert(name);
        }
        if matches!(binding, Binding::CommentDelivery { .. }) {
            verdict = verdict
                .and_then(|()| check_comment_place(outline, id))
                .and_then(|()| input.map_or(Ok(()), |input| check_destination(node, &graph.initial_input, input)));
        }
        if let Err(problem) = verdict {
            problems.at(name, problem);
        }
    }
}

fn check_worker(node: &Executable, binding: &Binding) -> Result<(), String> {
    let worker = node.worker.0.as_str();
    let declared = &node.task.contract;
    let fits = match (binding, GitWorker::named(worker), worker == COMMENT_WORKER) {
        (Binding::Agent(_) | Binding::Request(_), None, false) => true,
        (Binding::GitDelivery { pull_request_feedback, .. }, Some(git), _) => {
            if *pull_request_feedback == PullRequestFeedback::Ignore && !git.reads_feedback {
                return Err(format!("{worker} reads no pull request feedback, so it has none to ignore"));
            }
            *declared == git.contract(&[]) || *declared == git.contract_with_repairs()
        }
        (Binding::CommentDelivery { .. }, _, true) => node.input == comment_input() && *declared == comment_contract(),
        (_, Some(_), _) => return Err(format!("{worker} needs a git_delivery binding")),
        (_, _, true) => return Err(format!("{worker} needs a comment_delivery binding")),
        _ => return Err(format!("it has a delivery binding, but {worker} is not a delivery worker")),
    };
    if fits {
        return Ok(());
    }
    Err(format!("it must be a verifier with exactly the types of {worker}, as `zeroshot template show` prints them"))
}

/// Delivery takes the workspace as it is, so nothing may change it meanwhile.
fn check_runs_alone(outline: &Outline, id: NodeId) -> Result<(), String> {
    let mut branch = id;
    for group in outline.ancestors(id) {
        match outline[group].flow() {
            Some(Flow::Map { max_items: 2.., .. }) => {
                return Err(format!(
                    "delivery must run alone, but map {} may have several items",
                    outline[group].name()
                ));
            }
            Some(Flow::Par { .. }) => {
                let mut beside = outline[group].span.clone().filter(|other| !outline[branch].span.contains(other));
                if let Some(other) = beside.find(|&other| outline[other].executable().is_some()) {
                    return Err(format!("delivery must run alone, but {} may run beside it", outline[other].name()));
                }
            }
            _ => {}
        }
        branch = group;
    }
    Ok(())
}

fn check_comment_place(outline: &Outline, id: NodeId) -> Result<(), String> {
    let repeats = |group: NodeId| matches!(outline[group].flow(), Some(Flow::Loop { .. } | Flow::Map { .. }));
    if outline.ancestors(id).any(repeats) || outline.executables().any(|(other, _)| other > id) {
        return Err("comment delivery must be the last executable node, outside every loop and map".to_owned());
    }
    Ok(())
}

/// The submitter chooses where a comment goes, so the destination is checked before anything runs.
fn check_destination(node: &Executable, input_type: &Type, input: &Value) -> Result<(), String> {
    let bound = |field: &'static str| {
        let path = source_of(node, field)?;
        let value = path.and_then(|path| path.value_in(input).filter(|_| input_type.requires(path)));
        Some(value.ok_or_else(|| format!("its {field} must be bound from a required field of the input")))
    };
    let url = bound("url").transpose()?.and_then(Value::as_str).unwrap_or_default();
    let is_pull_request = is_pull_request(url).ok_or("its url must be that of an issue or pull request")?;
    let Some(scope) = bound("reviewScope").transpose()?.and_then(Value::as_object) else { return Ok(()) };
    let is_given = |field: &&str| {
        let text = scope.get(*field).and_then(Value::as_str).unwrap_or_default();
        if field.ends_with("Revision") { is_commit(text) } else { !text.is_empty() }
    };
    if is_pull_request && !REVIEW_SCOPE.iter().all(is_given) {
        return Err("the reviewScope of a pull request must name both repositories, branches and commits".to_owned());
    }
    if !is_pull_request && !scope.is_empty() {
        return Err("the reviewScope of an issue must be empty".to_owned());
    }
    Ok(())
}

/// `None` for a URL that is neither a pull request's nor an issue's.
fn is_pull_request(url: &str) -> Option<bool> {
    let url = Url::parse(url).ok().filter(|url| url.scheme() == "https")?;
    let [_, _, _, _, .., kind, number] = url.as_str().split('/').collect::<Vec<_>>()[..] else { return None };
    let is_number = number.parse::<u64>().is_ok() && !number.starts_with(['0', '+']);
    (is_number && matches!(kind, "issues" | "pull" | "pulls" | "merge_requests")).then_some(kind != "issues")
}

/// The state path that an input field is bound from. `None` if the field is not bound, and `Some(None)` if it is bound
/// from a map's item.
fn source_of<'a>(node: &'a Executable, field: &'static str) -> Option<Option<&'a Path>> {
    let binding = node.input_bindings.iter().find(|binding| *binding.target == [Name::known(field)])?;
    Some((binding.value.source == Origin::State).then_some(&binding.value.path))
}

/// The `url` and `reviewScope` that a comment node has in the run's input, whatever is written to the state later.
pub(crate) fn destination(node: &Executable, input: &Value) -> Option<[Value; 2]> {
    let given = |field| source_of(node, field).flatten().and_then(|path| path.value_in(input)).cloned();
    (node.worker.0 == COMMENT_WORKER).then(|| ["url", "reviewScope"].map(|field| given(field).unwrap_or_default()))
}

fn is_commit(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}
