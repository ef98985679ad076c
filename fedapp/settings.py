"""Every setting, with its type, default and help text. Flags, TOML and run configs are views."""

import csv
import io
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args, get_origin

import msgspec
import msgspec.inspect
import tomli_w
from msgspec import Meta

from fedapp.errors import FedappError, suggestion

MAX_CLIENTS = 1024
NO_LAYERS = "none"
Part = TypeVar("Part", bound="Group")
Texts = tuple[str, ...]


def about(text: str, **bounds: Any) -> Meta:
    return Meta(description=text, **bounds)


@dataclass(frozen=True, kw_only=True)
class Group:
    """Settings that belong together. Keys are the field names in kebab-case."""

    @classmethod
    @cache
    def annotations(cls) -> dict[str, Any]:
        return {field.name.replace("_", "-"): field.type for field in fields(cls)}

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate what a user gave. Flower has no null, so an empty string means 'not set'."""
        known = cls.annotations()
        for key in values:
            if key not in known:
                raise FedappError(f"There is no setting {key!r}. {suggestion(key, known)}")
        return cls(
            **{
                key.replace("-", "_"): _convert(key, value, known[key])
                for key, value in values.items()
                if value is not None and value != ""
            }
        )

    def part(self, group: type[Part]) -> Part:
        return group(**{field.name: getattr(self, field.name) for field in fields(group)})

    def flat(self) -> dict[str, str | int | float | bool]:
        """The settings as scalars, which is all that Flower's run config can hold."""
        values = {key: getattr(self, key.replace("-", "_")) for key in self.annotations()}
        return {k: _join(v) if isinstance(v, tuple) else v for k, v in values.items()}

    def toml(self, without: Texts = ()) -> str:
        return tomli_w.dumps(
            {key: value for key, value in self.flat().items() if key not in without}
        )


@dataclass(frozen=True, kw_only=True)
class Reading(Group):
    """How a file is read"""

    label: Annotated[str, about("The column to predict.")] = ""
    task: Annotated[
        str, about("classification, regression or survival. By default, what the label shows.")
    ] = ""
    time: Annotated[
        str, about("For survival, the column of times. The label says if the event happened.")
    ] = ""
    id_column: Annotated[
        str, about("A column that names the person. Their rows stay on one side of each split.")
    ] = ""
    together: Annotated[
        bool,
        about("Keep copies of a row, and a repeating person's rows, on one side of each split."),
    ] = True
    column_names: Annotated[Texts, about("The columns of a file that has no header row.")] = ()
    header_rows: Annotated[
        int, about("Rows from the names down to the data. 0: as the file shows.", ge=0, le=20)
    ] = 0
    sheet: Annotated[str, about("A workbook's sheet, or a ZIP's file, among several.")] = ""
    rename: Annotated[Texts, about("Columns to rename, as OLD=NEW.")] = ()
    recode: Annotated[
        Texts, about("Values to replace, as COLUMN:OLD=NEW. An empty NEW means missing.")
    ] = ()
    columns: Annotated[Texts, about("The only columns to learn from. By default, all.")] = ()
    drop: Annotated[Texts, about("Columns to leave out.")] = ()
    numeric: Annotated[Texts, about("Columns to use as numbers. Any text in them is missing.")] = ()
    categorical: Annotated[Texts, about("Columns to use as categories, whatever they hold.")] = ()
    missing: Annotated[Texts, about("Further spellings of a missing value, such as -99.")] = ()
    decimal: Annotated[
        Literal["auto", "point", "comma"], about("The decimal mark, where a file leaves it open.")
    ] = "auto"
    date_order: Annotated[
        Literal["auto", "day-first", "month-first"], about("How to read a date like 01/02/2024.")
    ] = "auto"
    min_count: Annotated[
        int, about("No name, count or average of fewer rows leaves a site.", ge=1)
    ] = 5

    def corrected(self, **changes: Any) -> Self:
        """For a further file. Lists of corrections add to these, and other settings replace."""
        for name in changes.keys() & {"rename", "recode", "missing", "numeric"}:
            changes[name] = tuple(dict.fromkeys(getattr(self, name) + changes[name]))
        return replace(self, **changes)


