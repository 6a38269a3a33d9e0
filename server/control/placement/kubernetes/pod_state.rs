//! What a pod's status means for its run. Each cause speaks of the pod as "it".

use serde_json::Value;

#[derive(Debug, PartialEq)]
pub enum PodState {
    Starting,
    /// The pod waits for something that may yet come, such as a node.
    Waiting(String),
    PullFailed(String),
    Running,
    /// The pod's node does not answer. The pod may still be running, and hold unsaved work.
    Unreachable(String),
    Ended(String),
}

impl PodState {
    pub fn of(pod: &Value) -> Self {
        let status = &pod["status"];
        let containers = ["initContainerStatuses", "containerStatuses"].map(|list| status[list].as_array());
        let containers = Vec::from_iter(containers.into_iter().flatten().flatten());
        let failure = containers.iter().find_map(|container| failure_of(container));
        if failure.is_some() || matches!(status["phase"].as_str(), Some("Failed" | "Succeeded")) {
            return Self::Ended(disruption(pod).or(failure).unwrap_or("it has ended".to_owned()));
        }
        for container in containers {
            let waiting = &container["state"]["waiting"];
            let image = text(&container["image"]);
            match waiting["reason"].as_str() {
                None | Some("PodInitializing" | "ContainerCreating") => {}
                Some("ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName") => {
                    return Self::PullFailed(format!("its image {image} cannot be pulled: {}", message_of(waiting)));
                }
                Some(_) => return Self::Waiting(format!("its container cannot be made: {}", message_of(waiting))),
            }
        }
        if let Some(unscheduled) = condition(pod, "PodScheduled", "False") {
            return Self::Waiting(format!("it cannot be scheduled: {}", message_of(unscheduled)));
        }
        if status["phase"] != "Running" {
            return Self::Starting;
        }
        // At first, the loss of a node changes only this condition.
        if let Some(unready) = condition(pod, "Ready", "False")
            && unready["reason"] != "ContainersNotReady"
        {
            let cause = format!("its node {} does not answer", text(&pod["spec"]["nodeName"]));
            // Once the cluster has deleted the pod, a node that comes back only kills it.
            let is_deleted = pod["metadata"]["deletionTimestamp"].is_string();
            return if is_deleted { Self::Ended(cause) } else { Self::Unreachable(cause) };
        }
        Self::Running
    }

    /// A status lags: a pod that is said to be starting can be well into its run. Fails if the pod is unreachable.
    pub fn may_be_running(&self) -> anyhow::Result<bool> {
        match self {
            Self::Unreachable(cause) => Err(anyhow::anyhow!("the run's pod is out of reach: {cause}")),
            Self::Ended(_) => Ok(false),
            Self::Starting | Self::Waiting(_) | Self::PullFailed(_) | Self::Running => Ok(true),
        }
    }

    pub fn refused(event: &Value) -> Self {
        Self::Waiting(format!("it is not admitted: {}", message_of(event)))
    }
}

/// Why the cluster is ending a pod, as opposed to a failure inside it.
pub fn disruption(pod: &Value) -> Option<String> {
    let by_kubelet = Some(&pod["status"]).filter(|status| status["reason"].is_string());
    match by_kubelet.or(condition(pod, "DisruptionTarget", "True")) {
        Some(eviction) => Some(format!("it was evicted: {}", message_of(eviction))),
        None => pod["metadata"]["deletionTimestamp"].is_string().then(|| "it was deleted".to_owned()),
    }
}

fn failure_of(container: &Value) -> Option<String> {
    let failure = container["state"].get("terminated").filter(|failure| failure["exitCode"] != 0)?;
    if failure["reason"] == "OOMKilled" {
        return Some("it was out of memory, and was killed (--sizes)".to_owned());
    }
    Some(format!("it ended with status {}: {}", failure["exitCode"], message_of(failure)))
}

fn condition<'a>(pod: &'a Value, kind: &str, status: &str) -> Option<&'a Value> {
    pod["status"]["conditions"]
        .as_array()?
        .iter()
        .find(|condition| condition["type"] == kind && condition["status"] == status)
}

fn message_of(status: &Value) -> &str {
    text(status.get("message").unwrap_or(&status["reason"])).trim().trim_end_matches('.')
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The end-to-end tests have one node, which neither fails nor runs out of resources, so these statuses are
    /// model-written.
    #[test]
    fn out_of_memory_eviction_and_node_loss_are_recognized() {
        let killed = json!([{"state": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}}]);
        for (status, expected) in [
            (
                json!({"phase": "Failed", "containerStatuses": killed}),
                PodState::Ended("it was out of memory, and was killed (--sizes)".to_owned()),
            ),
            (
                json!({"phase": "Failed", "reason": "Evicted", "message": "Low on disk. ", "containerStatuses": killed}),
                PodState::Ended("it was evicted: Low on disk".to_owned()),
            ),
            (
                json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "False"}]}),
                PodState::Unreachable("its node n1 does not answer".to_owned()),
            ),
        ] {
            assert_eq!(PodState::of(&json!({"spec": {"nodeName": "n1"}, "status": status})), expected);
        }
    }
}
