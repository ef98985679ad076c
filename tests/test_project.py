"""The views of the settings, and what `pyproject.toml` tells Flower."""

import io
import re
import shutil
import tomllib
import zipfile

import pytest
from flwr.cli.build import build_fab_from_disk
from flwr.common.config import parse_config_args
from hypothesis import given
from hypothesis import strategies as st

from fedapp import __version__
from fedapp.settings import Settings
from tests.helpers import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_flowers_run_config_declares_every_setting_and_no_default():
    declared = PROJECT["tool"]["flwr"]["app"]["config"]
    assert declared.keys() == Settings.annotations().keys()
    assert Settings.parse(declared) == Settings()
    assert PROJECT["project"]["version"] == __version__


@pytest.mark.parametrize("name", ["fedavg", "sequential"])
def test_flower_reads_the_configs(name):
    assert (
        Settings.parse(parse_config_args([str(ROOT / "configs" / f"{name}.toml")])).strategy == name
    )


@given(
    st.lists(st.text('ab ,"=ü', min_size=1).filter(lambda text: text == text.strip()), max_size=4)
)
def test_settings_survive_toml(names):
    settings = Settings(drop=tuple(names), hidden=(3, 4), baselines=False, learning_rate=1e-5)
    assert Settings.parse(tomllib.loads(settings.toml())) == settings


def test_flowers_private_names_are_in_one_module():
    private = re.compile(
        r"flwr\.(supercore|supernode|superlink|compat|proto|cli\b|common\.\w)|\W_message_id"
    )
    users = [path.name for path in ROOT.glob("fedapp/**/*.py") if private.search(path.read_text())]
    assert users == ["internals.py"]


def test_a_superlink_has_nothing_to_reinstall():
    project = PROJECT["project"]
    needed = [project["dependencies"], *project["optional-dependencies"].values()]
    names = {re.match(r"[\w-]+", line)[0] for lines in needed for line in lines} - {"fedapp"}
    assert names == set(PROJECT["tool"]["uv"]["exclude-dependencies"])


def test_the_bundle_has_all_code_and_nothing_else(tmp_path):
    for name in ("fedapp", "strategies"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    code = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*")}
    for name in ("patients.json", "fedapp/patients.json", "notes.md", "private.py"):
        (tmp_path / name).write_text("{}")
    packed = zipfile.ZipFile(io.BytesIO(build_fab_from_disk(tmp_path))).namelist()
    assert set(packed) - {".info/CONTENT"} == code


def test_the_product_uses_no_private_name_of_torch_or_argparse_and_no_mock():
    private = re.compile(r"torch\._|_option_string_actions|_negative_number|unittest")
    assert not [path for path in ROOT.glob("fedapp/**/*.py") if private.search(path.read_text())]
