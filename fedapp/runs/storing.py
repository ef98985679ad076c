"""A run to its folder, whole or not at all, and a model back from it."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from fedapp import files, records
from fedapp.arrays import Array, to_json
from fedapp.errors import FedappError
from fedapp.learning.blend import Blend
from fedapp.learning.coefficients import coefficient_columns
from fedapp.learning.members import Member
from fedapp.learning.network import named_views
from fedapp.runs.folder import (
    COEFFICIENTS,
    CONFIG,
    FORMAT,
    METRICS,
    MODEL,
    REMEDY,
    REPORT,
    SCHEMA,
    check_free,
    check_free_to_evaluate,
)
from fedapp.runs.run import Run
from fedapp.settings import Network, Settings, read_toml
from fedapp.tables.export import csv_bytes
from fedapp.tables.schema import Schema

# They say where one run went and how it got there, so a repeat must not inherit them.
NOT_REPEATED = ("out", "overwrite", "resume")
END = "# End of the settings.\n"  # users may edit them, so a cut is told by this and no checksum


@dataclass(frozen=True)
class StoredModel:
    blend: Blend
    weights: Array
    settings: Settings
    offsets: dict[str, list[float]] = field(default_factory=dict)  # by site, for each output


def save(run: Run, folder: Path, results: dict[str, Any], report: str) -> None:
    """`results` are those of `metrics`."""
    contents = {METRICS: to_json(records.sealed(results)), REPORT: report.encode()}
    if run.is_evaluation:
        check_free_to_evaluate(folder, run.settings.overwrite)
    else:
        model = StoredModel(run.blend, run.weights, run.settings, run.offsets)
        contents = model_files(model) | contents
        check_free(folder, run.settings.overwrite or not (folder / MODEL).exists())
    if run.coefficients:
        contents[COEFFICIENTS] = bytes(
            csv_bytes(coefficient_columns(run.blend.task, run.coefficients))
        )
    files.write_folder(folder, contents)
    if not run.coefficients:  # of a run that this one replaces
        (folder / COEFFICIENTS).unlink(missing_ok=True)


def model_files(model: StoredModel) -> dict[str, bytes]:
    blend, flat = model.blend.used(model.weights)
    weights = safetensors.numpy.save(
        named_views(flat, blend.shapes), {"fedapp-format": str(FORMAT)}
    )
    shape: dict[str, object] = {"members": msgspec.to_builtins(blend.members)}
    if not blend.members:
        shape = {"network": blend.learners[0].architecture.network.flat()}
    description = msgspec.json.decode(to_json(blend.task.schema)) | {
        "format": FORMAT,
        **shape,
        "offsets": model.offsets,
        "weights-sha256": hashlib.sha256(weights).hexdigest(),
    }
    return {
        MODEL: weights,
        SCHEMA: to_json(records.sealed(description)),
        CONFIG: (model.settings.toml(without=NOT_REPEATED) + END).encode(),
    }


def load(folder: Path) -> StoredModel:
    if not (folder / MODEL).is_file():
        raise FedappError(f"{folder} is not a run folder: it has no {MODEL}.")
    try:
        return _load(folder)
    except FedappError:
        raise
    except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise records.DamagedError(f"The run in {folder} is damaged ({error}). {REMEDY}") from None


def _load(folder: Path) -> StoredModel:
    with safetensors.safe_open(folder / MODEL, "numpy") as stored:
        version = int(stored.metadata()["fedapp-format"])
    if version > FORMAT:
        raise FedappError(f"A newer fedapp wrote {folder}. Upgrade to read it.")
    settings = Settings.parse(read_toml(folder / CONFIG))
    weights = (folder / MODEL).read_bytes()
    if version == 1:
        description = msgspec.json.decode((folder / SCHEMA).read_bytes())
        network = settings.part(Network)
    else:
        description = records.read(folder / SCHEMA, FORMAT, REMEDY)
        network = Network.parse(description.get("network", {}))
        if description["weights-sha256"] != hashlib.sha256(weights).hexdigest():
            raise ValueError(f"{MODEL} fails its checksum")
        if END not in (folder / CONFIG).read_text(encoding="utf-8"):
            raise ValueError(f"{CONFIG} lacks its last line")
    schema = msgspec.convert(description, Schema)
    tensors = safetensors.numpy.load(weights)
    blend = Blend.of(schema, network, msgspec.convert(description.get("members", []), list[Member]))
    parts = (tensors[name].reshape(shape) for name, shape in blend.shapes.items())
    flat = np.concatenate([part.ravel() for part in parts])
    if not np.isfinite(flat).all():
        raise ValueError("its weights hold NaN or infinity")
    return StoredModel(blend, flat.astype(np.float32), settings, description.get("offsets", {}))
