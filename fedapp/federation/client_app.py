"""The Flower `ClientApp` around a site."""

from collections.abc import Callable

from flwr.app import Context, Error, Message
from flwr.client import Client
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from fedapp.errors import FedappError
from fedapp.federation.link import REFUSED


def client_app(client_for: Callable[[Context], Client]) -> ClientApp:
    def client_fn(context: Context) -> Client:  # Flower insists on this signature
        return client_for(context)

    return ClientApp(client_fn, mods=[_reply_with_refusals])


def _reply_with_refusals(message: Message, context: Context, call: ClientAppCallable) -> Message:
    try:
        return call(message, context)
    except FedappError as error:
        return Message(Error(REFUSED, str(error)), reply_to=message)
