"""topology.conf's blocks, topology.yaml, and a node's own Topology=."""

import pytest

from batchyard.conf.files.problems import ConfError
from batchyard.conf.files.topology_yaml import format_topology_yaml
from batchyard.conf.values.topology import find_topology, with_nodes_moved

NODES = "NodeName=n[1-8]\n"
YAML = """
- topology: fabric
  tree:
    switches:
      - {switch: top, children: "s[1-2]"}
      - {switch: s1, nodes: "n[1-4]"}
      - {switch: s2, nodes: "n[5-8]"}
- topology: racks
  cluster_default: true
  block:
    block_sizes: [2, 8]
    blocks:
      - block: 010
        nodes: n[1-2]
      - block: no
        nodes:
- topology: plain
  flat: true
  ring: {}
"""


@pytest.fixture
def with_yaml(site, tmp_path):
    def write_and_load(text, conf=""):
        (tmp_path / "topology.yaml").write_text(text)
        return site(NODES + conf)

    return write_and_load


def test_the_block_sizes_double_from_the_first_block_until_they_cover_all(site):
    blocks = "BlockName=a Nodes=n[1-3]\nBlockName=b Nodes=n[4-6]\nBlockName=c Nodes=n[7-8]"
    config = site(NODES + "TopologyPlugin=topology/block\nPartitionName=p Nodes=block{c}", topology=blocks).config
    assert config.topologies[0].block_sizes == (3, 6, 12)
    assert config.partitions[1].nodes == ("n7", "n8")


def test_yaml_has_named_topologies_and_is_written_as_it_is_read(with_yaml):
    topologies = with_yaml(YAML, "PartitionName=p Nodes=n1 Topology=plain").config.topologies
    assert [(each.name, each.kind) for each in topologies] == [
        ("fabric", "tree"),
        ("racks", "block"),
        ("plain", "flat"),
    ]
    assert [block.name for block in find_topology(topologies).units] == ["010", "no"]
    assert len(topologies[0].units[0].nodes) == 8
    assert with_yaml(format_topology_yaml(topologies)).config.topologies == topologies


def test_a_node_is_only_in_the_units_that_it_names(with_yaml):
    fabric, racks, _ = with_nodes_moved(with_yaml(YAML).config.topologies, {"n1": "fabric:top:s3", "n2": ""})
    assert {unit.name: "".join(unit.nodes) for unit in fabric.units} == {
        "top": "n1n3n4n5n6n7n8",
        "s1": "n3n4",
        "s2": "n5n6n7n8",
        "s3": "n1",
    }
    assert not racks.units[0].nodes


def test_a_torus_is_a_loss_by_name(with_yaml):
    findings = with_yaml("- topology: t\n  torus3d: {toruses: [{name: pod}]}").findings
    assert [each.name for each in findings if each.support.is_loss] == ["topology.yaml=torus3d"]


@pytest.mark.parametrize(
    ("text", "conf", "message"),
    [
        ("- topology: a\n\tflat: true", "", "topology.yaml:2: this is not YAML"),
        ("- topology: a\n  blocks: []", "", "unknown field `blocks`"),
        ("- topology: a", "", "needs exactly one of"),
        ("- " * 1000, "", "nested too deeply"),
        (YAML + "- {topology: plain, flat: true}", "", "plain is already defined"),
        (YAML.replace("[2, 8]", "[2, 6]"), "", "block size 6 is not"),
        (YAML.replace("nodes:\n", "nodes: n2\n"), "", "n2 is in no and an earlier block"),
        (YAML, "PartitionName=p Topology=other", "there is no topology other"),
        (YAML, "NodeName=x Topology=racks:b9", "no block b9"),
        (YAML, "NodeName=x Topology=fabric:top", "top is not a leaf switch"),
        (YAML, "NodeName=x Topology=fabric:new:s1", "s1 is not beneath new"),
    ],
    ids=lambda text: text[-20:],
)
def test_a_mistake_is_named(with_yaml, text, conf, message):
    with pytest.raises(ConfError, match=message):
        with_yaml(text, conf)
