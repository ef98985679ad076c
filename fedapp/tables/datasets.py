"""Public tables by name, each with the settings of its task."""

import os
import tarfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import platformdirs

from fedapp.arrays import Array
from fedapp.errors import FedappError
from fedapp.settings import Settings

UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases/"
SHOKRI = "https://github.com/privacytrustlab/datasets/raw/master/"
HEART = {
    "cleveland": "cleveland",
    "hungarian": "budapest",
    "switzerland": "zurich",
    "va": "long-beach",
}
ORIGINS = {
    "adult": UCI + "adult/",
    "breast-cancer": UCI + "breast-cancer-wisconsin/",
    "heart": UCI + "heart-disease/",
    "location": SHOKRI,
    "purchase": SHOKRI,
}
SHA256 = {
    "adult.data": "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
    "adult.test": "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
    "breast-cancer-wisconsin.data": (
        "402c585309c399237740f635ef9919dc512cca12cbeb20de5e563a4593f22b64"
    ),
    "processed.cleveland.data": "a74b7efa387bc9d108d7d0115d831fe9b414b29ae7124f331b622b4efa0427c8",
    "processed.hungarian.data": "d1ad108f785768cd3d7e82dc522e6f5a61eea93cccfb3a46ee8076f73fc3d796",
    "processed.switzerland.data": (
        "834a405ccf5b66ab4056bb77794adc8df0b7125186454c0a1d002d33c6c3b314"
    ),
    "processed.va.data": "e7c93d8d0d2acdadfa4c5e8de768e2191e7f618b952e29623f1f0d5949ff6b8f",
    "dataset_location.tgz": "927203f85a868f8ee17a0ded1dc61699efe602167beabe34fbf45b4b1de94b33",
}
PURCHASE_ROWS, PURCHASE_COLUMNS = 32_000, 600


class AbsentDataError(FedappError):
    pass


@dataclass(frozen=True)
class Dataset:
    load: Callable[[], pd.DataFrame]
    label: str
    classes: Iterable[object]
    task: Mapping[str, Any] = field(default_factory=dict)


def data_folder() -> Path:
    return Path(os.environ.get("FEDAPP_DATA") or platformdirs.user_cache_dir("fedapp")).absolute()


def fetch(folder: str, name: str) -> Path:
    """The file's place in the data folder, downloading it if it is not there."""
    import pooch

    pooch.get_logger().setLevel("WARNING")
    url = ORIGINS[folder] + name
    target = data_folder() / folder
    if name not in SHA256 and (target / name).exists():
        return target / name
    try:
        return Path(pooch.retrieve(url, SHA256.get(name), name, target))
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if isinstance(error, ValueError) else "the download failed"
        raise AbsentDataError(
            f"{name} is not at hand: {cause}. Save {url} in {target}, or point FEDAPP_DATA at a "
            "folder that has it."
        ) from None


def _adult() -> pd.DataFrame:
    names = (
        "age workclass fnlwgt education education-num marital-status occupation relationship race "
        "sex capital-gain capital-loss hours-per-week native-country income"
    )
    table = pd.concat(
        pd.read_csv(fetch("adult", name), names=names.split(), skipinitialspace=True, comment="|")
        for name in ("adult.data", "adult.test")
    )
    return table.assign(income=table["income"].str.rstrip("."))


def _breast_cancer() -> pd.DataFrame:
    names = (
        "id clump-thickness cell-size cell-shape adhesion epithelial-size bare-nuclei chromatin "
        "nucleoli mitoses diagnosis"
    )
    path = fetch("breast-cancer", "breast-cancer-wisconsin.data")
    table = pd.read_csv(path, names=names.split(), na_values="?").dropna().drop(columns="id")
    return table.assign(diagnosis=table["diagnosis"].map({2: "benign", 4: "malignant"}))


def _heart() -> pd.DataFrame:
    names = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal disease"
    paths = {hospital: fetch("heart", f"processed.{file}.data") for file, hospital in HEART.items()}
    table = pd.concat(
        pd.read_csv(path, names=names.split(), na_values="?").assign(hospital=hospital)
        for hospital, path in paths.items()
    )
    return table.assign(
        disease=np.where(table["disease"] > 0, "yes", "no"),
        chol=table["chol"].replace(0, np.nan),  # 0 stands for "not measured"
    )


