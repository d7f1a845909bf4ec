"""A real Prometheus on loopback, with the rules that Ascua ships."""

import contextlib
import json
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from ascua.tests.support.live import Client, wait_for
from ascua.tests.support.network import free_port, started

RECIPES = Path(__file__).parents[2] / "docs/recipes"
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")


class Prometheus(Client):
    def query(self, expression):
        answer = self.post("/api/v1/query", data={"query": expression}).json()
        assert answer["status"] == "success", (expression, answer)
        return [(each["metric"], float(each["value"][1])) for each in answer["data"]["result"]]

    def firing(self):
        return {labels["alertname"] for labels, _ in self.query('ALERTS{alertstate="firing"}')}

    def has_scraped(self, count):
        with contextlib.suppress(httpx.TransportError, ValueError):
            return len(self.query("up == 1")) == count


@contextlib.contextmanager
def scraping(folder, jobs):
    """`jobs` are lists of addresses, by name. Alerts fire without their wait."""
    (folder / "alerts.yaml").write_text(re.sub(r" +for: .*\n", "", (RECIPES / "alerts.yaml").read_text()))
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["alerts.yaml"],
        "scrape_configs": [{"job_name": job, "static_configs": [{"targets": own}]} for job, own in jobs.items()],
    }
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    flags = "--config.file=prometheus.yaml", "--storage.tsdb.path=series", f"--web.listen-address={address}"
    with started(["prometheus", *flags], cwd=folder, stderr=subprocess.DEVNULL), Prometheus(f"http://{address}") as own:
        wait_for(lambda: own.has_scraped(sum(map(len, jobs.values()))))
        yield own
