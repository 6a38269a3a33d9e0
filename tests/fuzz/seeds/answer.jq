# Pairs each type in a graph case with an answer of that type.
def example:
  if .kind == "record" then .fields | map_values(.type | example)
  elif .kind == "array" then [.items | example]
  elif .kind == "enum" then .values[0]
  else {string: "a @", integer: 1, number: 0.5, boolean: true}[.kind] end;

.graph | .. | objects | (.output, .state) | objects | try "\(tojson)\t\({response: example} | tojson)"
