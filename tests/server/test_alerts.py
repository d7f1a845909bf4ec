"""Each of the shipped alerts, with its wait, by Prometheus's own tool. test_monitoring.py has them scrape a server."""

import json
import re
import subprocess

from support.prometheus import RECIPES, needs_prometheus

FLAT, RISING, REQUESTS = "0+0x60", "0+10x60", {"http_requests_total": "0+100x60"}
FIRST_TOKENS = 'vllm:time_to_first_token_seconds_bucket{le="%s"}'
# For each: the series that all cases have, and one more with its values in trouble and in health. They last an hour.
CASES = {
    "AscuaDown": ({}, 'up{job="ascua"}', FLAT, "1+0x58 0 0"),
    "AscuaNoReplica": ({}, "ascua:router_ready", FLAT, "1+0x59 0"),
    "AscuaNotReady": ({}, "ascua:ready", FLAT, "1+0x40 0+0x19"),
    "AscuaStalled": ({"vllm:num_requests_running": "2+0x60"}, "ascua:step_seconds_count", FLAT, RISING),
    "AscuaServerErrors": (REQUESTS, 'ascua:http_errors_total{status="503"}', "0+3x60", "0+1x60"),
    "AscuaOverloaded": (REQUESTS, 'ascua:http_errors_total{status="429"}', "0+6x60", "0+4x60"),
    "AscuaSlowFirstTokens": (
        {FIRST_TOKENS % "15.0": RISING, FIRST_TOKENS % "+Inf": RISING},
        FIRST_TOKENS % "6.0",
        "0+5x60",
        RISING,
    ),
    "AscuaPreempting": ({"vllm:request_success_total": "0+50x60"}, "vllm:num_preemptions_total", RISING, "0+1x60"),
    "AscuaRanksUneven": (
        {'ascua:rank_kv_cache_usage_perc{rank="0"}': "0.9+0x60"},
        'ascua:rank_kv_cache_usage_perc{rank="1"}',
        "0.1+0x60",
        "0.5+0x60",
    ),
    "AscuaPageCheckFailed": ({}, "ascua:page_tag_mismatches_total", "0+0x58 1 1", "0 1+0x59"),
    "AscuaCompiling": ({}, "ascua:compilations_total", "0+0x58 1 1", FLAT),
    "AscuaTierFaults": (
        {'ascua:tier_faults_total{reason="dropped"}': RISING},
        'ascua:tier_faults_total{reason="failed"}',
        RISING,
        "0+0x50 1+0x9",
    ),
    "AscuaPrefillFallbacks": ({}, "ascua:prefill_fallbacks_total", RISING, "0+0x58 1 1"),
    "AscuaQueueDown": ({}, "ascua:queue_up", "1 0+0x59", FLAT),  # a server without a queue never has it up
}


@needs_prometheus
def test_each_alert_fires_in_trouble_and_only_then(tmp_path):
    rules, tests = RECIPES / "alerts.yaml", []
    assert re.findall(r"alert: (\w+)", rules.read_text()) == list(CASES)
    for name, (common, series, *cases) in CASES.items():
        for values, fired in zip(cases, [[{"labels": f'{{alertname="{name}"}}', "value": 1}], []], strict=True):
            given = [{"series": key, "values": each} for key, each in (common | {series: values}).items()]
            firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
            check = {"expr": firing, "eval_time": "60m", "exp_samples": fired}
            tests.append({"name": name, "interval": "1m", "input_series": given, "promql_expr_test": [check]})
    (path := tmp_path / "tests.yaml").write_text(json.dumps({"rule_files": [str(rules)], "tests": tests}))
    done = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