@dataclass(frozen=True, kw_only=True)
class Simulation(Group):
    """Where simulated sites get their rows"""

    data: Annotated[Texts, about("A named dataset, one file to split up, or a file a site.")] = ()
    site_column: Annotated[str, about("The column that says which site a row belongs to.")] = ""
    clients: Annotated[
        int, about("How many sites. 0: as the data has it, or else 4.", ge=0, le=MAX_CLIENTS)
    ] = 0
    partition: Annotated[
        Literal["iid", "shards", "dirichlet"], about("How one table is split among the sites.")
    ] = "iid"
    shards_per_client: Annotated[int, about("Mean number of shards that a site gets.", ge=1)] = 4
    dirichlet_alpha: Annotated[
        float, about("Skew of the dirichlet partition. Smaller is more skewed.", ge=0.001)
    ] = 0.5
    engine: Annotated[
        Literal["local", "ray"], about("By direct calls, or on Flower's simulation engine.")
    ] = "local"
    workers: Annotated[int, about("How many cores to use. 0: all.", ge=0)] = 0
    boosting: Annotated[
        bool, about("Also train gradient-boosted trees on the pooled rows, to compare with.")
    ] = False


@dataclass(frozen=True, kw_only=True)
class Holdout(Group):
    """Which rows are set aside"""

    seed: Annotated[
        int, about("Fixes the weights, every order, and how one table is split up.", ge=0, lt=2**32)
    ] = 0
    split_seed: Annotated[
        int, about("Fixes which rows a real site holds out. A site has its own.", ge=0, lt=2**32)
    ] = 0
    test_size: Annotated[float, about("Test rows: a share below 1, or a number of rows.", ge=0)] = (
        0.2
    )
    validation_size: Annotated[
        float, about("Share of the other rows that judges the cycles.", ge=0, lt=1)
    ] = 0.1


@dataclass(frozen=True, kw_only=True)
class Network(Group):
    """A single network, in place of the blend"""

    hidden: Annotated[
        tuple[Annotated[int, Meta(ge=1, le=8192)], ...],
        about("Widths of the hidden layers, such as 128,64. none: a linear model.", max_length=16),
    ] = (128,)
    activation: Annotated[Literal["tanh", "relu", "silu"], about("The hidden activation.")] = "relu"
    dropout: Annotated[float, about("Dropout after each hidden layer.", ge=0, lt=1)] = 0.0
    output: Annotated[
        Literal["softmax", "sigmoid", "tanh"],
        about("The last layer. Sigmoid and tanh are one unit, for two classes."),
    ] = "softmax"

    def flat(self) -> dict[str, str | int | float | bool]:
        return super().flat() | ({} if self.hidden else {"hidden": NO_LAYERS})


@dataclass(frozen=True, kw_only=True)
class Training(Group):
    """How each site trains"""

    cycles: Annotated[
        int, about("Visits to every site. 0: chosen from the rows.", ge=0, le=100_000)
    ] = 0
    local_epochs: Annotated[int, about("Passes over a site's rows in a visit.", ge=1, le=1000)] = 1
    batch_size: Annotated[int, about("Rows in a step. 0: chosen from the rows.", ge=0)] = 0
    optimizer: Annotated[Literal["sgd", "adam"], about("The sites' optimiser.")] = "sgd"
    learning_rate: Annotated[float, about("The first rate. 0: chosen for the run.", ge=0)] = 0.0
    decay: Annotated[Literal["cosine", "none"], about("How the rate falls over the cycles.")] = (
        "cosine"
    )
    weight_decay: Annotated[float, about("L2 penalty. -1: chosen from the rows.", ge=-1)] = -1.0
    max_gradient: Annotated[float, about("Longest gradient of a batch. 0: any.", ge=0)] = 2.0
    weighting: Annotated[
        Literal["rows", "equal"], about("Each site's weight in a parallel average.")
    ] = "rows"
    early_stopping: Annotated[
        bool, about("Keep the best cycle by validation loss, and stop when none is better.")
    ] = True
    patience: Annotated[
        int, about("Cycles without a gain before stopping. 0: chosen for the run.", ge=0)
    ] = 0


