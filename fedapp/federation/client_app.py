"""The Flower `ClientApp` around a site."""

from collections.abc import Callable
from functools import lru_cache

from flwr.app import Context, Error, Message, MessageType
from flwr.client import Client
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from fedapp.arrays import unpack
from fedapp.errors import FedappError, RefusalError
from fedapp.federation import flower_internals as flower
from fedapp.federation.link import REFUSED
from fedapp.federation.messages import FEWEST_MASKED, PLAN, Plan


def client_app(client_for: Callable[[Context], Client], *, is_trusted: bool = True) -> ClientApp:
    """A trusted server, as in a simulation, may be told of errors that quote cells or paths."""
    reported = FedappError if is_trusted else RefusalError

    def client_fn(context: Context) -> Client:  # Flower insists on this signature
        return client_for(context)

    def reply_with_refusals(message: Message, context: Context, call: ClientAppCallable) -> Message:
        try:
            return call(message, context)
        except reported as error:
            return Message(Error(REFUSED, str(error)), reply_to=message)

    return ClientApp(client_fn, mods=[reply_with_refusals, _mask_when_planned])


def _mask_when_planned(message: Message, context: Context, call: ClientAppCallable) -> Message:
    """Weights leave through SecAgg+ if, and only if, the plan says that they do."""
    if message.metadata.message_type != MessageType.TRAIN:
        return call(message, context)
    configs = message.content.config_records
    masking, fit = configs.get(flower.SECAGG), configs.get(flower.FIT_CONFIG)
    if fit and _is_secure(fit[PLAN]) != bool(masking):  # type: ignore[arg-type]
        raise RefusalError("The message does not follow the run's plan for secure aggregation.")
    if not masking:
        return call(message, context)
    if masking[flower.SecAggKey.STAGE] == flower.SecAggStage.SETUP:
        shares, threshold = (
            masking[key] for key in (flower.SecAggKey.SHARE_NUMBER, flower.SecAggKey.THRESHOLD)
        )
        if not (
            isinstance(shares, int) and shares >= FEWEST_MASKED and threshold == shares // 2 + 1
        ):
            raise RefusalError("The secure round has too few sites, or too low a threshold.")
    flower.strengthen_masks()
    return secaggplus_mod(message, context, call)


@lru_cache(maxsize=1)
def _is_secure(plan: bytes) -> bool:
    return unpack(plan, Plan).greeting.privacy.secure_aggregation
