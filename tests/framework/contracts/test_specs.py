"""A plugin's members are read into its spec, and its options are not mistaken for them."""

from dataclasses import make_dataclass

import pytest

from inferlab.contracts.metrics import MetricPlugin
from inferlab.contracts.specs import ClientSpec, DatasetSpec, EngineSpec, spec_of


@pytest.mark.parametrize(
    ("form", "method", "name", "default"),
    [
        (ClientSpec, "connect", "combine", None),
        (DatasetSpec, "requests", "synthetic", False),
        (EngineSpec, "start", "version_packages", ()),
        (MetricPlugin, "measure", "check_run", None),
    ],
)
def test_an_option_that_is_called_like_a_member_is_only_an_option(form, method, name, default):
    with_option = make_dataclass("Plugin", [(name, str, "set")], namespace={method: print})
    with_member = make_dataclass("Plugin", [], namespace={method: print, name: "set"})
    assert getattr(spec_of(with_option(), form), name) == default
    assert getattr(spec_of(with_member(), form), name) == "set"


def test_a_clients_headers_may_be_an_option():
    client = make_dataclass("Client", ["headers"], namespace={"connect": print})({"X-Team": "a"})
    assert spec_of(client, ClientSpec).headers == {"X-Team": "a"}
