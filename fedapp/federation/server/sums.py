"""The one secure sum. `privacy/masks.py` explains the masks.

A simulation leaves them out unless it is asked for them, as they change no bit of a total.
"""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from fedapp.arrays import Array, pack, unpack
from fedapp.errors import FedappError, listed
from fedapp.federation import protocol, sums
from fedapp.federation.protocol import FEWEST_MASKED, MASKING, RECORD, Call, Reply
from fedapp.federation.server import checks
from fedapp.federation.server.sites import Sites
from fedapp.learning.tasks.base import Sums
from fedapp.privacy.masks import add_mask, xor
from fedapp.runs.checkpoint import Checkpoint, Checkpoints, Collected


@dataclass(frozen=True)
class Total:
    sums: Sums
    update: Array
    verdicts: dict[str, protocol.Verdict | None]  # for each site in the sum


class Adder:
    """A masked sum is stored before it is unlocked. So a resumed run unlocks that very sum again,
    and never a second one of the same quantity over other sites."""

    def __init__(
        self, sites: Sites, state: Checkpoint, checkpoints: Checkpoints, needs_three: bool
    ) -> None:
        self.sites, self.state, self.checkpoints = sites, state, checkpoints
        self.needs_three = needs_three
        self.masks = needs_three or not sites.are_simulated

    def total(
        self,
        quantity: str,
        calls: Mapping[str, Call],
        like: Sums,
        update_size: int = 0,
        idle: Collection[str] = (),
    ) -> Total:
        """Over those of the called sites that are there. `like` has the sums' shapes."""
        while not (collected := self.state.sums.get(quantity)):
            present = {name: calls[name] for name in self.sites.present() if name in calls}
            self._check_enough(present, idle)
            collected = self._collect(present, sums.encode(like).size, update_size)
            if not self.masks:
                break
            if collected.verdicts.keys() == present.keys():
                self.state.sums[quantity] = collected
                self.checkpoints.save(self.state)
        return self._open(collected, like)

    def total_over_all(self, quantity: str, calls: Mapping[str, Call], like: Sums) -> Total | None:
        """Over exactly the called sites, or not at all."""
        if not (collected := self.state.sums.get(quantity)):
            collected = self._collect(calls, sums.encode(like).size, 0)
            if collected.verdicts.keys() != calls.keys():
                return None
        return self._open(collected, like)

    def may_add_up(self, sites: Collection[str]) -> bool:
        """Whether they are enough to hide each other, or have all said that they need not."""
        willing = {own.name for own in self.state.introductions if own.allows_single_updates}
        return len(sites) >= FEWEST_MASKED or (willing >= set(sites) and not self.needs_three)

    def _check_enough(self, present: Collection[str], idle: Collection[str]) -> None:
        if not present:
            raise FedappError("No site that is needed answers. Bring them back, and add --resume.")
        sites = set(present) - set(idle)
        if self.needs_three and len(sites) < FEWEST_MASKED:
            raise FedappError(
                f"Secure aggregation needs {FEWEST_MASKED} sites in a round, and has only "
                f"{listed(sorted(sites)) or 'none'}. Add sites, or raise --fraction."
            )

    def _collect(self, calls: Mapping[str, Call], size: int, update_size: int) -> Collected:
        parts = [np.zeros(size, np.int64), np.zeros(update_size, np.int64)]
        collected = Collected(parts[0], parts[1], secrets.token_bytes(16) if self.masks else b"")
        first = min(calls)

        def read(name: str, reply: Reply) -> protocol.Verdict | None:
            share = unpack(reply.record, protocol.Share)
            addends = [share.numbers, *reply.arrays]
            checks.check_share(addends, parts[: 1 + bool(update_size)])
            if share.verdict:
                checks.check_verdict(share.verdict, self.sites.summaries[name])
            if self.masks and name == first:
                checks.check_locks(share.sealed_locks, calls.keys())
                collected.locker = self.sites.public_keys[name]
                collected.sealed_locks = share.sealed_locks
            for part, addend in zip(parts, addends, strict=False):
                if addend.strides != (0,):  # the local engine's zeros need no adding
                    part += addend
            return share.verdict

        if self.masks:
            keys = {name: self.sites.public_keys[name] for name in calls}
            masking = {MASKING: pack(protocol.Masking(collected.nonce, keys))}
            calls = {name: replace(c, config=c.config | masking) for name, c in calls.items()}
        collected.verdicts = self.sites.ask(calls, read)
        return collected

    def _open(self, collected: Collected, like: Sums) -> Total:
        numbers, update = collected.numbers, collected.update
        if collected.nonce:
            numbers, update = numbers.copy(), update.copy()
            add_mask([numbers, update], self._lock(collected), -1)
        total = Total(sums.decode(numbers, like), update, collected.verdicts)
        checks.check_total(total.sums)
        return total

    def _lock(self, collected: Collected) -> bytes:
        """Any one site can open it, so a site may leave once it has sent its share."""
        request = protocol.Unlock(collected.nonce, collected.locker)
        call = Call("get_properties", {RECORD: pack(request)})
        gone = self.sites.link.gone()

        def read(name: str, reply: Reply) -> bytes:
            return xor(collected.sealed_locks[name], unpack(reply.record, protocol.Seal).seal)

        for name in sorted(collected.verdicts, key=lambda name: self.sites.nodes[name] in gone):
            if opened := self.sites.ask({name: call}, read, excuses=not self.sites.quorum):
                return opened[name]
        raise FedappError("No site answers to unlock the sum. Bring them back, and add --resume.")
