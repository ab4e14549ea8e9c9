"""A server's metrics, as Prometheus's own parser reads them."""

import functools

import httpx
from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, url, client=None):
        get = client.get if client else functools.partial(httpx.get, trust_env=False, verify=False)
        response = get(f"{url}/metrics", timeout=60)
        self.text = response.raise_for_status().text
        self.families = list(text_string_to_metric_families(self.text))

    def samples(self, name, **labels):
        every = (sample for family in self.families for sample in family.samples)
        named = (sample for sample in every if sample.name == f"opyard_{name}")
        return [sample for sample in named if labels.items() <= sample.labels.items()]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels."""
        return sum(sample.value for sample in self.samples(name, **labels))


def growth(url):
    """Gives a way to ask how much a metric has grown since now."""
    before = Scrape(url)
    return lambda name, **labels: Scrape(url)(name, **labels) - before(name, **labels)