def _shokri(folder: str, member: str, rows: int | None = None) -> Array:
    """A class, then binary features, in each row."""
    path = fetch(folder, f"dataset_{folder}.tgz")
    try:
        with tarfile.open(path) as archive:
            file = archive.extractfile(member)
            return pd.read_csv(file, header=None, nrows=rows, dtype=np.int8).to_numpy()  # type: ignore[arg-type]
    except (tarfile.TarError, KeyError, ValueError, EOFError):
        raise FedappError(f"{path} does not hold the table {member!r}. Delete it.") from None


def _binary_table(features: Array, classes: Array) -> pd.DataFrame:
    names = [f"x{index:03}" for index in range(features.shape[1])]
    return pd.concat(
        [pd.DataFrame(features, columns=names), pd.Series(classes, name="class")], axis=1
    )


def _location() -> pd.DataFrame:
    rows = _shokri("location", "bangkok")
    return _binary_table(rows[:, 1:], rows[:, 0])


def _real_baskets() -> Array:
    return _shokri("purchase", "dataset_purchase", PURCHASE_ROWS)[:, 1:]


def _synthetic_baskets() -> Array:
    """Rows of Purchase's shape, from shoppers who each mix a few of 200 tastes."""
    rng = np.random.default_rng(0)
    tastes = rng.beta(0.25, 0.75, (200, PURCHASE_COLUMNS)).astype(np.float32)
    baskets = np.empty((PURCHASE_ROWS, PURCHASE_COLUMNS), np.int8)
    for part in np.array_split(baskets, 16):
        chances = tastes[rng.integers(len(tastes), size=(2, len(part)))]
        part[:] = rng.random(part.shape, np.float32) < 0.6 * chances[0] + 0.4 * chances[1]
    return baskets


def _purchase(baskets: Callable[[], Array], classes: int) -> pd.DataFrame:
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

    features = baskets()
    with threadpool_limits(1):  # k-means sums in the order in which its threads finish
        clustering = KMeans(
            classes, init="random", n_init=1, max_iter=10, random_state=0, copy_x=False
        )
        return _binary_table(features, clustering.fit_predict(features.astype(np.float32)) + 1)


def _shipped(name: str, label: str) -> pd.DataFrame:
    from sklearn import datasets

    bunch = getattr(datasets, f"load_{name}")()
    table = pd.DataFrame(bunch.data, columns=bunch.feature_names)
    return table.assign(**{label: bunch.target_names[bunch.target]})


def _task(test_rows: int, shards: int, hidden: int, **network: Any) -> dict[str, Any]:
    return {
        "test-size": test_rows,
        "shards-per-client": shards,
        "hidden": hidden,
        "activation": "tanh",
        **network,
    }


DATASETS = {
    "adult": Dataset(_adult, "income", ["<=50K", ">50K"], _task(3842, 4, 64, output="sigmoid")),
    "breast-cancer": Dataset(
        _breast_cancer,
        "diagnosis",
        ["benign", "malignant"],
        _task(283, 2, 9, activation="relu", output="tanh"),
    ),
    "location": Dataset(_location, "class", range(1, 31), _task(1010, 10, 128)),
    **{
        f"{name}-{classes}": Dataset(
            partial(_purchase, baskets, classes),
            "class",
            range(1, classes + 1),
            _task(2000, 4, 128, output="sigmoid")
            if classes == 2
            else _task(2000, 10, 128, dropout=0.5),
        )
        for name, baskets in (
            ("purchase", _real_baskets),
            ("purchase-synthetic", _synthetic_baskets),
        )
        for classes in (2, 10, 20, 50, 100)
    },
    "heart": Dataset(
        _heart,
        "disease",
        ["no", "yes"],
        {"site-column": "hospital", "categorical": "cp,restecg,slope,thal"},
    ),
    "wdbc": Dataset(
        partial(_shipped, "breast_cancer", "diagnosis"), "diagnosis", ["benign", "malignant"]
    ),
    "digits": Dataset(partial(_shipped, "digits", "digit"), "digit", range(10)),
}


def settings_for(values: Mapping[str, Any]) -> Settings:
    """Validate what a user gave, over the task's own settings if the data is a named dataset."""
    settings = Settings.parse(values)
    if len(settings.data) == 1 and (dataset := DATASETS.get(settings.data[0])):
        given = {name: value for name, value in values.items() if value not in ("", None)}
        task = {"label": dataset.label, **dataset.task}
        if settings.dp_epsilon and "label" not in given:  # noise would hide the rarer classes
            task["classes"] = dataset.classes
        settings = Settings.parse(task | given)
    return settings


def with_absolute_paths(settings: Settings) -> Settings:
    """Settings that mean the same from any working folder."""
    data = [name if name in DATASETS else str(Path(name).absolute()) for name in settings.data]
    return replace(settings, data=tuple(data))
