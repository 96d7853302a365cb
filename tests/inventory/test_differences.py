import pytest

from seatrial.inventory.clusters import Cluster, report_of
from seatrial.inventory.crds import shape_of
from seatrial.inventory.formats import render
from seatrial.inventory.operators import Operator
from seatrial.model.cluster_options import ClusterOptions
from seatrial.model.crd import Crd
from seatrial.model.document import Location, Origin
from tests.support.crds import INTEGER, STRING, obj, simple_crd

SIZE = obj(size=INTEGER)


def cluster(name, version="1.9.0", spec=SIZE, kinds=("Widget",), operator="widgets", chart="", is_listed=True):
    crds = tuple(shape_of(Crd(simple_crd(spec, kind=kind), Origin(Location(cluster=name)))) for kind in kinds)
    row = Operator(operator, version, chart, "Helm", "", crds)
    return Cluster(name, "v1.34.3", is_listed, [row], {crd.name: 1 for crd in crds})


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ({"version": "v1.9.0", "operator": "example.com"}, []),
        ({"version": ""}, []),
        ({"spec": obj(size=INTEGER | {"description": "How big."})}, []),
        ({"kinds": ("Gadget",), "version": "2.0.0"}, []),
        ({"kinds": ("Widget", "Gadget"), "is_listed": False}, []),
        ({"version": "1.10.0", "operator": "example.com"}, ["info versions"]),
        ({"chart": "widgets-2.0.0"}, ["info versions"]),
        ({"version": "1.10.0", "spec": obj(size=STRING)}, ["info schemas", "info versions"]),
        ({"spec": obj(size=INTEGER, description=STRING)}, ["warning schemas"]),
        ({"kinds": ("Widget", "Gadget")}, ["warning schemas"]),
    ],
)
def test_what_counts_as_a_difference(other, expected):
    report = report_of([cluster("a", chart="widgets-1.0.0"), cluster("b", **other)], ClusterOptions())
    assert [f"{one.severity} {one.rule.split('-')[1]}" for one in report.findings] == expected


def test_a_difference_names_the_clusters_and_compares_the_oldest_with_the_newest():
    clusters = [cluster("new", "1.10.0"), cluster("old 1"), cluster("old 2")]
    report = report_of(clusters, ClusterOptions())
    assert report.findings[0].clusters == ("old 1", "old 2", "new")
    text = "".join(render("text", report, clusters, False))
    assert "It runs 1.9.0 in old 1, old 2; 1.10.0 in new." in text
    assert "    seatrial diff 'cluster:old 1' cluster:new --group=example.com\n" in text
