"""docs/workflow.schema.json against the reader."""

import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from fedflock_common.errors import InputError
from fedflock_server.workflow.json_schema import workflow_schema
from fedflock_server.workflow.reading import check_workflow
from fedflock_server.workflow.yaml_file import parse_yaml

ROOT = Path(__file__).parents[3]
SCHEMA = json.loads((ROOT / "docs/workflow.schema.json").read_text())
FILES = [ROOT / "fedflock/demo.yaml", *ROOT.glob("examples/*.yaml")]
FILES += ROOT.glob("benchmarks/studies/workflows/*.yaml")


def complaints(keys):
    return [error.message for error in Draft202012Validator(SCHEMA).iter_errors(keys)]


def test_the_committed_schema_is_the_readers():
    assert workflow_schema() == SCHEMA, "run: fedflock schema > docs/workflow.schema.json"
    Draft202012Validator.check_schema(SCHEMA)


def test_it_takes_every_workflow_that_we_ship_or_show():
    texts = [path.read_text() for path in FILES]
    for page in ROOT.glob("docs/*.md"):
        blocks = re.findall("```yaml\n(.*?)```", page.read_text(), re.DOTALL)
        texts += [each for each in blocks if re.search("^tasks:.*dataset:", each, re.M | re.S)]
    assert len(texts) > len(FILES) > 2
    for text in texts:
        keys = json.loads(json.dumps(parse_yaml(text, "workflow").data))
        assert complaints(keys) == [], text


@pytest.mark.parametrize(
    ("fleet", "task", "good"),
    [
        ("null", "{training: null, target_accuracy: 82%, after: null, freeze: 0}", True),
        ("{samples_per_second: 5, links: 2Mbit}", "{training: [{epochs: 2}]}", True),
        ("{links: {rate: shannon, delay: 0, outages: {at: 1s, duration: 2s}}}", "{}", True),
        ("{links: {preset: lte, changes: [{at: 1s, rate: 1Mbit}]}}", "{}", True),
        ("{links: {uplink: {power_w: 0.1}}}", "{selector: {name: fedcsga, decay: 1}}", True),
        ("{}", "{dataset: {path: a, image_size: 8, ignore: id}}", True),
        ("{device: 3}", "{}", False),
        ("{devices: 0}", "{}", False),
        ("{partition: dirichlet}", "{}", False),
        ("{links: {uplnk: 1Mbit}}", "{}", False),
        ("{}", "{target_accuracy: 82}", False),
        ("{}", "{selector: fedmax}", False),
        ("{}", "{selector: {name: random, decay: 1}}", False),
        ("{}", "{training: {epoch: 1}}", False),
    ],
)
def test_it_judges_as_the_reader_does(fleet, task, good):
    task = {"dataset": "iris", "model": "mlp", **parse_yaml(task, "task").data}
    keys = {"fleet": parse_yaml(fleet, "fleet").data, "tasks": {"t": task}}
    assert (complaints(keys) == []) == good
    if good:
        check_workflow(keys, {})
    else:
        with pytest.raises(InputError):
            check_workflow(keys, {})
