import pytest

from tests.support import ROOT, run_python


@pytest.mark.parametrize("name", ["emu", "rknpu", "emu:rk3588"])
@pytest.mark.slow
def test_device_option_needs_no_path_even_where_a_folder_has_the_name(name):
    # --markers reads every option, then stops before collecting.
    done = run_python("-m", "pytest", "--device", name, "--markers", cwd=ROOT)
    assert "@pytest.mark.rig" in done.stdout
