"""A stored run that another one evaluates or goes on from, and which rows it has trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from msgspec import structs

from fedapp.errors import FedappError, listed
from fedapp.federation.protocol import Introduction, Plan
from fedapp.learning.members import Member
from fedapp.runs import folder as run_folder
from fedapp.runs import storing
from fedapp.runs.storing import StoredModel
from fedapp.settings import Holdout, Network, Reading, Settings, Training
from fedapp.tables.spellings import key

OF_THE_ENCODING = ("bins", "classes", "horizon")


@dataclass(frozen=True)
class EarlierRun:
    model: StoredModel
    # Of the sites that trained it. A private simulation and format 1 keep their names alone.
    fingerprints: dict[str, bytes | None]
    may_know_test_rows: bool
    held_out: dict[str, bytes | None] = field(default_factory=dict)  # the same of the others

    @property
    def network(self) -> Network:
        blend = self.model.blend
        return Network() if blend.members else blend.learners[0].architecture.network

    @property
    def members(self) -> tuple[Member, ...]:
        """Each with the share that it has had."""
        shares = self.model.blend.shares(self.model.weights)
        return tuple(
            structs.replace(member, share=float(share / (shares.sum() + 1)))
            for member, share in zip(self.model.blend.members, shares, strict=False)
        )

    @property
    def was_split_up(self) -> bool:
        """Whether its sites were parts of one table, whose test rows went by the seed."""
        return len(self.model.settings.data) == 1 and not self.model.settings.site_column

    def is_asked_for(self, settings: Settings) -> bool:
        if self.members or not self.network.hidden:
            return (settings.blend, settings.hidden) == (bool(self.members), self.network.hidden)
        return settings.part(Network) == self.network

    def handed_down(self, settings: Settings) -> Settings:
        """What `settings` leave open about the files, the split and the model is as it was."""
        stored = self.model.settings
        schema = self.model.blend.task.schema
        if settings.task not in ("", schema.task):
            raise FedappError(f"The stored model is for {schema.task}. Leave out --task.")
        parts = [Holdout] if self.members else [Holdout, Network, Training]
        names = [
            *(own.name for part in parts for own in fields(part)),
            *OF_THE_ENCODING,
            "threshold",
        ]
        kept = {
            n: getattr(stored, n) for n in names if getattr(settings, n) == getattr(Settings, n)
        }
        given = vars(settings.part(Reading)).items()
        reading = stored.part(Reading).corrected(
            **{name: value for name, value in given if value != getattr(Reading, name)}
        )
        kept |= vars(reading) | {"task": schema.task, "label": reading.label or schema.label}
        blend = settings.blend and bool(self.members)
        folder = str(Path(settings.start_from).absolute())
        return replace(settings, **kept, blend=blend, start_from=folder)

    def knows(self, site: Introduction, settings: Settings) -> bool:
        """Whether the model was trained on this very table, with the same rows set aside."""
        # All sites of a site column have the whole table's fingerprint.
        has_trained = site.name in self.fingerprints or site.origin != "column"
        is_same_table = site.fingerprint in self.fingerprints.values()
        return has_trained and is_same_table and self._splits_alike(site, settings)

    def overlap(self, sites: Sequence[Introduction], settings: Settings, plan: Plan) -> str:
        """A warning, if the model may have been trained on rows that are about to test it."""
        suspects = [site.name for site in sites if self._is_suspect(site, settings, plan)]
        if not suspects:
            return ""
        where = "" if sites[0].origin == "partition" else f" at {listed(suspects)}"
        return (
            f"The stored model may have been trained on some of the test rows{where}, which would "
            "make its scores too good. That is so only if the data still has rows that it was "
            "trained on: test on new rows alone to be sure."
        )

    def _is_suspect(self, site: Introduction, settings: Settings, plan: Plan) -> bool:
        """A site that is tested as a whole is taken to be a new one, unless it plainly is not."""
        if self.held_out.get(site.name) == site.fingerprint and site.origin != "partition":
            return self.may_know_test_rows
        is_known_table = site.fingerprint in self.fingerprints.values()
        if site.name in plan.held_out:
            has_known_name = key(site.name) in map(key, self.fingerprints)
            is_part_of_known = is_known_table and (site.origin != "column" or self.was_split_up)
            return has_known_name or is_part_of_known or not any(self.fingerprints.values())
        stored = self.model.settings
        # A person's lot follows from the id and the seed, whatever other rows there are.
        by_person = stored.id_column == settings.id_column != "" and settings.test_size < 1
        is_same = (is_known_table or by_person) and self._splits_alike(site, settings)
        return self.may_know_test_rows or not is_same

    def _splits_alike(self, site: Introduction, settings: Settings) -> bool:
        stored = self.model.settings
        before = stored.seed if self.was_split_up else stored.split_seed
        now = settings.seed if site.origin == "partition" else settings.split_seed
        is_one_rule = (stored.test_size, stored.together) == (settings.test_size, settings.together)
        return before == now and is_one_rule


def earlier_run(folder: str) -> EarlierRun:
    """A site's own copy of a model does not say what trained it."""
    path = Path(folder)
    model = storing.load(path)
    if not (path / run_folder.METRICS).exists():
        return EarlierRun(model, {}, True)
    stored = run_folder.load_metrics(path)
    known = {name: bytes.fromhex(own) for name, own in stored.get("fingerprints", {}).items()}
    trained, held_out = (
        {name: known.get(name) for name in part["sites"]}
        for part in (stored, stored.get("held-out") or {"sites": ()})
    )
    return EarlierRun(model, trained, stored.get("may-know-test-rows", False), held_out)


def handed_down(settings: Settings) -> Settings:
    return (
        earlier_run(settings.start_from).handed_down(settings) if settings.start_from else settings
    )
