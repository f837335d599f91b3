"""What earlier releases stored must still open whole."""

from cipr.core import Pair
from cipr.pipeline import Dataset
from cipr.support.model_info import ModelInfo
from cipr.transforms import Canonicalize
from helpers import ROOT, all_rows

STORED = ROOT / "tests/stored"


def test_dataset_version_1():
    dataset = Dataset(STORED / "dataset-v1")
    rows = all_rows(dataset)
    assert [row["id"] for row in rows] == ["demo:1:0", "demo:2:0"]
    assert dataset.config("twins").canonicalize == Canonicalize()
    for row in rows:
        pair = Pair.from_row(row)
        assert pair.to_row().items() <= row.items()
        assert [pair.perturbed.targets()[c.target].origin.name for c in pair.perturbed.calls()] == [
            "get_forecast"
        ]


def test_model_info_version_1():
    info = ModelInfo.read(STORED / "model-v1")
    assert (info.notation_setting, info.thinking, info.canonicalize) == ("hermes", False, Canonicalize())
