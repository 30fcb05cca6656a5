import click
import pytest
from rich.console import Console

from benchmarks import exporters, measurements, race
from benchmarks.workspace import Workspace


class Scripted(Workspace):
    """ONNX cannot export `odd`, OpenVINO can run nothing, and we cannot export `broken`."""

    def call(self, function, *arguments):
        match function, arguments:
            case exporters.export, ("odd", _, "onnx", _) | ("broken", _, "rushlight", _):
                raise click.ClickException("no such operator")
            case exporters.export, (*_, path):
                self.folder.joinpath(path).touch()
            case measurements.latency, ("openvino", *_):
                raise click.ClickException("no such layer")
            case measurements.latency, (engine, *_):
                return {"seconds": 1.0 if engine == "rushlight" else 3.0, "error": 0.0}
            case measurements.hardware_limits, (paths, _):
                return dict.fromkeys(paths, 0.5)


def test_a_peer_that_fails_is_reported_and_the_race_goes_on(tmp_path, capsys):
    workspace = Scripted(tmp_path, tmp_path)
    models, engines = ["odd", "plain"], ["rushlight", "onnxruntime", "openvino"]
    workspace.prepare(models, engines, export_ours=False)
    heats = race.run(workspace, models, engines, 1, 0)
    assert race.mean_ratios(heats) == pytest.approx({"onnxruntime": 3.0, "limit": 0.5})
    Console(width=200).print(race.table(heats))
    printed = capsys.readouterr()
    assert (printed.out.count("cannot export"), printed.out.count("cannot run")) == (2, 1)
    assert "no such operator" in printed.err
    with pytest.raises(click.ClickException):
        workspace.prepare(["broken"], engines, export_ours=False)
