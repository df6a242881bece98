"""Ray's exporter, and the dashboard that reads it."""

import json
import re

import httpx
import promql_parser
import ray
from prometheus_client.parser import text_string_to_metric_families
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

from tests.support.server import ROOT

QUERIES = [panel["targets"][0]["expr"] for panel in json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]]


def scrape():
    (node,) = ray.nodes()
    url = f"http://127.0.0.1:{node['MetricsExportPort']}/metrics"
    text = (
        httpx.get(url, headers=get_auth_headers_if_auth_enabled({}), trust_env=False, timeout=30)
        .raise_for_status()
        .text
    )
    ours = "\n".join(line for line in text.splitlines() if line.startswith(("ray_raygate_", "ray_vllm_")))
    return [sample for family in text_string_to_metric_families(ours) for sample in family.samples]


def selects(query, samples):
    """Whether each of its selectors finds a series that has the labels which it groups by."""
    query = re.sub(r"\$(model|key)", ".*", query).replace("$__rate_interval", "1m")
    nodes = []
    promql_parser.walk(promql_parser.parse(query), pre_visit=nodes.append)
    grouped = {
        label for node in nodes if isinstance(node, promql_parser.AggregateExpr) for label in node.modifier.labels
    }
    selectors = [getattr(node, "vector_selector", node) for node in nodes]

    def matches(selector, sample):
        wanted = [(each.value, sample.labels.get(each.name)) for each in selector.matchers.matchers]
        has_values = all(value and re.fullmatch(pattern, value) for pattern, value in wanted)
        return sample.name == selector.name and has_values and grouped <= sample.labels.keys()

    found = [
        any(matches(each, sample) for sample in samples)
        for each in selectors
        if isinstance(each, promql_parser.VectorSelector)
    ]
    return bool(found) and all(found)
