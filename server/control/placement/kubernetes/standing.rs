//! What a pod's status means for its run. Each cause speaks of the pod as "it".

use serde_json::Value;

#[derive(Debug, PartialEq)]
pub enum Standing {
    Starting,
    /// For something that may yet come, such as a node.
    Waiting(String),
    Unpullable(String),
    Running,
    /// It may well be running, and have work.
    Unreachable(String),
    Ended(String),
}

impl Standing {
    pub fn of(pod: &Value) -> Self {
        let status = &pod["status"];
        let containers = ["initContainerStatuses", "containerStatuses"].map(|list| status[list].as_array());
        let containers = Vec::from_iter(containers.into_iter().flatten().flatten());
        let ending = containers.iter().find_map(|container| ending_of(container));
        if ending.is_some() || matches!(status["phase"].as_str(), Some("Failed" | "Succeeded")) {
            return Self::Ended(disruption(pod).or(ending).unwrap_or("it has ended".to_owned()));
        }
        for container in containers {
            let (waiting, image) = (&container["state"]["waiting"], text(&container["image"]));
            match waiting["reason"].as_str() {
                None | Some("PodInitializing" | "ContainerCreating") => {}
                Some("ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName") => {
                    return Self::Unpullable(format!("its image {image} cannot be pulled: {}", words(waiting)));
                }
                Some(_) => return Self::Waiting(format!("its container cannot be made: {}", words(waiting))),
            }
        }
        match (condition(pod, "PodScheduled", "False"), condition(pod, "Ready", "False")) {
            (Some(unscheduled), _) => Self::Waiting(format!("it cannot be scheduled: {}", words(unscheduled))),
            _ if status["phase"] != "Running" => Self::Starting,
            // All that a node's loss changes at first.
            (_, Some(unready)) if unready["reason"] != "ContainersNotReady" => {
                let cause = format!("its node {} does not answer", text(&pod["spec"]["nodeName"]));
                // Once the cluster has given it up, a node that comes back only kills it.
                if pod["metadata"]["deletionTimestamp"].is_string() {
                    Self::Ended(cause)
                } else {
                    Self::Unreachable(cause)
                }
            }
            _ => Self::Running,
        }
    }

    /// A status lags: a pod that is said to be starting can be well into its run. An error, if it is out of reach.
    pub fn may_be_running(&self) -> anyhow::Result<bool> {
        match self {
            Self::Unreachable(cause) => Err(anyhow::anyhow!("the run's pod is out of reach: {cause}")),
            Self::Ended(_) => Ok(false),
            Self::Starting | Self::Waiting(_) | Self::Unpullable(_) | Self::Running => Ok(true),
        }
    }

    pub fn refused(event: &Value) -> Self {
        Self::Waiting(format!("it is not admitted: {}", words(event)))
    }
}

/// What the cluster has against a pod, as opposed to what happens inside it.
pub fn disruption(pod: &Value) -> Option<String> {
    let by_kubelet = Some(&pod["status"]).filter(|status| status["reason"].is_string());
    match by_kubelet.or(condition(pod, "DisruptionTarget", "True")) {
        Some(eviction) => Some(format!("it was evicted: {}", words(eviction))),
        None => pod["metadata"]["deletionTimestamp"].is_string().then(|| "it was deleted".to_owned()),
    }
}

fn ending_of(container: &Value) -> Option<String> {
    let ending = container["state"].get("terminated").filter(|ending| ending["exitCode"] != 0)?;
    Some(match ending["reason"] == "OOMKilled" {
        true => "it was out of memory, and was killed (--sizes)".to_owned(),
        false => format!("it ended with status {}: {}", ending["exitCode"], words(ending)),
    })
}

fn condition<'a>(pod: &'a Value, kind: &str, status: &str) -> Option<&'a Value> {
    pod["status"]["conditions"].as_array()?.iter().find(|it| it["type"] == kind && it["status"] == status)
}

fn words(of: &Value) -> &str {
    text(of.get("message").unwrap_or(&of["reason"])).trim().trim_end_matches('.')
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The end-to-end tests have one node, which neither goes nor runs short, so these are model-written.
    #[test]
    fn what_one_node_cannot_show_is_named() {
        let killed = json!([{"state": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}}]);
        for (status, expected) in [
            (
                json!({"phase": "Failed", "containerStatuses": killed}),
                Standing::Ended("it was out of memory, and was killed (--sizes)".to_owned()),
            ),
            (
                json!({"phase": "Failed", "reason": "Evicted", "message": "Low on disk. ", "containerStatuses": killed}),
                Standing::Ended("it was evicted: Low on disk".to_owned()),
            ),
            (
                json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "False"}]}),
                Standing::Unreachable("its node n1 does not answer".to_owned()),
            ),
        ] {
            assert_eq!(Standing::of(&json!({"spec": {"nodeName": "n1"}, "status": status})), expected);
        }
    }
}
