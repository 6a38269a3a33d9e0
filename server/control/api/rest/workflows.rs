//! Lists the server's own workflows, and serves their graphs.

use anyhow::Context;
use axum::Json;
use axum::extract::Path;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Problem;
use crate::error::ServiceError;
use crate::intake::workflows::{Delivery, Workflow};
use crate::web::{ApiError, Params, attachment};

#[derive(Serialize, ToSchema)]
pub struct WorkflowList {
    workflows: Vec<ListedWorkflow>,
}

#[derive(Serialize, ToSchema)]
struct ListedWorkflow {
    name: Workflow,
    description: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct GraphQuery {
    /// By default `pr`.
    delivery: Option<Delivery>,
}

/// List the server's workflows
#[utoipa::path(
    get, path = "/api/workflows", operation_id = "listWorkflows", tag = "workflows",
    responses((status = OK, description = "All of them", body = WorkflowList), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn list() -> Json<WorkflowList> {
    let workflows = Workflow::ALL.map(|name| ListedWorkflow { name, description: name.description().to_owned() });
    Json(WorkflowList { workflows: workflows.into() })
}

/// Download a workflow's graph
#[utoipa::path(
    get, path = "/api/workflows/{name}/graph.json", operation_id = "getWorkflowGraph", tag = "workflows",
    params(("name" = Workflow, Path), GraphQuery),
    responses(
        (status = OK, description = "A graph for `zeroshot run --graph`, whose input is `{task}`", body = Object),
        (status = "default", description = "A refusal", body = Problem)
    )
)]
pub async fn graph(Path(name): Path<String>, Params(query): Params<GraphQuery>) -> Result<Response, ApiError> {
    let Some(workflow) = Workflow::ALL.into_iter().find(|workflow| workflow.name() == name) else {
        let known = Workflow::ALL.map(Workflow::name).join(", ");
        return Err(ServiceError::NotFound(format!("there is no workflow named {name}, only {known}")).into());
    };
    let delivery = query.delivery.unwrap_or(Delivery::Pr);
    let building = tokio::task::spawn_blocking(move || format!("{:#}\n", workflow.graph(delivery)));
    let text = building.await.context("cannot build the graph")?;
    Ok(attachment(&format!("{name}.graph.json"), "application/json", text.into()))
}
