#!/usr/bin/env python3
"""Rewrites the bundled price table from a wheel of LiteLLM.

pip download --no-deps litellm && deploy/update-prices.py litellm-*.whl
"""

import datetime
import json
import re
import sys
import zipfile
from pathlib import Path
from typing import Any

TABLE = Path(__file__).resolve().parent.parent / "server/protocol/src/prices/bundled.tsv"
SOURCE = "litellm/model_prices_and_context_window_backup.json"
# Those that a lane can name, and the makers whose models are often behind a gateway.
PROVIDERS = {
    "anthropic",
    "azure",
    "azure_ai",
    "bedrock",
    "bedrock_converse",
    "bedrock_mantle",
    "deepseek",
    "gemini",
    "mistral",
    "moonshot",
    "openai",
    "openrouter",
    "xai",
    "zai",
}
FIELDS = {
    "input": "input_cost_per_token",
    "cacheRead": "cache_read_input_token_cost",
    "cacheWrite": "cache_creation_input_token_cost",
    "cacheWriteHour": "cache_creation_input_token_cost_above_1hr",
    "output": "output_cost_per_token",
}


def rates(entry: dict[str, Any], suffix: str) -> dict[str, Any]:
    """In dollars for a million tokens. The source has a price of zero for some models whose price it does not know."""
    return {ours: round(entry[key + suffix] * 1e6, 6) for ours, key in FIELDS.items() if entry.get(key + suffix)}


def price_of(entry: dict[str, Any]) -> dict[str, Any] | None:
    price = rates(entry, "")
    if "input" not in price or "output" not in price:
        return None
    for key in entry:
        if tier := re.fullmatch(r"input_cost_per_token(_above_(\d+)k_tokens)", key):
            long_rates = {"output": price["output"]} | rates(entry, tier[1])
            price["long"] = {"above": int(tier[2]) * 1000, "price": long_rates}
    return price


def main() -> None:
    wheel = Path(sys.argv[1])
    with zipfile.ZipFile(wheel) as archive:
        entries = json.loads(archive.read(SOURCE))
    today = datetime.datetime.now(datetime.UTC).date()
    lines = [f"# {today}, from LiteLLM {wheel.name.split('-')[1]}"]
    for model, entry in sorted(entries.items()):
        is_wanted = entry.get("mode") in ("chat", "responses") and entry.get("litellm_provider") in PROVIDERS
        # Names with more parts are for one region, or for reserved capacity.
        is_usual = model.count("/") <= (2 if model.startswith("openrouter/") else 1)
        if is_wanted and is_usual and (price := price_of(entry)):
            lines.append(f"{model}\t{json.dumps(price, separators=(',', ':'))}")
    TABLE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