@dataclass(frozen=True, kw_only=True)
class Coordination(Group):
    """How the sites' work is combined"""

    blend: Annotated[
        bool,
        about(
            "Train five networks and blend them. --no-blend trains one, in a fraction of the "
            "time, as does naming a network or an optimiser, or differential privacy."
        ),
    ] = True
    strategy: Annotated[
        str,
        about(
            "fedavgm, fedavg, fedprox, fedadam, fedyogi, fedmedian, scaffold, sequential, or "
            "MODULE:CLASS for your own."
        ),
    ] = "fedavgm"
    fraction: Annotated[
        float, about("Parallel: the share of the sites that train in a cycle.", gt=0, le=1)
    ] = 1.0
    server_momentum: Annotated[
        float, about("For fedavgm. -1: chosen from the rows.", ge=-1, lt=1)
    ] = -1.0
    server_learning_rate: Annotated[
        float, about("0: 1 for fedavgm, and 0.01 for fedadam and fedyogi.", ge=0)
    ] = 0.0
    proximal_mu: Annotated[float, about("The weight of fedprox's term.", ge=0)] = 0.01
    order: Annotated[
        Literal["shuffled", "fixed"], about("Sequential: a new order each cycle, or by name.")
    ] = "shuffled"
    bins: Annotated[
        int,
        about("Bins for each number. 0: standardise only. -1: chosen from the rows.", ge=-1, le=64),
    ] = -1
    classes: Annotated[
        Texts, about("The label's classes. Rows of other classes are left out.")
    ] = ()
    horizon: Annotated[
        tuple[Annotated[float, Meta(gt=0, le=1e15)], ...],
        about("For survival, the times to predict for. By default, three.", max_length=50),
    ] = ()
    baselines: Annotated[bool, about("Also train each site alone and, if simulated, pooled.")] = (
        True
    )


@dataclass(frozen=True, kw_only=True)
class Design(Group):
    """The question, and how the model is checked"""

    positive: Annotated[str, about("Of two classes, the one to find. By default the rarer.")] = ""
    threshold: Annotated[
        str,
        about(
            "The risk from which a row is predicted positive, such as 0.2, or a target to meet on "
            "the validation rows: sensitivity=0.9, specificity=0.9 or ppv=0.5."
        ),
    ] = ""
    hold_out: Annotated[Texts, about("Sites that do not train, and only validate the model.")] = ()
    hold_out_each: Annotated[
        bool, about("Also leave out each site in turn, and validate there. One more run for each.")
    ] = False
    by: Annotated[Texts, about("Columns to break the results down by, such as sex.")] = ()
    adapt: Annotated[bool, about("Fit each site an offset of its own, which it keeps.")] = True
    importance: Annotated[
        Literal["auto", "always", "never"],
        about("Measure which columns matter. auto: if there are at most 100."),
    ] = "auto"
    start_from: Annotated[str, about("A run folder whose model and encoding to go on from.")] = ""

    @property
    def chooses_threshold(self) -> bool:
        return "=" in self.threshold


@dataclass(frozen=True, kw_only=True)
class Privacy(Group):
    """How the rows are protected"""

    audit: Annotated[bool, about("Test whether the model gives away its training rows.")] = True
    secure_aggregation: Annotated[
        bool, about("Refuse what cannot be masked, and mask in a simulation as real sites do.")
    ] = False
    dp_epsilon: Annotated[
        float,
        about("Differential privacy for each row, over the whole run. 0: none.", ge=0, le=100),
    ] = 0.0
    dp_delta: Annotated[float, about("The chance that epsilon fails.", ge=1e-30, le=0.01)] = 1e-5
    dp_clip: Annotated[float, about("Longest gradient of one row.", ge=1e-6, le=1e6)] = 1.0
    dp_public: Annotated[
        tuple[Literal["summaries", "scores"], ...],
        about("What to declare public, exact and outside the guarantee: summaries, scores."),
    ] = ()

    def hides(self, what: Literal["summaries", "scores"]) -> bool:
        return bool(self.dp_epsilon) and what not in self.dp_public


@dataclass(frozen=True, kw_only=True)
class Terms(Group):
    """What this site requires of a run"""

    allow_single_updates: Annotated[
        bool,
        about(
            "Let the coordinator see this site's own updates, from which it can rebuild rows. "
            "Needed for sequential learning or two sites, unless a run has differential privacy."
        ),
    ] = False
    require_secure_aggregation: Annotated[
        bool, about("Never send weights unmasked, even with differential privacy.")
    ] = False
    max_epsilon: Annotated[
        float, about("Require differential privacy, with at most this sum over all runs.", ge=0)
    ] = 0.0
    max_delta: Annotated[float, about("With max-epsilon, the largest delta of a run.", gt=0)] = 1e-5


