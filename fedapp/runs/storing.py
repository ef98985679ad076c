"""A run to its folder, whole or not at all, and a model back from it."""

import hashlib
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy

from fedapp import files, records
from fedapp.arrays import Array, to_json
from fedapp.errors import FedappError
from fedapp.learning.blend import Blend
from fedapp.learning.members import Member
from fedapp.learning.network import named_views
from fedapp.runs.folder import CONFIG, FORMAT, METRICS, MODEL, REMEDY, REPORT, SCHEMA, check_free
from fedapp.runs.metrics import metrics
from fedapp.runs.run import Run
from fedapp.settings import Network, Settings, read_toml
from fedapp.tables.schema import Schema

# They say where one run went and how it got there, so a repeat must not inherit them.
NOT_REPEATED = ("out", "overwrite", "resume")
END = "# End of the settings.\n"  # users may edit them, so a cut is told by this and no checksum


def save(run: Run, folder: Path, report: str) -> None:
    contents = model_files(run.blend, run.weights, run.settings)
    contents |= {METRICS: to_json(records.sealed(metrics(run))), REPORT: report.encode()}
    check_free(folder, run.settings.overwrite or not (folder / MODEL).exists())
    files.write_folder(folder, contents)


def model_files(blend: Blend, flat: Array, settings: Settings) -> dict[str, bytes]:
    blend, flat = blend.used(flat)
    weights = safetensors.numpy.save(
        named_views(flat, blend.shapes), {"fedapp-format": str(FORMAT)}
    )
    shape: dict[str, object] = {"members": msgspec.to_builtins(blend.members)}
    if not blend.members:
        shape = {"network": blend.learners[0].architecture.network.flat()}
    description = msgspec.json.decode(to_json(blend.task.schema)) | {
        "format": FORMAT,
        **shape,
        "weights-sha256": hashlib.sha256(weights).hexdigest(),
    }
    return {
        MODEL: weights,
        SCHEMA: to_json(records.sealed(description)),
        CONFIG: (settings.toml(without=NOT_REPEATED) + END).encode(),
    }


def load(folder: Path) -> tuple[Blend, Array, Settings]:
    if not (folder / MODEL).is_file():
        raise FedappError(f"{folder} is not a run folder: it has no {MODEL}.")
    try:
        return _load(folder)
    except FedappError:
        raise
    except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise records.DamagedError(f"The run in {folder} is damaged ({error}). {REMEDY}") from None


def _load(folder: Path) -> tuple[Blend, Array, Settings]:
    with safetensors.safe_open(folder / MODEL, "numpy") as stored:
        version = int(stored.metadata()["fedapp-format"])
    if version > FORMAT:
        raise FedappError(f"A newer fedapp wrote {folder}. Upgrade to read it.")
    settings, weights = Settings.parse(read_toml(folder / CONFIG)), (folder / MODEL).read_bytes()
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
    schema, tensors = msgspec.convert(description, Schema), safetensors.numpy.load(weights)
    blend = Blend.of(schema, network, msgspec.convert(description.get("members", []), list[Member]))
    parts = (tensors[name].reshape(shape) for name, shape in blend.shapes.items())
    flat = np.concatenate([part.ravel() for part in parts])
    if not np.isfinite(flat).all():
        raise ValueError("its weights hold NaN or infinity")
    return blend, flat.astype(np.float32), settings
