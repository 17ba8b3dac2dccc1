import json
from importlib.util import find_spec

import pytest

from npumat._cli import main
from npumat._cli.sweep import break_even
from tests.support import require


def test_json_has_each_phase_and_says_emulated(capsys):
    options = "--device emu:rk3588 --sizes 32,64 --types int8,int4,float32 --json"
    assert main(["bench", *options.split()]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["emulated"], report["unsupported"]) == (True, ["float32"])
    rows = [row for series in report["series"] for row in series["rows"]]
    assert [(row["m"], row["k"]) for row in rows] == [(1, 32), (1, 64), (32, 32), (64, 64)] * 2
    assert all(row[f"{phase}_seconds"] is not None for row in rows for phase in ("pack", "run"))
    runs = [run for run in report["cost_model"]["runs"] if run["type"] == "int8"]
    for name, count in ("k", 5), ("m", 4), ("ac_layout", 2):
        assert len({run[name] for run in runs}) == count
    assert all(run["seconds"] > 0 and run["modelled_seconds"] > 30e-6 for run in runs)


def test_text_and_plot_are_labelled(capsys, tmp_path):
    require(find_spec("matplotlib"), "matplotlib is not installed")
    plot = tmp_path / "plot.svg"
    assert (
        main(
            [
                *["bench", "--device", "emu", "--sizes", "16,32", "--types", "float16", "--plot"],
                str(plot),
            ]
        )
        == 0
    )
    assert "EMULATED" in capsys.readouterr().out
    assert "EMULATED" in plot.read_text()


@pytest.mark.parametrize(
    ("speedups", "size"), [([0.5, 2, 3], 2), ([2, 0.5, 3], 3), ([2, 2, 0.9], None), ([2, 2, 2], 1)]
)
def test_break_even_is_where_the_device_stays_ahead(speedups, size):
    assert break_even([{"k": k, "speedup": s} for k, s in enumerate(speedups, 1)]) == size


@pytest.mark.parametrize("option", ["--sizes=0", "--sizes=big", "--types=int3"])
def test_bad_options(option, capsys):
    with pytest.raises(SystemExit):
        main(["bench", option])
    assert option.partition("=")[0] in capsys.readouterr().err
