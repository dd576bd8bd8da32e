import json

import pytest

from cm6.data.gate import open_verified
from cm6.errors import UserError


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"readiness": "unreviewed"}, "is not ready.*cm6 audit"),
        ({"schedule_entries": 359}, "has 3,960 bytes, but schedule_entries means 3,949"),
        ({"schedule_sha256": "0" * 64}, "schedule.bin has changed"),
        ({"format": "cm6-curriculum-v9"}, "format is 'cm6-curriculum-v9'"),
        ({"dependencies": []}, r"\.npy is missing from the folder or from its manifest"),
        ({"dependencies": [{"path": "../x.npy", "sha256": ""}]}, "not a file of this folder"),
        ({"seed": "soon"}, "seed: Input should be a valid integer"),
    ],
)
def test_the_gate_names_what_is_wrong_with_a_manifest(own_data, fields, message):
    manifest = own_data / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | fields))
    with pytest.raises(UserError, match=message):
        open_verified(own_data)


@pytest.mark.parametrize(("name", "message"), [("manifest.json", "not a curriculum"), ("ties.npy", "is missing")])
def test_the_gate_names_a_missing_file(own_data, name, message):
    (own_data / name).unlink()
    with pytest.raises(UserError, match=message):
        open_verified(own_data)


def test_the_manifest_lists_every_other_file_by_a_relative_path(data):
    manifest = open_verified(data).manifest
    assert {*manifest.hashes(), "manifest.json"} == {path.name for path in data.iterdir()}
    assert str(data.parent) not in (data / "manifest.json").read_text()
