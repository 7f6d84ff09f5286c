"""Parse the JSON and HTML that bnfold writes."""

import json
from html.parser import HTMLParser

import pytest

UNSAFE_NAME = "<script>alert(1)</script>\x1b[31m\x00\n]]>&\"'[bold]"


def parse_strict_json(text):
    """Parse `text`, and fail the test on NaN or Infinity, which are not valid JSON."""
    return json.loads(text, parse_constant=pytest.fail)


class HtmlPage(HTMLParser):
    """Collects the tags and text nodes of `html`, and asserts that it has no script and no external resource."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        assert tag != "script"
        assert not {"src", "href"} & set(dict(attributes))
        self.tags.append(tag)

    def handle_data(self, text):
        self.texts.append(text)