@dataclass(frozen=True, kw_only=True)
class Operation(Group):
    """How the run is kept and guarded"""

    out: Annotated[str, about("The run folder. By default a new one under runs/.")] = ""
    overwrite: Annotated[bool, about("Replace the run that is in that folder.")] = False
    resume: Annotated[bool, about("Go on from the checkpoint of a run that was stopped.")] = False
    quorum: Annotated[
        int, about("Go on as long as this many real sites answer. 0: all must.", ge=0)
    ] = 0
    site_timeout: Annotated[
        float, about("Seconds to wait for a site's reply.", gt=0, le=10 * 3600)
    ] = 600.0


GROUPS = (Simulation, Reading, Design, Holdout, Network, Training, Coordination, Privacy, Operation)
OF_A_SINGLE_NETWORK = (
    *Network.annotations(), "optimizer", "learning-rate", "weight-decay", "local-epochs",
    "batch-size",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Settings(
    Operation, Privacy, Coordination, Training, Network, Holdout, Design, Reading, Simulation
):
    """All that decides a run."""

    def __post_init__(self) -> None:
        """Whoever changes a part of a single network's recipe gets that network, and no blend."""
        names = (key.replace("-", "_") for key in OF_A_SINGLE_NETWORK)
        if any(getattr(self, name) != getattr(Settings, name) for name in names):
            object.__setattr__(self, "blend", False)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """So does whoever names one, even at its default value."""
        settings = super().parse(values)
        is_named = any(values.get(key) not in (None, "") for key in OF_A_SINGLE_NETWORK)
        return replace(settings, blend=False) if is_named else settings

    @property
    def is_fitted_exactly(self) -> bool:
        """Under differential privacy, a linear model is trained as any other network."""
        return not (self.hidden or self.dp_epsilon)

    def flat(self) -> dict[str, str | int | float | bool]:
        return super().flat() | dict.fromkeys(OF_A_SINGLE_NETWORK if self.blend else (), "")


@dataclass(frozen=True, kw_only=True)
class SiteSettings(Terms, Settings):
    """A site takes its reading and its terms from these, so one file can serve site and run."""


def read_toml(path: str | Path) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise FedappError(f"{path} is not valid TOML in UTF-8: {error}.") from None


def is_list(annotation: Any) -> bool:
    return get_origin(get_args(annotation)[0]) is tuple


def split(text: str) -> list[str]:
    """Read a list as flags and run configs give it.

    >>> split('age, "weight, kg"')
    ['age', 'weight, kg']
    """
    return next(csv.reader([text], skipinitialspace=True), [])


def _join(items: tuple[object, ...]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(items)
    return line.getvalue()


def _convert(key: str, value: Any, annotation: Any) -> Any:
    kind = get_args(annotation)[0]
    if is_list(annotation):
        items = split(str(value)) if isinstance(value, str | int | float | Path) else value
        value = [str(item) for item in items if (key, str(item).lower()) != ("hidden", NO_LAYERS)]
    elif kind is str and isinstance(value, int | float | Path):
        value = str(value)
    elif kind is float and isinstance(value, str) and value.startswith("."):
        value = "0" + value
    try:
        converted = msgspec.convert(value, annotation, strict=False)
    except msgspec.ValidationError:
        shown = _join(tuple(value)) if isinstance(value, list) else value
        remedy = _expected(msgspec.inspect.type_info(annotation), str(shown))
        raise FedappError(f"The setting {key!r} cannot be {shown!r}. {remedy}") from None
    if kind is float and not math.isfinite(converted):
        raise FedappError(f"The setting {key!r} must be a finite number.")
    return converted


def _expected(kind: Any, given: str) -> str:
    """What a setting takes, in a user's words.

    >>> _expected(msgspec.inspect.type_info(Settings.annotations()["hidden"]), "0")
    'Give at most 16 values, with commas between. Give a whole number: at least 1, at most 8192.'
    """
    if isinstance(kind, msgspec.inspect.Metadata):
        return _expected(kind.type, given)
    if isinstance(kind, msgspec.inspect.VarTupleType):
        count = f"Give at most {kind.max_length} values, with commas between. "
        return count * bool(kind.max_length) + _expected(kind.item_type, given)
    if isinstance(kind, msgspec.inspect.LiteralType):
        return suggestion(given, map(str, kind.values))
    words = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
    limits = ((word, getattr(kind, name, None)) for name, word in words.items())
    bounds = ", ".join(f"{word} {limit:.10g}" for word, limit in limits if limit is not None)
    what = {"IntType": "a whole number", "FloatType": "a number", "BoolType": "true or false"}
    return f"Give {what.get(type(kind).__name__, 'text')}{': ' * bool(bounds)}{bounds}."
