from collections import UserDict

import pytest

from lightning_trt.artifact.build_options import BuildOptions


def test_apply_overrides_changes_only_the_named_options():
    options = BuildOptions(optimization_level=5).apply_overrides(UserDict(workspace="2GiB"))
    assert options == BuildOptions(workspace=2 << 30, optimization_level=5)
    assert options.apply_overrides(None) == options
    assert options.apply_overrides({"workspace": "auto"}).workspace is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"workspace": 4096}, "`workspace` is 4096. Give a size of 1 MiB or more"),
        ({"workspace": "much"}, "`workspace` is 'much'"),
        ({"optimization_level": 6}, "from 0 to 5"),
        ({"optimization_level": True}, "from 0 to 5"),
        ({"version_compatible": "no"}, "True or False"),
        ({"autotune": 1}, "`autotune` is 1. Give True or False"),
        ({"hardware_compatibility": True}, "Choose one of .*ampere_plus"),
        ({"level": 3}, "no option 'level'.*optimization_level"),
        (["workspace"], "`build` is a list"),
    ],
)
def test_apply_overrides_rejects_invalid_option(overrides, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BuildOptions().apply_overrides(overrides)
