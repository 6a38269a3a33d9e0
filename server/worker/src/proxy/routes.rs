//! The requests that a token is good for. A provider's other routes, such as those for files and keys, would be a way
//! out for data, and a way to spend that nothing counts.

use hyper::Method;
use percent_encoding::percent_decode_str;

/// What the CLIs put between a provider's address and a route.
const PREFIXES: [&str; 5] = ["anthropic", "openai", "v1", "v1alpha", "v1beta"];

#[derive(Debug, PartialEq)]
pub enum Route {
    /// A model does work for it. Some APIs name the model in the path.
    Generation { model: Option<String> },
    /// It costs no tokens, such as a count of tokens or a list of models.
    Free,
    /// Bedrock lists an account's models on another host.
    BedrockProfiles,
}

impl Route {
    /// `path` is what follows the provider's address.
    pub fn of(method: &Method, path: &str) -> Option<Self> {
        let decoded = percent_decode_str(path).decode_utf8().ok()?;
        // A gateway might resolve these to another route.
        if decoded.contains(['\\', '%', '?', '#', ';']) || decoded.split('/').any(|part| part == "." || part == "..") {
            return None;
        }
        let parts = path.strip_prefix('/')?.split('/').skip_while(|part| PREFIXES.contains(part));
        let in_path =
            |model: &str| Self::Generation { model: Some(percent_decode_str(model).decode_utf8_lossy().into()) };
        match (method.as_str(), Vec::from_iter(parts).as_slice()) {
            ("POST", ["messages" | "responses"] | ["responses", "compact"] | ["chat", "completions"]) => {
                Some(Self::Generation { model: None })
            }
            ("POST", ["messages", "count_tokens"] | ["responses", "input_tokens"] | ["alpha", "search"]) => {
                Some(Self::Free)
            }
            ("POST", ["models", call @ ..]) => match call.join("/").rsplit_once(':')? {
                (model, "generateContent" | "streamGenerateContent") => Some(in_path(model)),
                (_, "countTokens") => Some(Self::Free),
                _ => None,
            },
            ("POST", ["model", model, "invoke" | "invoke-with-response-stream" | "converse" | "converse-stream"]) => {
                Some(in_path(model))
            }
            ("POST", ["model", _, "count-tokens"]) | ("GET", ["models"] | ["models", _]) => Some(Self::Free),
            ("GET", ["inference-profiles"] | ["inference-profiles", _]) => Some(Self::BedrockProfiles),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(request: &str) -> Option<Route> {
        let (method, path) = request.split_once(' ').unwrap();
        Route::of(&method.parse().unwrap(), path)
    }

    #[test]
    fn what_the_clis_ask_of_a_model_is_let_through() {
        let generation = |model: Option<&str>| Route::Generation { model: model.map(String::from) };
        for (request, expected) in [
            ("POST /v1/messages", generation(None)),
            ("POST /anthropic/v1/messages", generation(None)),
            ("POST /responses/compact", generation(None)),
            ("POST /openai/v1/responses", generation(None)),
            ("POST /chat/completions", generation(None)),
            ("POST /v1beta/models/gemini-3:streamGenerateContent", generation(Some("gemini-3"))),
            ("POST /model/us.claude-v1%3A0/invoke-with-response-stream", generation(Some("us.claude-v1:0"))),
            ("POST /v1/messages/count_tokens", Route::Free),
            ("POST /v1beta/models/gemini-3:countTokens", Route::Free),
            ("GET /v1/models", Route::Free),
            ("GET /inference-profiles", Route::BedrockProfiles),
        ] {
            assert_eq!(route(request), Some(expected), "{request}");
        }
    }

    #[test]
    fn nothing_else_is() {
        for request in [
            "POST /v1/files",
            "POST /v1/messages/batches",
            "GET /v1/responses/resp_1",
            "GET /v1/responses",
            "DELETE /v1/models/mine",
            "GET /v1/organizations/api_keys",
            "POST /v1/files/messages",
            "GET /v1/models/..",
            "GET /v1/models/%2e%2e%2ffiles",
            "GET /v1/models/%252e%252e%252ffiles",
            "POST /v1beta/models/gemini-3:batchGenerateContent",
        ] {
            assert_eq!(route(request), None, "{request}");
        }
    }
}
