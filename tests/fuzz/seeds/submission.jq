# Makes a request of a graph case. Its source and its plan's harness vary with the length of its rule.
select(.graph) | (.rule | length) as $pick
| [{repository: "acme/app"},
   {repository: "acme/app", remote: {url: "git@git.test:acme/app.git",
     forge: {provider: "source.gitlab", repository: "acme/app", baseUrl: "https://git.test"}}}][$pick % 2] as $place
| {branch: "main", revision: ("a" * 40)} as $pin
| {kind: "agent", model: "m", connections: {openai: ["OPENAI_API_KEY"]}} as $agent
| ([.graph | .. | objects | select(.kind == "step" or .kind == "verifier") | {(.name | tostring): $agent}] | add) as $nodes
| ({harness: ["codex", "pi", "opencode"][$pick % 3], provider: "openai", size: "medium", nodes: ($nodes // {})}
   * (.runtime // {}) | del(.. | nulls)) as $plan
| {
    runId: "01a2cf7f-13d8-7e11-8745-5b61d11b27d4",
    submission: ({title: "Case", graph, initialInput: .input, runtime: $plan, source: ($place + $pin), submissionKey: "key"}
      + if $pick % 4 > 0 then {} else {
          environment: {setup: "true", variables: {CI: "1"}, contextRepositories: [{repository: "acme/lib"}]},
          contextSources: [{repository: "acme/lib"} + $pin]
        } end),
    connections: ([$plan.nodes[]?.connections | objects | map_values(map({(.): "made-up"}) | add)] | add // {})
  }
